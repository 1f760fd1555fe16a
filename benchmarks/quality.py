"""Do conditional samples follow their condition?

python -m benchmarks.quality digits RUN... --data-root FOLDER     class-conditional MNIST runs
python -m benchmarks.quality vocoder RUN
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
import torchaudio
import torchvision
from torch import Tensor, nn

import armodels
from armodels.datasets.settings import DataSettings
from armodels.datasets.splits import find_splits

SAMPLES = 500


def digit_classifier(root: Path) -> nn.Module:
    """A small CNN that shares no code with armodels."""
    train, test = (torchvision.datasets.MNIST(root, split, download=True) for split in (True, False))
    torch.manual_seed(0)
    stages = [(nn.Conv2d(*widths, 5), nn.MaxPool2d(2), nn.ReLU()) for widths in ((1, 16), (16, 32))]
    network = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(512, 10))
    optimizer = torch.optim.Adam(network.parameters())
    batches = [batch for _ in range(2) for batch in torch.randperm(len(train)).split(128)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(train.data[batch, None] / 255), train.targets[batch]).backward()
        optimizer.step()
        schedule.step()
    print(f"The classifier is right on {agreement(network, test.data[:, None], test.targets):.1%} of the test set.")
    return network


@torch.no_grad()
def agreement(classifier: nn.Module, images: Tensor, digits: Tensor) -> float:
    return (classifier(images / 255).argmax(1) == digits).float().mean().item()


def digits(runs: list[Path], root: Path) -> None:
    classifier = digit_classifier(root)
    for run in runs:
        for guidance in (1, 2):
            samples = armodels.load(run).sample(n=SAMPLES, seed=0, guidance=guidance)
            asked = torch.tensor([int(label) for label in samples.labels or ()])
            print(f"{run}, guidance={guidance}: {agreement(classifier, torch.stack(samples.values), asked):.1%}")


def vocoder(run: Path) -> None:
    """Mean absolute difference of log-mel spectrograms, by torchaudio's own transform, over the held-out clips."""
    model = armodels.load(run)
    held_out = find_splits(DataSettings.parse(model.config["data"]), ["audio"]).splits["validation"]
    clips = [model.codec.waveform(item.value) for item in held_out]
    transform = torchaudio.transforms.MelSpectrogram(model.codec.sample_rate, 1024, hop_length=256, power=1, n_mels=80)

    def distance(first: Tensor, second: Tensor) -> float:
        length = min(len(first), len(second))
        logs = transform(torch.stack([first[:length], second[:length]])).clamp(min=1e-3).log()
        return (logs[0] - logs[1]).abs().mean().item()

    table = torch.tensor([[distance(made, clip) for clip in clips] for made in model.sample(mel=clips, seed=0).values])
    others = table[~torch.eye(len(clips), dtype=torch.bool)]
    print(f"{len(clips)} clips. To the right clip: mean {table.diag().mean():.2f}, at most {table.diag().max():.2f}.")
    print(f"To another clip: mean {others.mean():.2f}, at least {others.min():.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["digits", "vocoder"])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--data-root", type=Path, default=Path("mnist"))
    given = parser.parse_args()
    digits(given.runs, given.data_root) if given.what == "digits" else vocoder(given.runs[0])
