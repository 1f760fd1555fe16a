"""One run, from its folder to its summary. Every rank runs this; rank 0 alone prints and writes."""

import secrets
from contextlib import ExitStack
from typing import Any

import torch

from armodels.codecs.vq import VQCodec
from armodels.core.errors import UserError
from armodels.datasets.batches import Batches, TextBatches
from armodels.inference import checkpoint
from armodels.inference.checkpoint import Checkpoint
from armodels.inference.figures import Figures
from armodels.inference.model import Model, load
from armodels.inference.sizing import count_parameters
from armodels.models.ngram import NGram
from armodels.training import conclusion, lightning, parallel
from armodels.training.families import PriorOptions
from armodels.training.folder import MetricsFile, RunFolder
from armodels.training.media import make_media
from armodels.training.module import Learner
from armodels.training.objectives import Likelihood, Objective, Reconstruction
from armodels.training.preparation import Prepared, find_data, fingerprints, label_names, prepare
from armodels.training.progress import progress
from armodels.training.schedule import Schedule
from armodels.training.settings import DEFAULT_EPOCHS, DEFAULT_SECONDS, Settings
from armodels.training.supervisor import Interrupted, Record, Supervisor
from armodels.training.tracking import Tracker, tracking
from armodels.training.world import World

MEDIA_SECONDS = 120.0
VQVAE_BATCH_TOKENS = 65536


def run(settings: Settings, folder: RunFolder, world: World, final: bool = True) -> None:
    """Train in `folder`, from its last checkpoint if it has one. `final` is false for a first stage."""
    lightning.check_extras(settings.trainer)
    found = world.leader_first(lambda: find_data(settings))
    resumed = checkpoint.read(folder.checkpoint("last")) if folder.checkpoint("last").exists() else None
    if resumed is not None:
        before, now = resumed.config["fingerprints"], fingerprints(found)
        if any(before[split] != now[split] for split in ("train", "validation")):
            raise UserError(
                f"{found.where} has changed since this run began, so it can't be resumed. Use init= instead."
            )
    options = settings.model_options
    tokenizer = getattr(options, "tokenizer", None)
    training = settings
    if isinstance(options, PriorOptions) and tokenizer is None and not settings.init:
        label_names(settings, found)  # a missing label mustn't wait for the second stage to be noticed
        tokenizer, training = folder.path / "tokenizer", _stage(settings, 1 - options.vqvae_share)
        if resumed is None and not world.once((tokenizer / "summary.json").exists):
            _train_tokenizer(_stage(settings, options.vqvae_share), RunFolder(tokenizer), world)
    prepared = prepare(training, found, world, resumed, tokenizer)
    config = settings.model_dump(mode="json") | {"fingerprints": prepared.fingerprints}
    state = resumed.training if resumed else None
    run_id = state["record"]["tracking_id"] if state else secrets.token_hex(6)
    with ExitStack() as stack:
        trackers: list[Tracker] = []
        world.once(lambda: trackers.append(stack.enter_context(tracking(settings, folder, run_id))))
        tracker = trackers[0] if trackers else Tracker(None)
        if isinstance(prepared.network, NGram):
            facts = world.once(lambda: _count(prepared, settings, folder, config, tracker))
        else:
            facts = _fit(prepared, training, folder, world, config, state, run_id, tracker)
        world.once(lambda: conclusion.conclude(prepared, settings, folder, world, facts, tracker, final))


def _stage(settings: Settings, share: float) -> Settings:
    limits = settings.trainer
    if limits.max_time is None and (limits.max_steps or limits.max_epochs):
        return settings
    if limits.max_time is None:
        return settings.changed(trainer={"max_time": DEFAULT_SECONDS * share, "max_epochs": DEFAULT_EPOCHS})
    return settings.changed(trainer={"max_time": limits.max_time * share})


def _train_tokenizer(settings: Settings, folder: RunFolder, world: World) -> None:
    values = settings.model_dump(mode="json")
    values |= {
        "model": {"name": "vqvae", **values["model"]["vqvae"]},
        "out": folder.path,
        "checkpoint_activations": False,
    }
    values["trainer"]["strategy"] = "auto"
    values["data"] |= {"crop": None, "batch_tokens": VQVAE_BATCH_TOKENS}
    stage = Settings.parse(values)

    def begin() -> None:
        folder.path.mkdir(exist_ok=True)
        folder.write_settings(stage)

    world.once(begin)
    run(stage, folder, world, final=False)


def _count(
    prepared: Prepared, settings: Settings, folder: RunFolder, config: dict[str, Any], tracker: Tracker
) -> Figures:
    """An n-gram has no steps to take."""
    network = prepared.network
    assert isinstance(network, NGram)
    conclusion.introduce(prepared, settings, network, folder, "by counting")
    network.count(torch.tensor(prepared.train[document]) for document in range(len(prepared.train)))
    figures = Likelihood(prepared.codec, prepared.validation).validate(network, 1 << 15, World(network.device))
    row = {"step": 0, "val/loss": figures["nats_per_token"]}
    MetricsFile(folder, -1).add(row)
    tracker.log(row)
    folder.checkpoint("best").parent.mkdir(exist_ok=True)
    for name in ("best", "last"):
        Checkpoint(prepared.codec, network, [], config).save(folder.checkpoint(name))
    return {"steps": 0, "best_step": 0, "counts": sum(len(level.get_buffer("grams")) for level in network.levels)}


