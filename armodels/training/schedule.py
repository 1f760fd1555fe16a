"""How long a run is, in steps, and what follows from that: the learning rate and when to validate."""

import math
from dataclasses import dataclass

from armodels.training.settings import DEFAULT_EPOCHS, DEFAULT_SECONDS, OptimSettings, TrainerSettings

FEWEST_DEFAULT_STEPS = 200
FIRST_VALIDATION = 16
VALIDATIONS = 10
# A time budget is timed between these shares of it. Before the first, compilation and cold caches mislead.
TIMED_FROM, TIMED_TO = 0.05, 0.25


@dataclass
class Schedule:
    """Stored in the checkpoint, so a resumed run goes on with the same plan."""

    most_steps: int | None
    seconds: float | None
    steps: int | None = None
    """The plan. With a time budget it is unknown until the speed has been measured."""
    warm_from: int = 0
    """Where an extended run took up again."""
    planned_at: int = 0
    """The decay can't begin before the plan was made."""

    @classmethod
    def of(cls, settings: TrainerSettings, per_epoch: int, time_share: float = 1.0) -> "Schedule":
        limits = [limit for limit in (settings.max_steps, (settings.max_epochs or 0) * per_epoch) if limit]
        most, seconds = min(limits, default=None), settings.max_time
        if most is None and seconds is None:
            most, seconds = max(FEWEST_DEFAULT_STEPS, DEFAULT_EPOCHS * per_epoch), DEFAULT_SECONDS
        return cls(most, seconds * time_share) if seconds else cls(most, None, most)

    @property
    def last_step(self) -> float:
        return self.steps or self.most_steps or math.inf

    def rate(self, step: int, settings: OptimSettings) -> float:
        """The share of the peak rate at `step`, counted from 0: up, level, then straight down to 0."""
        last = self.last_step
        warm = (step - self.warm_from + 1) / max(1, min(settings.warmup, (last - self.warm_from) / 10))
        if last == math.inf:
            return min(1.0, warm)
        return min(1.0, warm, (last - step) / max(1, min(settings.decay * last, last - self.planned_at)))

    def validates_after(self, step: int, interval: int | None) -> bool:
        if step >= self.last_step:
            return True
        if interval:
            return step % interval == 0
        regular = math.inf if self.steps is None else max(FIRST_VALIDATION, math.ceil(self.steps / VALIDATIONS))
        doubling = step >= FIRST_VALIDATION and step & (step - 1) == 0  # a small corpus is at its best early
        return doubling if step < regular else step % regular == 0


@dataclass
class Pace:
    """Turns a time budget into steps, from the speed of one stretch of the run."""

    began: float
    """Training seconds already spent when this process took over."""
    first_step: int
    mark: tuple[int, float] | None = None

    def plan(self, schedule: Schedule, step: int, seconds: float) -> int | None:
        """The run's total steps, once that can be told."""
        assert schedule.seconds is not None
        spent = (seconds - self.began) / max(schedule.seconds - self.began, 1e-9)
        if spent >= 1:
            return step
        if self.mark is None:
            if spent >= TIMED_FROM and step - self.first_step >= 3:
                self.mark = step, seconds
            return None
        if seconds - self.mark[1] < (TIMED_TO - TIMED_FROM) * (schedule.seconds - seconds) / (1 - TIMED_TO):
            return None
        speed = (step - self.mark[0]) / (seconds - self.mark[1])
        return int(min(schedule.last_step, step + speed * (schedule.seconds - seconds)))
