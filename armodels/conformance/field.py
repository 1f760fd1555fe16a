"""Which earlier tokens one prediction really depends on, against those that the network says it does."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from armodels.conformance.subject import Subject, affordable, changed, gap, random_condition
from armodels.files.plots import new_figure

GAINS = (1.0, 2.0, 3.0)  # through many layers a token's effect fades below float64, unless the weights are large
LEGEND = {
    ".": ("outside the field", "#eeeeee"),
    "?": ("in the field, not tried", "#b9d3ea"),
    "#": ("matters", "#2b6cb0"),
    "X": ("blind spot", "#d62728"),
    "o": ("the prediction", "#111111"),
}


@dataclass(frozen=True)
class Field:
    target: int
    stated: Tensor
    tried: list[int]
    blind: list[int]
    stray: float
    """How far tokens outside the stated field move the prediction."""
    grid: tuple[int, int, int] | None

    def marks(self) -> np.ndarray:
        """A key of LEGEND for each pixel, or for each token of one row."""
        rows, columns, channels = self.grid or (1, self.target + 1, 1)
        marks = np.full(rows * columns, ".")
        for positions, mark in (
            (self.stated.nonzero()[:, 0], "?"),
            (self.tried, "#"),
            ([self.target], "o"),
            (self.blind, "X"),
        ):
            marks[np.asarray(positions, int) // channels] = mark
        return marks.reshape(rows, columns)

    def sketch(self) -> str:
        return "\n".join(" ".join(row) for row in self.marks() if set(row) != {"."})

    def save(self, path: Path) -> None:
        from matplotlib.colors import to_rgb
        from matplotlib.patches import Patch

        figure = new_figure(7.5, 5 if self.grid else 2)
        axes = figure.subplots()
        colours = [[to_rgb(LEGEND[mark][1]) for mark in row] for row in self.marks()]
        axes.imshow(colours, aspect="equal" if self.grid else "auto", interpolation="nearest")
        axes.set(xlabel="column", ylabel="row") if self.grid else axes.set(xlabel="position", yticks=[])
        figure.legend(
            handles=[Patch(color=colour, label=name) for name, colour in LEGEND.values()], loc="outside right upper"
        )
        figure.savefig(path)


@torch.no_grad()
def measure_field(subject: Subject) -> Field:
    domain = subject.domain
    network, row = subject.randomised()
    length = row.shape[1]
    target = length - 1
    if domain.grid is not None:  # the middle of the last row has the field's left, right and top in view
        target -= (domain.grid[1] - 1) // 2 * domain.grid[2]
    stated, condition = network.sees(target), random_condition(domain, 1, length)

    def predicted(tokens: Tensor) -> Tensor:
        return network(tokens, condition).params[0, target]

    outside = torch.cat([~stated, stated.new_zeros(length - target)])
    stray = gap(predicted(torch.where(outside, changed(row, slice(None), domain.vocab), row)), predicted(row)).item()
    blind = tried = affordable(stated.nonzero()[:, 0], network, length)
    for gain in GAINS:
        if blind:
            network, row = subject.randomised(gain)
            baseline = predicted(row)
            blind = [at for at in blind if gap(predicted(changed(row, at, domain.vocab)), baseline) == 0]
    return Field(target, stated, tried, blind, stray, domain.grid)
