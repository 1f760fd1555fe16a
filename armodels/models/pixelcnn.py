"""The gated PixelCNN (van den Oord et al., 2016), with no blind spot.

v v v v v      The vertical stack sees the rows above, and grows to both sides.
v v v v v      The horizontal stack sees the pixels to the left. It is a WaveNet along
h h o . .      the row, conditioned layer by layer on the vertical stack.
. . . . .      The head orders R -> G -> B inside pixel o.
"""

from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from typing import Self

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from armodels.core.condition import UNCONDITIONAL, Condition, LabelEmbedding
from armodels.core.distributions import Distribution
from armodels.core.domain import Domain
from armodels.core.masks import convolve_rows, shift
from armodels.core.network import Cache, Network, Position, put, take
from armodels.models.gated import GatedConfig, GatedStack, Levels, exchange, gate

NEW_ROW = -1  # the phase of a step that finishes a row


class PixelCNNConfig(GatedConfig):
    dilations: list[PositiveInt] = Field([1, 2, 4, 8, 4, 2, 1], min_length=1)
    """The layers' dilations, repeated as often as needed."""

    @property
    def layer_dilations(self) -> list[int]:
        return list(islice(cycle(self.dilations), self.layers))

    @model_validator(mode="after")
    def _no_holes(self) -> Self:
        ordered = sorted(self.layer_dilations)
        if any(dilation > 1 + reach for dilation, reach in zip(ordered, accumulate(ordered, initial=0), strict=False)):
            raise ValueError(
                f"model.dilations={self.dilations} would leave blind spots: "
                "each must be at most one more than the sum of the smaller ones."
            )
        return self


@dataclass(kw_only=True)
class PixelCNNCache(Cache):
    row: Tensor
    """(batch, columns, channels): the tokens of the row being made, over those of the row before."""
    above: Tensor
    """(batch, reach, columns, width): the vertical stack's ring of rows."""
    biases: Tensor
    """(batch, columns, layers, 2 x width): what the vertical stack tells this row."""
    ring: Tensor
    """The horizontal stack's ring."""
    features: Tensor
    """(batch, skip_width) of the current pixel, which all its channels use."""


