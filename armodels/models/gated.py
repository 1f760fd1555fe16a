"""The stack of gated, dilated causal convolutions: all of WaveNet's trunk, and each row of PixelCNN's.

                  +----------------------------------- skip ----> sum over layers -> relu
                  |
    x[t-d], x[t] -> gate( W x + bias ) -> residual -> + x[t] -> next layer

Conditioning of any kind (a label, a spectrogram, the rows above) arrives as that `bias`.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from armodels.core.domain import Domain
from armodels.core.errors import UserError
from armodels.core.heads import HeadKind, ValueHead
from armodels.core.masks import dilated_taps
from armodels.core.network import Position, put, take
from armodels.core.options import Options

MAX_CATEGORIES = 4096
LEARNED_FEATURES = 12


class GatedConfig(Options):
    layers: int = Field(10, ge=1)
    width: int = Field(64, ge=1)
    skip_width: int = Field(128, ge=1)
    """Width of the summed skip connections, and of the head."""
    head: HeadKind | None = None
    """categorical, or a discretised mixture of logistics. Defaults to mixture for colour and for 16-bit audio."""
    mixtures: int = Field(10, ge=1)
    """Components of the mixture head."""
    dropout: float = Field(0.0, ge=0, lt=1)

    def make_head(self, domain: Domain) -> ValueHead:
        channels = domain.grid[2] if domain.grid else 1
        wide = domain.vocab > MAX_CATEGORIES
        if wide and self.head == "categorical":
            raise UserError(f"A categorical head over {domain.vocab:,} levels is too large. Use model.head=mixture.")
        kind = self.head or ("mixture" if wide or (channels > 1 and domain.vocab > 2) else "categorical")
        return ValueHead(self.skip_width, domain.vocab, channels, kind, self.mixtures)


class Levels(nn.Module):
    """Input features for each level of a signal: `fixed` ones, and some learned from zero.

    The learned ones tell neighbours apart. Real data favours exact levels, as when a scan's white is always 253.
    """

    fixed: Tensor

    def __init__(self, fixed: Tensor) -> None:
        super().__init__()
        self.register_buffer("fixed", fixed, persistent=False)
        self.learned = None
        if 2 < len(fixed) <= MAX_CATEGORIES:
            self.learned = nn.Embedding(len(fixed), LEARNED_FEATURES)
            nn.init.zeros_(self.learned.weight)
        self.width = fixed.shape[1] + (0 if self.learned is None else LEARNED_FEATURES)

    @property
    def table(self) -> Tensor:
        """(levels, width)"""
        return self.fixed if self.learned is None else torch.cat([self.fixed, self.learned.weight], dim=1)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.table)


def gate(x: Tensor) -> Tensor:
    signal, opening = x.chunk(2, dim=-1)
    return signal.contiguous().tanh() * opening.contiguous().sigmoid()  # on a CPU, strided inputs are far slower


class GatedStack(nn.Module):
    def __init__(self, config: GatedConfig, dilations: Sequence[int]) -> None:
        super().__init__()
        width = config.width
        self.dilations = tuple(dilations)
        self.offsets = (0, *accumulate(dilations))  # where each layer's ring starts, and the total
        self.dropout = config.dropout
        self.gates = nn.ModuleList(nn.Linear(2 * width, 2 * width) for _ in dilations)
        self.residuals = nn.ModuleList(nn.Linear(width, width) for _ in dilations[1:])  # nothing follows the last
        self.skip = nn.Linear(len(dilations) * width, config.skip_width)

    @property
    def reach(self) -> int:
        """How many places back an output sees."""
        return self.offsets[-1]

    def forward(
        self, x: Tensor, biases: Iterable[Tensor] | None = None, ring: Tensor | None = None, position: Position = 0
    ) -> Tensor:
        """(batch, time, width) -> (batch, time, skip_width). `biases` has one tensor a layer, added to its gates.

        With `ring`, `x` continues what the ring has seen, from place `position`, and the ring is brought up to date.
        """
        layer_biases = None if biases is None else iter(biases)
        outputs = []
        for layer, dilation in enumerate(self.dilations):
            if ring is None:
                taps = dilated_taps(x, dilation)
            else:
                taps = torch.cat([exchange(self._slots(ring, layer), x, position), x], dim=-1)
            inner = self.gates[layer](taps)
            if layer_biases is not None:
                inner = inner + next(layer_biases).to(inner.dtype)
            outputs.append(F.dropout(gate(inner), self.dropout, self.training))
            if layer < len(self.residuals):
                x = x + self.residuals[layer](outputs[-1])
        return self.skip(torch.cat(outputs, dim=-1)).relu()

    def new_ring(self, batch: int) -> Tensor:
        """(batch, reach, width). Layer l keeps its input at place t in slot offsets[l] + t % dilations[l]."""
        return self.skip.weight.new_zeros(batch, self.reach, self.skip.in_features // len(self.dilations))

    def _slots(self, ring: Tensor, layer: int) -> Tensor:
        return ring[:, self.offsets[layer] : self.offsets[layer + 1]]


def exchange(ring: Tensor, x: Tensor, position: Position) -> Tensor:
    """Store `x` (batch, time, ...), which starts at `position`, in `ring` (batch, delay, ...). Gives x, delayed."""
    delay, time = ring.shape[1], x.shape[1]
    if time == 1:
        slot = position % delay
        past = take(ring, slot).clone()
        put(ring, slot, x)
        return past
    assert not isinstance(position, Tensor)
    joined = torch.cat([ring.roll(-position, dims=1), x], dim=1)
    ring.copy_(joined[:, time:].roll(position + time, dims=1))
    return joined[:, :time]
