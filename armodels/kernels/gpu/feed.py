"""Moving a chunk to the device and back, through tensors that stay where a graph expects them."""

from collections.abc import Callable

import torch
from torch import Tensor

from armodels.core.distributions import DRAWS

MOST_STEPS, MOST_TOKENS = 1 << 12, 1 << 20

Run = Callable[[int, Tensor | None], None]
"""Settles that many steps of a feed, and fills in the (steps, rows, head.size) record if there is one."""


class Feed:
    def __init__(self, rows: int, device: torch.device) -> None:
        steps = max(1, min(MOST_STEPS, MOST_TOKENS // rows))
        self.tokens = torch.zeros(steps, rows, dtype=torch.long, device=device)
        """Negative where a token is to be drawn, and is then written."""
        self.noise = torch.zeros(steps, rows, DRAWS, dtype=torch.float32, device=device)
        self.step = torch.zeros((), dtype=torch.long, device=device)
        """Which step a graph is at."""

    def through(self, run: Run, noise: Tensor, forced: Tensor, record: Tensor | None) -> Tensor:
        """`Engine.advance`. These copies are the only times that the host waits."""
        tokens, (most, rows), device = torch.empty_like(forced), self.tokens.shape, self.tokens.device
        for first in range(0, forced.shape[1], most):
            steps = min(most, forced.shape[1] - first)
            part = slice(first, first + steps)
            self.tokens[:steps].copy_(forced[:, part].to(device).T)  # the GPU is far faster at transposing
            self.noise[:steps].copy_(noise[:, part].to(device).transpose(0, 1))
            self.step.zero_()
            recorded = (
                None if record is None else self.noise.new_empty(steps, rows, record.shape[2], dtype=record.dtype)
            )
            run(steps, recorded)
            tokens[:, part] = self.tokens[:steps].T
            if record is not None and recorded is not None:
                record[:, part] = recorded.cpu().transpose(0, 1)
        return tokens
