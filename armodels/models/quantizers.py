"""Quantisers: continuous vectors to integer codes, with straight-through gradients. Always in fp32."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

DEAD_SHARE = 0.05  # a code used less than this share of the mean is moved onto the data


class Quantized(NamedTuple):
    vectors: Tensor
    codes: Tensor
    loss: Tensor
    """(...,) commitment error of each vector."""


class Quantizer(nn.Module):
    size: int
    width: int

    def vectors(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self) -> None:
        """Learn from the training batches seen since the last call. Every rank calls this once a step."""


class Codebook(Quantizer):
    """Nearest-neighbour codes, each the moving average of its vectors (van den Oord et al., 2017, appendix A.1)."""

    embedding: Tensor
    usage: Tensor

    def __init__(self, size: int, width: int, decay: float) -> None:
        super().__init__()
        self.size, self.width, self.decay = size, width, decay
        self.register_buffer("embedding", torch.randn(size, width))
        self.register_buffer("usage", torch.zeros(size))  # all dead at first, so the first batch places them
        self._seen: list[tuple[Tensor, Tensor]] = []

    def vectors(self, codes: Tensor) -> Tensor:
        return self.embedding[codes]

    def forward(self, z: Tensor, counted: Tensor | None = None) -> Quantized:
        """`z` is (..., width). In training, the vectors marked in `counted` will move the codebook."""
        with torch.autocast(z.device.type, enabled=False):
            z = z.to(self.embedding.dtype)
            codes = F.linear(z.detach(), -2 * self.embedding, self.embedding.square().sum(-1)).argmin(-1)
        if self.training and counted is not None:
            self._seen.append((z.detach()[counted], codes[counted]))
        nearest = self.vectors(codes)
        return Quantized(z + (nearest - z).detach(), codes, (z - nearest).square().mean(-1))

    @torch.no_grad()
    def update(self) -> None:
        z, codes = (torch.cat(parts) for parts in zip(*self._seen, strict=True))
        self._seen.clear()
        # One table for one all-reduce: the sums, the counts, and a random vector of the data for each code.
        ones = torch.ones_like(z[:, :1])
        table = z.new_zeros(self.size, 2 * self.width + 1)
        table[:, : self.width + 1].index_add_(0, codes, torch.cat([z, ones], dim=1))
        if not dist.is_initialized() or dist.get_rank() == 0:
            picks = z[torch.randint(len(z), (self.size,), device=z.device)]
            table[:, self.width + 1 :] = picks + 0.01 * z.std() * torch.randn_like(picks)
        if dist.is_initialized():
            dist.all_reduce(table)
        sums, counts, fresh = table.split([self.width, 1, self.width], dim=1)
        kept = self.decay * self.usage[:, None]
        usage = kept + (1 - self.decay) * counts
        moved = (kept * self.embedding + (1 - self.decay) * sums) / usage.clamp(min=1e-12)
        fair = counts.mean()
        dead = (usage < DEAD_SHARE * fair) | (kept == 0)
        self.embedding.copy_(torch.where(dead, fresh, moved))
        self.usage.copy_(torch.where(dead, 4 * DEAD_SHARE * fair, usage)[:, 0])


class FiniteScalar(Quantizer):
    """Each dimension is bounded and rounded to a few levels, so there is nothing to learn (Mentzer et al., 2023)."""

    levels: Tensor
    strides: Tensor

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        self.size, self.width = math.prod(levels), len(levels)
        strides = [math.prod(levels[:axis]) for axis in range(len(levels))]
        self.register_buffer("levels", torch.tensor(levels, device="cpu"), persistent=False)
        self.register_buffer("strides", torch.tensor(strides, device="cpu"), persistent=False)

    def vectors(self, codes: Tensor) -> Tensor:
        return (codes[..., None] // self.strides % self.levels) * 2 / (self.levels - 1) - 1

    def forward(self, z: Tensor, counted: Tensor | None = None) -> Quantized:
        bounded = z.float().tanh()
        digits = ((bounded.detach() + 1) / 2 * (self.levels - 1)).round().long()
        codes = (digits * self.strides).sum(-1)
        return Quantized(bounded + (self.vectors(codes) - bounded).detach(), codes, torch.zeros_like(bounded[..., 0]))
