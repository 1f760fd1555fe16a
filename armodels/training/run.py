"""One run, from its folder to its summary. Every rank runs this; rank 0 alone prints and writes."""

import secrets
from contextlib import ExitStack

import torch

from armodels.core.errors import UserError
from armodels.datasets.items import Found
from armodels.datasets.settings import MOVABLE
from armodels.datasets.splits import fingerprints
from armodels.inference import checkpoint
from armodels.inference.checkpoint import Checkpoint
from armodels.inference.figures import Figures
from armodels.models.ngram import NGram
from armodels.training import conclusion, lightning
from armodels.training.allocator import keeping_memory
from armodels.training.descent import descend
from armodels.training.families import PriorOptions
from armodels.training.folder import TOKENIZER, MetricsFile, RunFolder
from armodels.training.job import Job
from armodels.training.objectives import Likelihood
from armodels.training.preparation import find_data, label_names, prepare
from armodels.training.settings import Settings
from armodels.training.tracking import Tracker, tracking
from armodels.training.world import World

VQVAE_BATCH_TOKENS = 1 << 16  # of pixels or samples, where the prior's own setting counts codes


def run(settings: Settings, folder: RunFolder, world: World) -> None:
    """Train in `folder`, from its last checkpoint if it has one."""
    lightning.check_extras(settings.trainer)
    found = world.leader_first(lambda: find_data(settings))
    options, share = settings.model_options, 1.0
    if isinstance(options, PriorOptions) and options.tokenizer is None and not settings.init:
        label_names(settings, found)  # a missing label mustn't wait for the second stage to be noticed
        first, share = RunFolder(folder.path / TOKENIZER), 1 - options.vqvae_share
        if not world.once(lambda: folder.checkpoint("last").exists() or (first.path / "summary.json").exists()):
            world.once(lambda: first.path.mkdir(exist_ok=True))
            _stage(_vqvae_settings(settings, first), first, world, found, options.vqvae_share)
    job, facts = _stage(settings, folder, world, found, share)
    if world.leads:
        conclusion.suggest(job, facts)


def _vqvae_settings(settings: Settings, folder: RunFolder) -> Settings:
    stage = settings.changed(
        out=folder.path,
        checkpoint_activations=False,
        trainer={"strategy": "auto"},
        data={"crop": None, "batch_tokens": VQVAE_BATCH_TOKENS},
    )
    return stage.model_copy(update={"model": {"name": "vqvae", **settings.model["vqvae"]}})


def _stage(settings: Settings, folder: RunFolder, world: World, found: Found, share: float) -> tuple[Job, Figures]:
    resumed = checkpoint.read(folder.checkpoint("last")) if folder.checkpoint("last").exists() else None
    world.once(lambda: _check_resumable(settings, folder, found, resumed))
    prepared = prepare(settings, found, world, resumed, folder)
    state = resumed.training if resumed else None
    run_id = state["record"]["tracking_id"] if state else secrets.token_hex(6)
    with ExitStack() as stack:
        stack.enter_context(keeping_memory())
        trackers = [Tracker(None)]
        world.once(
            lambda: trackers.append(stack.enter_context(tracking(settings.model_dump(mode="json"), folder, run_id)))
        )
        job = Job(settings, folder, world, prepared, trackers[-1], share)
        facts = world.once(lambda: _count(job)) if isinstance(prepared.network, NGram) else descend(job, state, run_id)
        world.once(lambda: conclusion.conclude(job, facts))
    return job, facts


def _check_resumable(settings: Settings, folder: RunFolder, found: Found, resumed: Checkpoint | None) -> None:
    if resumed is None:  # fine for a run that was killed before its first save, which starts again
        validations = sum("val/loss" in row and row["step"] > 0 for row in folder.read_metrics())
        if validations > 1 or (folder.path / "summary.json").exists():
            raise UserError(f"{folder.path} has no last.ckpt to resume from. To train on from its best, use init=.")
        return
    before, now = resumed.config["fingerprints"], fingerprints(found)
    compared = ["train", "validation"] + ["labels"] * bool(resumed.labels)
    if any(before[name] != now[name] for name in compared):
        raise UserError(f"{found.where} has changed since this run began, so it can't be resumed. Use init=.")
    # A later release may have more options than the checkpoint knew, so both go through today's classes.
    saved = Settings.parse({name: resumed.config[name] for name in Settings.model_fields if name in resumed.config})
    was, current = (each.completed().model_dump(exclude={"data": MOVABLE}) for each in (saved, settings))
    if edited := [name for name in ("model", "data", "optim", "seed") if was[name] != current[name]]:
        raise UserError(f"'{edited[0]}' in {folder.path / 'config.yaml'} isn't what this run began with. Use init=.")


def _count(job: Job) -> Figures:
    """An n-gram has no steps to take."""
    prepared, network = job.prepared, job.prepared.network
    assert isinstance(network, NGram)
    conclusion.introduce(job, network, "by counting")
    network.count(torch.tensor(prepared.train[document]) for document in range(len(prepared.train)))
    figures = Likelihood(prepared.codec, prepared.validation).validate(network, 1 << 15, World(network.device))
    row = {"step": 0, "val/loss": figures["nats_per_token"]}
    MetricsFile(job.folder, -1).add(row)
    job.tracker.log(row)
    job.folder.checkpoint("best").parent.mkdir(exist_ok=True)
    for name in ("best", "last"):
        Checkpoint(prepared.codec, network, [], job.config()).save(job.folder.checkpoint(name))
    return {"steps": 0, "best_step": 0, "counts": sum(len(level.get_buffer("grams")) for level in network.levels)}
