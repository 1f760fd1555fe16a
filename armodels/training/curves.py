"""curves.png"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from armodels.files.plots import new_figure


def plot_curve(axes: Any, rows: Sequence[dict[str, float]], column: str, **style: Any) -> None:
    points = [(row["step"], row[column]) for row in rows if column in row]
    if points:
        axes.plot(*zip(*points, strict=True), **style)


def save_curves(rows: Sequence[dict[str, float]], path: Path) -> None:
    figure = new_figure(6.4, 4)
    axes = figure.subplots()
    if "val/psnr" in rows[-1]:
        plot_curve(axes, rows, "val/psnr", marker="o", label="validation")
        axes.set_ylabel("PSNR (dB)")
    else:
        plot_curve(axes, rows, "train/loss", linewidth=0.8, label="training")
        plot_curve(axes, rows, "val/loss", marker="o", label="validation, averaged weights")
        axes.set_ylabel("nats a token")
    axes.set_xlabel("step")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
