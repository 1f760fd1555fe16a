"""Gradient descent for one job: a new, resumed or extended run of the Lightning module."""

import math
from typing import Any

from torch import nn

from armodels.codecs.vq import VQCodec
from armodels.core.errors import UserError
from armodels.datasets.batches import Batches, TextBatches
from armodels.inference.figures import Figures
from armodels.inference.media import make_media
from armodels.inference.model import load
from armodels.inference.sizing import count_parameters
from armodels.training import conclusion, lightning, parallel
from armodels.training.folder import TOKENIZER, MetricsFile
from armodels.training.job import Job
from armodels.training.module import Learner
from armodels.training.objectives import Likelihood, Objective, Reconstruction
from armodels.training.preparation import Prepared
from armodels.training.progress import progress
from armodels.training.schedule import Schedule
from armodels.training.settings import Settings
from armodels.training.supervisor import Interrupted, Record, Supervisor
from armodels.training.world import World

MEDIA_SECONDS = 120.0
STEPS_A_VALIDATION_BATCH = 150  # which keeps validation to about a twentieth of a run


def make_learner(prepared: Prepared, settings: Settings, world: World, time_share: float = 1.0) -> Learner:
    codec, network = prepared.codec, prepared.network
    objective: Objective
    trained: nn.Module
    if network is None:
        assert isinstance(codec, VQCodec)
        trained, objective = codec.autoencoder, world.leader_first(lambda: Reconstruction(codec, prepared.validation))
        batches = Batches(prepared.train, codec.signal, None, settings.data, settings.seed)
    else:
        trained, objective = network, Likelihood(codec, prepared.validation)
        kind, dropout = TextBatches if codec.kind == "text" else Batches, settings.model.get("label_dropout", 0)
        batches = kind(prepared.train, codec, network, settings.data, settings.seed, dropout)
    ways = world.size * settings.trainer.accumulate_grad_batches
    if batches.size < ways:
        raise UserError(f"A batch of {batches.size} can't be shared {ways} ways. Set data.batch_size={ways} or more.")
    if settings.trainer.strategy == "fsdp":
        parallel.blocks_of(trained, "trainer.strategy=fsdp")
    schedule = Schedule.of(settings.trainer, batches.per_epoch, time_share)
    return Learner(trained, objective, batches, schedule, settings, world)


def descend(job: Job, state: dict[str, Any] | None, run_id: str) -> Figures:
    """`state` is last.ckpt's, when resuming."""
    settings, world = job.settings, job.world
    learner = make_learner(job.prepared, settings, world, job.time_share)
    record = _new_record(learner, run_id)
    if state is not None:
        record = _resume(learner, state, record)
    learner.compiled = record.compiled
    if world.leads:
        job.folder.write_settings(settings)
        precision = "bf16" if lightning.choose_precision(settings.trainer, world.device) == "bf16-mixed" else "fp32"
        notes = [f"on {world.size} x {world.device.type} in {precision}", f"batches of {learner.batches.size}"]
        notes += ["compiled"] * record.compiled + [f"from step {learner.step:,}"] * bool(state)
        conclusion.introduce(job, learner.network, ", ".join(notes))
    if learner.step < learner.schedule.last_step:
        _fit(job, learner, record)
    return {
        "steps": learner.step,
        "best_step": record.best_step,
        "seconds": round(record.seconds, 1),
        "parameters": count_parameters(learner.network),
    }


def _new_record(learner: Learner, run_id: str) -> Record:
    """Choices that depend on the run's length. They go by arithmetic, not by a clock, so that runs repeat exactly."""
    settings, schedule, world, codec = learner.settings, learner.schedule, learner.world, learner.objective.codec
    tokens = learner.batches.size * learner.batches.row_tokens
    grid = learner.batches.codec.domain.grid
    places = tokens / (grid[2] if grid else 1)
    if isinstance(codec, VQCodec) and isinstance(learner.objective, Reconstruction):
        places /= codec.factor ** (2 if grid else 1)
    flops = 6 * count_parameters(learner.network) * places / world.size
    step_seconds = max(0.01, flops / lightning.FLOPS[world.device.type])
    seconds = min(schedule.seconds or math.inf, schedule.last_step * step_seconds)
    batches = settings.trainer.limit_val_batches or min(200, max(2, seconds / step_seconds / STEPS_A_VALIDATION_BATCH))
    compiled = lightning.worth_compiling(seconds, world.device) if settings.compile == "auto" else settings.compile
    return Record(int(batches * tokens), compiled, run_id)


def _resume(learner: Learner, state: dict[str, Any], fresh: Record) -> Record:
    learner.restore(state)
    record, saved, asked = Record(**state["record"]), Schedule(**state["schedule"]), learner.schedule
    extended = (saved.most_steps, saved.seconds) != (asked.most_steps, asked.seconds)
    if not extended:
        learner.schedule = saved
    elif asked.last_step <= learner.step or (asked.seconds or math.inf) <= record.seconds:
        raise UserError(
            f"This run has already taken {learner.step:,} steps, in {record.seconds:.0f} seconds. Give a larger limit."
        )
    else:
        asked.warm_from = asked.planned_at = learner.step
    if extended or learner.settings.compile != "auto":
        record.compiled = fresh.compiled
    if learner.settings.trainer.limit_val_batches and fresh.validation_tokens != record.validation_tokens:
        raise UserError("trainer.limit_val_batches can't be changed when resuming: the losses wouldn't compare.")
    return record


def _fit(job: Job, learner: Learner, record: Record) -> None:
    settings, world, folder, tracker = job.settings, job.world, job.folder, job.tracker
    sampled_at = record.seconds
    metrics: MetricsFile | None = None

    def watch(row: Figures | None) -> None:
        nonlocal sampled_at
        show(learner.step, record.seconds, row)
        if row is None or metrics is None:
            return
        metrics.add(row)
        tracker.log(row)
        due = record.seconds - sampled_at > MEDIA_SECONDS and learner.step < learner.schedule.last_step
        if due and "val/loss" in row and tracker.run is not None:
            model = load(folder.checkpoint("best"), world.device)
            try:
                tracker.log_media(learner.step, make_media(model, job.prepared.validation, settings.seed))
            except UserError as error:  # such as a GPU that training has filled; the run is worth more than a preview
                print(f"No samples at step {learner.step:,}: {error}", flush=True)
            sampled_at = record.seconds

    supervisor = Supervisor(learner, record, folder, job.prepared.labels, job.config(), watch)
    shown = world.leads and settings.trainer.enable_progress_bar
    with lightning.quiet(), progress(learner.schedule, learner.step, record.seconds, shown) as show:
        trainer = lightning.make_trainer(settings.trainer, world, folder.path, [supervisor])
        if world.leads:
            metrics = MetricsFile(folder, learner.step or -1)
            (folder.path / "summary.json").unlink(missing_ok=True)  # an extended run is unfinished again
        trainer.fit(learner)
    if supervisor.stopped_by:
        whole = folder.path.parent if job.time_share < 1 and folder.path.name == TOKENIZER else folder.path
        message = f"Stopped and saved at step {learner.step:,}. To go on: {conclusion.command('train', resume=whole)}"
        raise Interrupted(supervisor.stopped_by, message)