class PixelCNN(Network):
    Config = PixelCNNConfig
    config: PixelCNNConfig

    def __init__(self, config: PixelCNNConfig, domain: Domain) -> None:
        super().__init__(config, domain)
        assert domain.grid is not None
        self.rows, self.columns, self.channels = domain.grid
        width, dilations = config.width, config.layer_dilations
        # Black and white are often spikes, so they get features of their own. The 1 tells a pixel from the border.
        level = torch.linspace(-1, 1, domain.vocab, device="cpu")
        self.levels = Levels(torch.stack([level, level == -1, level == 1, torch.ones_like(level)], dim=-1))
        self.embed_above = nn.Conv2d(self.levels.width * self.channels, width, (1, 3))
        self.embed_left = nn.Linear(self.levels.width * self.channels, width, bias=False)
        self.labels = LabelEmbedding(domain.labels, config.layers * 4 * width) if domain.labels else None
        self.vertical = nn.ModuleList(nn.Conv2d(width, 2 * width, (2, 3)) for _ in dilations)
        self.links = nn.ModuleList(nn.Linear(width, 2 * width, bias=False) for _ in dilations)
        self.stack = GatedStack(config, dilations)
        self.head = config.make_head(domain)

    def _from_above(self, pixels: Tensor) -> Tensor:
        """The vertical stack's input for the rows just below `pixels` (batch, rows, columns, channels)."""
        assert self.embed_above.bias is not None
        return convolve_rows(self.levels(pixels).flatten(-2), self.embed_above.weight, self.embed_above.bias, 1)

    def _from_left(self, pixels: Tensor) -> Tensor:
        """The horizontal stack's input for the places just right of `pixels` (..., channels)."""
        return self.embed_left(self.levels(pixels).flatten(-2))

    def _vertical(self, v: Tensor, condition: Condition, ring: Tensor | None = None, row: Position = 0) -> list[Tensor]:
        """For each layer, the (batch, rows, columns, 2 x width) bias on the horizontal gates.

        With `ring`, `v` is the one row number `row`, and the rows above it come from the ring.
        """
        labels = None
        if self.labels is not None:
            labels = self.labels.of(condition, len(v)).view(len(v), 1, 1, 2 * self.config.layers, -1).unbind(3)
        biases = []
        for layer, dilation in enumerate(self.stack.dilations):
            weight, bias = self.vertical[layer].weight, self.vertical[layer].bias
            assert isinstance(weight, Tensor) and isinstance(bias, Tensor)
            if ring is None:
                inner = convolve_rows(v, weight, bias, dilation)
            else:
                past = exchange(ring[:, self.stack.offsets[layer] : self.stack.offsets[layer + 1]], v, row)
                pair = rearrange([past, v], "two b 1 w c -> b c two w")
                inner = F.conv2d(pair, weight, bias, padding=(0, dilation), dilation=(1, dilation)).permute(0, 2, 3, 1)
            v = v + gate(inner if labels is None else inner + labels[2 * layer].to(inner.dtype))
            link = self.links[layer](v)
            biases.append(link if labels is None else link + labels[2 * layer + 1].to(link.dtype))
        return biases

    def features(self, tokens: Tensor, condition: Condition) -> Tensor:
        steps = tokens.shape[1] // self.channels
        whole_rows = F.pad(tokens, (0, -tokens.shape[1] % (self.columns * self.channels)))
        pixels = rearrange(whole_rows, "b (h w c) -> b h w c", w=self.columns, c=self.channels)
        biases = self._vertical(shift(self._from_above(pixels), dim=1), condition)
        left = shift(self._from_left(pixels), dim=2)
        features = self.stack(left.flatten(0, 1), (bias.flatten(0, 1) for bias in biases))
        return rearrange(features, "(b h) w f -> b (h w) f", b=len(tokens))[:, :steps]

    def new_cache(self, batch: int, length: int, condition: Condition = UNCONDITIONAL) -> PixelCNNCache:
        config, zeros = self.config, self.embed_left.weight.new_zeros
        return PixelCNNCache(
            condition=condition,
            row=zeros(batch, self.columns, self.channels, dtype=torch.long),
            above=zeros(batch, self.stack.reach, self.columns, config.width),
            biases=zeros(batch, self.columns, config.layers, 2 * config.width),
            ring=self.stack.new_ring(batch),
            features=zeros(batch, config.skip_width),
        )

    def begin_row(self, cache: PixelCNNCache, row: Position) -> None:
        """Run the vertical stack for `row`, from the finished row in `cache.row`."""
        v = self._from_above(cache.row[:, None])
        biases = self._vertical(v * (row > 0), cache.condition, cache.above, row)
        cache.biases.copy_(rearrange(biases, "l b 1 w c -> b w l c"))
        cache.ring.zero_()

    def phase(self, position: int) -> int:
        """The channel that the step predicts, or NEW_ROW."""
        along = (position + 1) % (self.columns * self.channels)
        return along % self.channels if along else NEW_ROW

    def _predict(self, cache: PixelCNNCache) -> Distribution:
        phase = cache.phase if isinstance(cache.position, Tensor) else self.phase(cache.position - 1)
        pixel = cache.position // self.channels
        column = pixel % self.columns
        if phase == NEW_ROW:
            self.begin_row(cache, pixel // self.columns)
        if phase in (NEW_ROW, 0):
            left = self._from_left(take(cache.row, (column - 1) % self.columns))
            biases = take(cache.biases, column).unbind(2)
            cache.features.copy_(
                self.stack(torch.zeros_like(left) if phase == NEW_ROW else left, biases, cache.ring, column)[:, 0]
            )
        return self.head.next(cache.features, take(cache.row, column)[:, 0, : max(phase, 0)])

    def prefill(self, tokens: Tensor, cache: PixelCNNCache) -> Distribution:
        row_length = self.columns * self.channels
        for row in range(tokens.shape[1] // row_length):  # whole rows need only the vertical stack
            self.begin_row(cache, row)
            cache.row.copy_(tokens[:, cache.position : cache.position + row_length].view_as(cache.row))
            cache.position += row_length
        distribution = self._predict(cache)
        for token in tokens[:, cache.position :].unbind(1):
            distribution = self.step(token, cache)
        return distribution

    def step(self, token: Tensor, cache: PixelCNNCache) -> Distribution:
        put(cache.row.view(len(token), -1), cache.position % (self.columns * self.channels), token[:, None])
        cache.position += 1
        return self._predict(cache)

    def sees(self, position: int) -> Tensor:
        pixel, pixels = position // self.channels, torch.arange(position) // self.channels
        up = pixel // self.columns - pixels // self.columns
        across = (pixel % self.columns - pixels % self.columns).abs()
        return torch.maximum(up, across) <= self.stack.reach + 1

    def describe_reach(self) -> str:
        return f"receptive field {self.stack.reach + 1} pixels up and to each side"
