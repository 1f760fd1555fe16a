"""Progress and time left: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from armodels.inference.figures import Figures
from armodels.training.schedule import Schedule

REDRAW_SECONDS = 0.25
LINE_SECONDS = 15.0


class Show(Protocol):
    def __call__(self, step: int, seconds: float, row: Figures | None) -> None: ...


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"


@contextmanager
def progress(schedule: Schedule, first_step: int, first_seconds: float, shown: bool) -> Iterator[Show]:
    console = Console()
    live = console.is_terminal or console.is_jupyter
    bar = Progress(
        BarColumn(20),
        TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,
        disable=not (shown and live),
    )
    task = bar.add_task("starting", total=1)
    latest: Figures = {}
    drawn = 0.0 if live else time.monotonic() - LINE_SECONDS + 3

    def show(step: int, seconds: float, row: Figures | None) -> None:
        nonlocal drawn
        latest.update(row or {})
        waited = time.monotonic() - drawn > (REDRAW_SECONDS if live else LINE_SECONDS)
        if not shown or step == first_step or not (waited or step >= schedule.last_step):
            return
        drawn = time.monotonic()
        left = (seconds - first_seconds) / (step - first_step) * (schedule.last_step - step)
        if schedule.steps is None and schedule.seconds is not None:
            left = min(left, max(0, schedule.seconds - seconds))
        losses = "".join(
            f"  {name} {latest[f'{name}/loss']:.4f}" for name in ("train", "val") if f"{name}/loss" in latest
        )
        text = f"step {step:,}{f'/{schedule.steps:,}' if schedule.steps else ''}{losses}  {clock(left)} left"
        if live:
            bar.update(task, completed=seconds / (seconds + left), description=text, refresh=True)
        else:
            print(text, flush=True)

    if shown and live:
        with bar:
            yield show
    else:
        yield show
