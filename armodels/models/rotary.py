"""Rotary position embeddings (Su et al., 2021), in the half-split layout."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from armodels.core.options import Options


class RopeScaling(Options):
    """Stretches positions to a context longer than the one that the weights were trained on."""

    kind: Literal["linear", "yarn", "llama3"]
    factor: float = Field(ge=1)
    """How many times longer the context is."""
    original_context: int | None = Field(None, ge=1)
    """The context before stretching. Defaults to context / factor."""
    slow_turns: float = Field(1.0, gt=0)
    """Frequencies that turn fewer times than this in the original context are slowed by the whole factor."""
    fast_turns: float | None = Field(None, gt=0)
    """Frequencies that turn more often than this are left alone. Defaults to 32 for yarn, 4 for llama3."""
    magnitude: float | None = Field(None, gt=0)
    """YaRN's scale on queries and keys. Defaults to 1 + 0.1 ln(factor)."""

    @model_validator(mode="after")
    def _turns_in_order(self) -> Self:
        if self.kind != "linear" and self.fast <= self.slow_turns:
            raise ValueError(f"model.rope_scaling.fast_turns={self.fast:g} must exceed slow_turns={self.slow_turns:g}.")
        return self

    @property
    def fast(self) -> float:
        return self.fast_turns or (32.0 if self.kind == "yarn" else 4.0)

    def original(self, context: int) -> float:
        return self.original_context or context / self.factor


def rotations(context: int, head_width: int, theta: float, scaling: RopeScaling | None, columns: int | None) -> Tensor:
    """(2, context, head_width / 2): the cosine and sine of each position's angles.

    With `columns`, positions are those of a grid: even frequencies turn with the row, odd ones with the column.
    """
    index = torch.arange(head_width // 2, device="cpu")
    frequencies = 1 / theta ** (2 * index.float() / head_width)
    magnitude = 1.0
    if scaling is not None:
        kept = _share_kept(scaling, frequencies, theta, context)
        frequencies = frequencies * kept + frequencies / scaling.factor * (1 - kept)
        if scaling.kind == "yarn":
            magnitude = scaling.magnitude or 1 + 0.1 * math.log(scaling.factor)
    positions = torch.arange(context, device="cpu")[:, None]
    if columns is not None:
        positions = torch.where(index % 2 == 0, positions // columns, positions % columns)
        frequencies = frequencies[index // 2 * 2]
    angles = positions * frequencies
    return torch.stack([angles.cos(), angles.sin()]) * magnitude


def _share_kept(scaling: RopeScaling, frequencies: Tensor, theta: float, context: int) -> Tensor:
    """For each frequency: 1 if it stays as it is, 0 if it is slowed by the whole factor."""
    original = scaling.original(context)
    if scaling.kind == "linear":
        return torch.zeros_like(frequencies)
    if scaling.kind == "llama3":
        turns = frequencies * original / (2 * math.pi)
        return ((turns - scaling.slow_turns) / (scaling.fast - scaling.slow_turns)).clamp(0, 1)
    pairs = len(frequencies)

    def index_of(turns: float) -> float:
        return pairs * math.log(original / (turns * 2 * math.pi)) / math.log(theta)

    low = max(math.floor(index_of(scaling.fast)), 0)
    high = min(math.ceil(index_of(scaling.slow_turns)), 2 * pairs - 1)
    return 1 - ((torch.arange(pairs, device="cpu") - low) / ((high - low) or 1e-3)).clamp(0, 1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn (batch, positions, heads, head_width) by a slice of `rotations`."""
    cos, sin = rotation[:, :, None].to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
