"""Sweeps: each job in processes of its own, and a ranking at the end."""

import csv
import json
import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from armodels.cli import resolving
from armodels.core.errors import UserError
from armodels.files.plots import new_figure
from armodels.training.folder import RunFolder
from armodels.training.launch import WorkersFailed, launch
from armodels.training.settings import merged
from armodels.training.tracking import record_refusal

JOBS = ".jobs"  # beside the run folders, which must be empty when their jobs start


def run_job(values: dict[str, Any], own_data: bool, folder: Path, overrides: list[str]) -> float:
    """The job's validation loss, which a sweeper minimises. A failed job's is infinite, and the sweep goes on."""
    shown = [override.lstrip("+") for override in overrides if not override.startswith(("sweep=", "launcher="))]
    (folder.parent / JOBS).mkdir(exist_ok=True)
    (folder.parent / JOBS / folder.name).write_text(json.dumps(shown))
    print(f"\nJob {folder.name}: {' '.join(shown)}", flush=True)
    values = merged({"wandb": {"group": folder.parent.name}}, values | {"out": str(folder)})
    try:
        launch(resolving.settings_of(values, own_data), apart=True)
    except UserError as error:
        if not isinstance(error, WorkersFailed):
            print(f"Error: {error}", file=sys.stderr)
        elif error.status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            sys.exit(error.status)
        if not any(folder.glob("**/wandb")):
            record_refusal(values, RunFolder(folder))
        return math.inf
    return float(json.loads((folder / "summary.json").read_text())["validation"]["loss"])


@dataclass(frozen=True)
class Job:
    folder: Path
    overrides: list[str]
    summary: dict[str, Any] | None

    @property
    def figure(self) -> tuple[str, float]:
        """In the field's own unit, which for text doesn't depend on the tokenizer."""
        if self.summary is None:
            return "failed", math.nan
        return next((name, float(value)) for name, value in self.summary["validation"].items() if name != "loss")

    @property
    def order(self) -> tuple[bool, str, float]:
        unit, value = self.figure
        return self.summary is None, unit, 0 if self.summary is None else -value if unit == "psnr" else value


@contextmanager
def concluded(folder: Path | None) -> Iterator[None]:
    """Rank the jobs of the sweep in `folder`, however it ends."""
    try:
        yield
    finally:
        jobs = [] if folder is None else _jobs(folder)
        if folder is not None and jobs:
            _rank(jobs, folder)
        elif folder is not None:
            (folder / "multirun.yaml").unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()
    if failed := [job.folder.name for job in jobs if job.summary is None]:
        raise UserError(f"{len(failed)} of {len(jobs)} jobs failed: {', '.join(failed)}.")


def _jobs(folder: Path) -> list[Job]:
    jobs = []
    for note in sorted(folder.glob(f"{JOBS}/*")):
        summary = folder / note.name / "summary.json"
        contents = json.loads(summary.read_bytes()) if summary.exists() else None
        jobs.append(Job(summary.parent, json.loads(note.read_text()), contents))
    return sorted(jobs, key=lambda job: job.order)


def _rank(jobs: list[Job], folder: Path) -> None:
    shared = set.intersection(*(set(job.overrides) for job in jobs)) if len(jobs) > 1 else set()
    names = [" ".join(override for override in job.overrides if override not in shared) for job in jobs]
    rows = [["rank", "job", "options", "validation", "unit", "steps"]]
    for name, job in zip(names, jobs, strict=True):
        unit, value = job.figure
        rank = 1 + sum(row[4] == unit for row in rows)  # figures in different units can't be compared
        done = job.summary is not None
        rows.append(
            [
                str(rank) * done,
                job.folder.name,
                name,
                f"{value:.4f}" * done,
                unit,
                str((job.summary or {}).get("steps", "")),
            ]
        )
    with (folder / "ranking.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)  # an options cell starts with an option's name, so it is never a formula
    table = Table(*rows[0], box=None)
    table.columns[2].overflow = "fold"
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    Console().print("", table)
    if finished := [(name, job) for name, job in zip(names, jobs, strict=True) if job.summary is not None]:
        _plot(finished, folder / "ranking.png")
    print(f"\nThe ranking and the runs are in {folder}")


def _plot(jobs: list[tuple[str, Job]], path: Path) -> None:
    units = list(dict.fromkeys(job.figure[0] for _, job in jobs))
    groups = [[(name, job) for name, job in jobs if job.figure[0] == unit] for unit in units]
    figure = new_figure(9, 0.8 * len(units) + 0.3 * len(jobs) + 0.5)
    every = figure.subplots(len(units), squeeze=False, height_ratios=[len(group) + 1 for group in groups])[:, 0]
    for axes, unit, group in zip(every, units, groups, strict=True):
        axes.plot([job.figure[1] for _, job in group], range(len(group)), "o")
        axes.set_yticks(range(len(group)), [f"{job.folder.name}: {name[:70]}" for name, job in group], parse_math=False)
        axes.set(xlabel=f"validation {unit.replace('_', ' ')}", ylim=(len(group) - 0.5, -0.5))
        axes.grid(alpha=0.3)
    figure.savefig(path)
