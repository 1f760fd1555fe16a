"""What a run says when it starts, and what it leaves when it ends: summary, curves and samples."""

import shlex
from pathlib import Path

from torch import nn

from armodels.files.terminal import printable
from armodels.inference import figures
from armodels.inference.evaluation import report, write_json
from armodels.inference.figures import Figures
from armodels.inference.model import load
from armodels.inference.sizing import describe_size
from armodels.training.folder import RunFolder
from armodels.training.media import make_media, save_curves
from armodels.training.preparation import Prepared
from armodels.training.settings import Settings
from armodels.training.tracking import Tracker
from armodels.training.world import World

NOUNS = {"text": "documents", "image": "images", "audio": "clips"}


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command(name: str, **options: object) -> str:
    """A command that can be pasted into a shell, whatever the paths in it."""
    words = (f"{key}={short(value) if isinstance(value, Path) else value}" for key, value in options.items())
    return shlex.join(["python", "-m", f"armodels.{name}", *words])


def introduce(prepared: Prepared, settings: Settings, network: nn.Module, folder: RunFolder, how: str) -> None:
    found, train, validation = prepared.found, prepared.train, prepared.validation
    noun = NOUNS[found.kind]
    print(f"Model  {settings.model['name']}: {describe_size(network)}")
    print(
        f"Data   {short(settings.data.path) if settings.data.path else settings.data.name}: {prepared.codec.describe()}"
    )
    print(
        f"       {len(train.tokens):,} tokens to train on ({noun}: {len(train):,}), "
        f"{len(validation.tokens):,} held out ({noun}: {len(validation):,})"
    )
    if prepared.labels:
        print(
            f"       {len(prepared.labels):,} labels: {', '.join(prepared.labels[:12])}{', ...' * (len(prepared.labels) > 12)}"
        )
    for problem in dict.fromkeys(found.unreadable):
        print(f"       Left out: {problem}")
    print(f"Run    {short(folder.path)}: {how}", flush=True)


def conclude(
    prepared: Prepared,
    settings: Settings,
    folder: RunFolder,
    world: World,
    facts: Figures,
    tracker: Tracker,
    final: bool,
) -> None:
    model = load(folder.checkpoint("best"), world.device)
    splits = prepared.found.splits
    held_out = report(model, splits["validation"], settings.data)
    # Sweeps choose by this, so it is the validation figure even when the summary is of the test set.
    loss = held_out.get("nats_per_token", held_out.get("mse"))
    unit = figures.unit(model.codec, model.generates)
    summary = {"model": settings.model["name"], "split": "test" if settings.test else "validation"}
    summary |= report(model, splits["test"], settings.data) if settings.test else held_out
    summary |= {"validation": {"loss": loss, unit: held_out[unit]}, "seed": settings.seed, **facts}
    write_json(folder.path / "summary.json", summary)
    save_curves(folder.read_metrics(), folder.path / "curves.png")
    tracker.summarise(summary)
    print(f"\n{str(summary['split']).capitalize()}: {figures.describe(summary)}")
    if facts["best_step"] < facts["steps"]:
        print(f"The best checkpoint is from step {facts['best_step']:,} of {facts['steps']:,}.")
    media = make_media(model, prepared.validation, settings.seed)
    media.save(folder.path / "samples")
    tracker.log_media(facts["steps"], media)
    if media.samples is not None and model.codec.kind == "text":
        print(f"\n{printable(media.samples.values[0]).strip()}\n")
    print(
        f"{'Samples' if model.generates else 'Reconstructions'} are in {short(folder.path / 'samples')}\n", flush=True
    )
    if not final:
        return
    if model.generates:
        vocoder = {"mel": "CLIP.wav"} if model.codec.domain.mels else {"n": 16 if model.codec.kind == "image" else 1}
        print(f"Sample more:   {command('sample', checkpoint=folder.path, **vocoder)}")
    else:
        data = {"data.path": settings.data.path} if settings.data.path else {"data": settings.data.name}
        print(f"Train a prior: {command('train', model='vq_transformer', **{'model.tokenizer': folder.path}, **data)}")
    if facts["steps"]:
        longer = {"trainer.max_steps": 4 * facts["steps"]}
        print(f"Train longer:  {command('train', resume=folder.path, **longer)}", flush=True)
