"""What a run says when it starts, and what it leaves when it ends: summary, curves and samples."""

import shlex
from pathlib import Path

from torch import nn

from armodels.files.terminal import printable
from armodels.inference import figures
from armodels.inference.evaluation import score
from armodels.inference.figures import Figures
from armodels.inference.media import make_media
from armodels.inference.model import load
from armodels.inference.reporting import write_json
from armodels.inference.sizing import describe_size
from armodels.training.curves import save_curves
from armodels.training.job import Job

NOUNS = {"text": "document", "image": "image", "audio": "clip"}


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command(name: str, **options: object) -> str:
    """A command that can be pasted into a shell, whatever the paths in it."""
    words = (f"{key}={short(value) if isinstance(value, Path) else value}" for key, value in options.items())
    return shlex.join(["python", "-m", f"armodels.{name}", *words])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def introduce(job: Job, network: nn.Module, how: str) -> None:
    prepared, data, labels = job.prepared, job.settings.data, job.prepared.labels
    found = prepared.found
    train, held_out = (
        f"{len(corpus.tokens):,} tokens in {counted(len(corpus), NOUNS[found.kind])}"
        for corpus in (prepared.train, prepared.validation)
    )
    notes = [f"{train} to train on, {held_out} held out", *found.notes]
    if labels:
        notes.append(f"{counted(len(labels), 'label')}: {', '.join(labels[:12])}{', ...' * (len(labels) > 12)}")
    notes += [f"Left out: {problem}" for problem in dict.fromkeys(found.unreadable)]
    print(f"Model  {job.settings.model['name']}: {describe_size(network)}")
    print(
        f"Data   {short(data.path) if data.path else data.name}: {prepared.codec.describe()}", *notes, sep="\n       "
    )
    print(f"Run    {short(job.folder.path)}: {how}", flush=True)


def conclude(job: Job, facts: Figures) -> None:
    settings, folder, splits = job.settings, job.folder, job.prepared.found.splits
    model = load(folder.checkpoint("best"), job.world.device)
    held_out = score(model, splits["validation"], settings.data).figures
    unit = figures.unit(model.codec, model.generates)
    summary: Figures = {"model": settings.model["name"], "split": "test" if settings.test else "validation"}
    summary |= score(model, splits["test"], settings.data).figures if settings.test else held_out
    # Sweeps choose by this, so it is there even when the summary is of the test set.
    summary["validation"] = {"loss": held_out["nats_per_token" if model.generates else "mse"], unit: held_out[unit]}
    summary |= {"seed": settings.seed, **facts}
    write_json(folder.path / "summary.json", summary)
    save_curves(folder.read_metrics(), folder.path / "curves.png")
    job.tracker.summarise(summary)
    print(f"\n{summary['split'].capitalize()}: {figures.describe(summary)}", flush=True)
    if facts["best_step"] < facts["steps"]:
        print(f"The best checkpoint is from step {facts['best_step']:,} of {facts['steps']:,}.")
    media = make_media(model, job.prepared.validation, settings.seed)
    media.save(folder.path / "samples")
    job.tracker.log_media(facts["steps"], media)
    if media.samples is not None and model.codec.kind == "text":
        print(f"\n{printable(media.samples.values[0]).strip()}\n")
    made = "Samples" if model.generates else "Reconstructions"
    print(f"{made} are in {short(folder.path / 'samples')}\n", flush=True)


def suggest(job: Job, facts: Figures) -> None:
    codec, run = job.prepared.codec, job.folder.path
    if job.prepared.network is not None:
        more = {"mel": "CLIP.wav"} if codec.domain.mels else {"n": 16} if codec.kind == "image" else {}
        print(f"Sample more:   {command('sample', checkpoint=run, **more)}")
    else:
        print(f"Train a prior: {command('train', model='vq_transformer', **{'model.tokenizer': run})}")
    if facts["steps"]:
        print(f"Train longer:  {command('train', resume=run, **{'trainer.max_steps': 4 * facts['steps']})}", flush=True)
