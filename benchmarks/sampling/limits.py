"""What the matrix primitive reaches with nothing else to do, which bounds every other row."""

from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
import torch

from armodels.kernels.cpu.matrix import SET, Affine, Matrices, aligned, multiply, pack
from benchmarks.sampling.measure import CORES, race

WIDTH = 384


@dataclass(frozen=True)
class Limit:
    megabytes: float
    bits: int
    rows: int
    threads: int
    products: float
    """Billions of multiply-adds a second."""


@numba.njit(nogil=True)
def sweep(matrices: Matrices, x: np.ndarray, y: np.ndarray, repeats: int) -> None:
    for _ in range(repeats):
        for index in range(len(matrices.table)):
            multiply(matrices, index, x, y, SET)


def sweep_all(pool: ThreadPoolExecutor, shares: list[Matrices], rows: int, repeats: int) -> None:
    list(pool.map(lambda share: sweep(share, aligned(rows, WIDTH), aligned(rows, WIDTH), repeats), shares))


def limits(_: Namespace) -> Iterator[Limit]:
    cases = [(1.2e6, 16, 1, 1), (1.2e6, 16, 96, CORES)]
    cases += [(weights, bits, 1, CORES) for weights in (10.8e6, 124e6) for bits in (16, 8)]
    for weights, bits, rows, threads in cases:
        count = round(weights / threads / WIDTH**2)
        shares = [pack([Affine(torch.randn(WIDTH, WIDTH))] * count, bits) for _ in range(threads)]
        work = rows * threads * count * WIDTH**2
        repeats = round(5e9 / work)
        with ThreadPoolExecutor(threads) as pool:
            rate = race({"": partial(sweep_all, pool, shares, rows, repeats)}, work * repeats / 1e9, rounds=7)[""]
        yield Limit(sum(len(share.data) for share in shares) / 1e6, bits, rows, threads, rate)
