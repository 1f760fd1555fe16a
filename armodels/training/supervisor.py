"""The callback that runs between steps: it logs, validates, saves, and stops the run."""

import math
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from types import FrameType
from typing import Any

import pytorch_lightning as pl
import torch

from armodels.core.errors import UserError
from armodels.inference.figures import Figures
from armodels.training import parallel
from armodels.training.folder import RunFolder
from armodels.training.module import Learner
from armodels.training.schedule import Pace

SAVE_SECONDS = 180.0


class Interrupted(KeyboardInterrupt):
    """The run stopped on a signal, after saving."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@dataclass
class Record:
    """What a run has found out or decided so far. It is saved with last.ckpt."""

    validation_tokens: int
    compiled: bool
    tracking_id: str
    seconds: float = 0.0
    best: float = math.inf
    best_step: int | None = None
    loss_sum: float = 0.0
    """Since the last logged row."""
    token_sum: int = 0


class Supervisor(pl.Callback):
    def __init__(
        self,
        learner: Learner,
        record: Record,
        folder: RunFolder,
        labels: list[str],
        config: dict[str, Any],
        watch: Callable[[Figures | None], None],
    ) -> None:
        """`watch` is called after every step, with the step's row of metrics if it has one."""
        self.learner, self.record, self.folder, self.watch = learner, record, folder, watch
        self.labels, self.config, self.world = labels, config, learner.world
        self.signal = self.stopped_by = 0
        self.seen = learner.step
        self.pace = Pace(record.seconds, learner.step)
        self.saved_at = self.logged_at = record.seconds
        self.logged_tokens = learner.token_sum = record.token_sum
        learner.loss_sum += record.loss_sum * self.world.leads

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.began = time.perf_counter() - self.record.seconds
        if threading.current_thread() is threading.main_thread():  # Lightning puts the old handlers back afterwards
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note_signal)
        if self.learner.settings.init and self.record.best_step is None:  # so fine-tuning can't return a worse model
            self.watch({"step": 0, "seconds": 0.0, **self._validate()})

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.signal = number  # acted on between steps, where every rank can agree on it

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        learner, record = self.learner, self.record
        if learner.step == self.seen:  # still accumulating
            return
        step = self.seen = learner.step
        record.seconds = time.perf_counter() - self.began
        stop_signal, overdue = self._agree()
        options = learner.settings.trainer
        validating = learner.schedule.validates_after(step, options.val_check_interval)
        row = self._training_row() if validating or step % options.log_every_n_steps == 0 else None
        if row is not None and validating:
            row |= self._validate()
        self.watch(row)  # before saving, so that metrics.csv never lags the checkpoint
        if validating or overdue or stop_signal:
            self._save_last()
        finished = step >= learner.schedule.last_step
        self.stopped_by = stop_signal or (self._agree()[0] if finished else 0)  # one may have come while saving
        trainer.should_stop = finished or bool(self.stopped_by)

    def _agree(self) -> tuple[int, bool]:
        """Share signals, and rank 0's clock: whether a save is overdue, and how many steps the time budget holds."""
        schedule, seconds, planned, overdue = self.learner.schedule, self.record.seconds, None, False
        if self.world.leads:
            overdue = seconds - self.saved_at > SAVE_SECONDS
            planned = None if schedule.steps else self.pace.plan(schedule, self.seen, seconds)
        votes = [self.signal == signal.SIGINT, self.signal == signal.SIGTERM, overdue, planned or 0]
        interrupt, terminate, late, steps = (
            self.world.sum(torch.tensor(votes)).tolist() if self.world.size > 1 else votes
        )
        if steps:
            schedule.steps, schedule.planned_at = steps, self.seen
        return signal.SIGINT if interrupt else signal.SIGTERM if terminate else 0, bool(late)

    def _summed_loss(self) -> float:
        total = self.world.sum(self.learner.loss_sum.clone()).item()
        self._require_finite(total + parallel.whole(self.learner.gradient_norm).item())
        return total

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            kept = "The checkpoints from before are intact." if self.record.best_step is not None else ""
            raise UserError(
                f"The loss stopped being finite by step {self.seen:,}. Try a lower optim.lr. {kept}".strip()
            )

    def _training_row(self) -> Figures:
        learner, seconds = self.learner, self.record.seconds
        loss = self._summed_loss() / learner.token_sum
        measured = {"loss": loss, **learner.objective.training_figures(loss)}
        row = {
            "step": learner.step,
            "seconds": seconds,
            **{f"train/{name}": value for name, value in measured.items()},
            "lr": learner.settings.optim.lr * learner.schedule.rate(learner.step - 1, learner.settings.optim),
            "gradient_norm": parallel.whole(learner.gradient_norm).item(),
            "tokens_per_second": (learner.token_sum - self.logged_tokens) / (seconds - self.logged_at),
        }
        learner.loss_sum.zero_()
        learner.token_sum, self.logged_tokens, self.logged_at = 0, 0, seconds
        return row

    def _validate(self) -> Figures:
        figures = self.learner.validate(self.record.validation_tokens)
        loss = figures[self.learner.objective.key]
        self._require_finite(loss)
        if loss < self.record.best:
            self.record.best, self.record.best_step = loss, self.learner.step
            self._save("best", None)
        return {
            "val/loss": loss,
            **{f"val/{name}": value for name, value in figures.items() if name not in ("tokens", "bytes")},
        }

    def _save_last(self) -> None:
        learner, record = self.learner, self.record
        record.loss_sum, record.token_sum = self._summed_loss(), learner.token_sum
        record.seconds = self.saved_at = time.perf_counter() - self.began
        if record.best_step is None:  # stopped before the first validation, and `load` must find something
            self._save("best", None)
        self._save("last", learner.resumable_state() | {"record": asdict(record), "schedule": asdict(learner.schedule)})

    def _save(self, name: str, training: dict[str, Any] | None) -> None:
        average = self.learner.averaged()
        weights = parallel.gathered(average.state_dict(), self.world.leads)
        checkpoint = replace(
            self.learner.objective.checkpoint(average), labels=self.labels, config=self.config, training=training
        )
        path = self.folder.checkpoint(name)

        def write() -> None:
            try:
                path.parent.mkdir(exist_ok=True)
                checkpoint.save(path, weights)
            except OSError as error:
                raise UserError(f"Couldn't save {path}: {error.strerror}. Earlier checkpoints are intact.") from None

        self.world.once(write)
