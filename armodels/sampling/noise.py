"""Noise as a pure function of (seed, row, position, draw), so a sample never depends on how it was batched."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from armodels.core.distributions import DRAWS


def _mix(state: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Output number `index` of SplitMix64 (Steele et al., 2014) started at `state`."""
    x = state + (index + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def uniform(seed: int, rows: Sequence[int], start: int, stop: int) -> Tensor:
    """(rows, stop - start, DRAWS) float32, strictly between 0 and 1."""
    root = _mix(np.array([seed], np.uint64), np.zeros(1, np.uint64))
    streams = _mix(root, np.array(rows, np.uint64))
    bits = _mix(streams[:, None], np.arange(start * DRAWS, stop * DRAWS, dtype=np.uint64))
    # 23 bits and a half are what float32 holds exactly.
    values = ((bits >> 41).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    return torch.from_numpy(values.reshape(len(rows), stop - start, DRAWS))
