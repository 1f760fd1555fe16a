"""Noise as a pure function of (seed, row, position, draw), so a sample never depends on how it was batched."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armodels.core.distributions import DRAWS

FEWEST_ON_GPU = 1 << 14  # fewer values than this cost less than the launches


def _top(x: Any, bits: int) -> Any:
    """The highest bits of signed integers, since PyTorch has no arithmetic on unsigned ones."""
    return (x >> (64 - bits)) & ((1 << bits) - 1)


def _mix(state: Any, index: Any) -> Any:
    """Output number `index` of SplitMix64 (Steele et al., 2014) started at `state`, in int64 arrays or tensors."""
    x = state + (index + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _top(x, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _top(x, 37)) * (0x94D049BB133111EB - 2**64)
    return x ^ _top(x, 33)


def uniform(seed: int, rows: Sequence[int], start: int, stop: int, device: torch.device | None = None) -> Tensor:
    """(rows, stop - start, DRAWS) float32, strictly between 0 and 1. It is on the CPU, or on `device` if that pays."""
    root = _mix(np.array([seed], np.uint64).view(np.int64), np.zeros(1, np.int64))
    parts: list[Any] = [_mix(root, np.array(rows, np.int64))[:, None], np.arange(start * DRAWS, stop * DRAWS)]
    if device is not None and device.type == "cuda" and len(rows) * len(parts[1]) >= FEWEST_ON_GPU:
        parts = [torch.from_numpy(part).to(device) for part in parts]
    odd = _top(_mix(*parts), 24) | 1  # which float32 holds exactly
    return torch.as_tensor(odd).float().mul_(2.0**-24).view(len(rows), stop - start, DRAWS)