def make_learner(prepared: Prepared, settings: Settings, world: World) -> Learner:
    codec, network = prepared.codec, prepared.network
    objective: Objective
    if network is None:
        assert isinstance(codec, VQCodec)
        trained: torch.nn.Module = codec.autoencoder
        objective = world.leader_first(lambda: Reconstruction(codec, prepared.validation))
        batches = Batches(prepared.train, codec.signal, None, settings.data, settings.seed)
    else:
        trained, objective = network, Likelihood(codec, prepared.validation)
        kind = TextBatches if codec.kind == "text" else Batches
        batches = kind(
            prepared.train, codec, network, settings.data, settings.seed, settings.model.get("label_dropout", 0)
        )
    ways = world.size * settings.trainer.accumulate_grad_batches
    if batches.size < ways:
        raise UserError(f"A batch of {batches.size} can't be shared {ways} ways. Set data.batch_size={ways} or more.")
    if settings.trainer.strategy == "fsdp":
        parallel.blocks_of(trained, "trainer.strategy=fsdp")
    return Learner(trained, objective, batches, Schedule.of(settings.trainer, batches.per_epoch), settings, world)


def _new_record(learner: Learner, run_id: str) -> Record:
    settings, schedule, batches, device = learner.settings, learner.schedule, learner.batches, learner.world.device
    tokens = batches.size * batches.row_tokens
    codec = learner.objective.codec
    channels = (codec.domain.grid or (1, 1, 1))[2]
    positions = tokens / (
        codec.factor ** (1 + (codec.kind == "image")) if isinstance(learner.objective, Reconstruction) else channels
    )
    step_seconds = max(
        5e-3, 6 * count_parameters(learner.network) * positions / learner.world.size / lightning.FLOPS[device.type]
    )
    seconds = min(schedule.seconds or float("inf"), schedule.last_step * step_seconds)
    # Validation takes about a twentieth of the run.
    validation_batches = settings.trainer.limit_val_batches or min(200, max(2, seconds / step_seconds / 150))
    compiled = lightning.worth_compiling(seconds, device) if settings.compile == "auto" else settings.compile
    return Record(int(validation_batches * tokens), compiled, run_id)


def _fit(
    prepared: Prepared,
    settings: Settings,
    folder: RunFolder,
    world: World,
    config: dict[str, Any],
    state: dict[str, Any] | None,
    run_id: str,
    tracker: Tracker,
) -> Figures:
    learner = make_learner(prepared, settings, world)
    record = _new_record(learner, run_id)
    if state is not None:
        learner.restore(state)
        saved, asked = (
            Schedule(**state["schedule"]),
            Schedule.of(settings.trainer, learner.batches.per_epoch, learner.step),
        )
        extended = (saved.most_steps, saved.seconds) != (asked.most_steps, asked.seconds)
        learner.schedule, fresh, record = asked if extended else saved, record, Record(**state["record"])
        if extended and (asked.last_step <= learner.step or (asked.seconds or float("inf")) <= record.seconds):
            raise UserError(
                f"This run has already taken {learner.step:,} steps, in {record.seconds:.0f} seconds. Give a larger limit."
            )
        if extended or settings.compile != "auto":
            record.compiled = fresh.compiled
    learner.compiled = record.compiled
    if world.leads:
        folder.write_settings(Settings.parse({name: config[name] for name in Settings.model_fields}))
        precision = lightning.choose_precision(settings.trainer, world.device).partition("-")[0].replace("32", "fp32")
        how = f"on {world.size} x {world.device.type} in {precision}{', compiled' * record.compiled}, batches of {learner.batches.size}"
        conclusion.introduce(
            prepared, settings, learner.network, folder, how + f", from step {learner.step:,}" * bool(state)
        )
    if learner.step < learner.schedule.last_step:
        _train(learner, record, prepared, folder, config, tracker)
    parameters = count_parameters(learner.network)
    return {
        "steps": learner.step,
        "best_step": record.best_step,
        "seconds": round(record.seconds, 1),
        "parameters": parameters,
    }


def _train(
    learner: Learner, record: Record, prepared: Prepared, folder: RunFolder, config: dict[str, Any], tracker: Tracker
) -> None:
    settings, world = learner.settings, learner.world
    metrics = MetricsFile(folder, learner.step if learner.step else -1) if world.leads else None
    shown = world.leads and settings.trainer.enable_progress_bar
    sampled_at = record.seconds

    def watch(row: Figures | None) -> None:
        nonlocal sampled_at
        show(learner.step, record.seconds, row)
        if row is None or metrics is None:
            return
        metrics.add(row)
        tracker.log(row)
        due = record.seconds - sampled_at > MEDIA_SECONDS and learner.step < learner.schedule.last_step
        if tracker.run is not None and "val/loss" in row and due:
            model: Model = load(folder.checkpoint("best"), world.device)
            tracker.log_media(learner.step, make_media(model, prepared.validation, settings.seed))
            sampled_at = record.seconds

    supervisor = Supervisor(learner, record, folder, prepared.labels, config, watch)
    with lightning.quiet(), progress(learner.schedule, learner.step, record.seconds, shown) as show:
        lightning.make_trainer(settings.trainer, world, folder.path, [supervisor]).fit(learner)
    if supervisor.stopped_by:
        whole = folder.path.parent if folder.path.name == "tokenizer" else folder.path
        message = f"Stopped and saved at step {learner.step:,}. To go on: {conclusion.command('train', resume=whole)}"
        raise Interrupted(supervisor.stopped_by, message)
