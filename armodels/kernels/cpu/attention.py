"""Attention over a cache that is laid out in panels, so that both of its products are the matrix primitive's."""

import math
import mmap
from typing import NamedTuple, cast

import numpy as np

from armodels.kernels.cpu.compiler import inlined, routine
from armodels.kernels.cpu.maths import ONE, ZERO, copy, exp, f32, largest, total
from armodels.kernels.cpu.matrix import SET, address, aligned, multiply_panel, padded
from armodels.kernels.cpu.tile import PANEL, TILE_ROWS

LARGE = 1 << 27  # bytes
UNSCALED = np.repeat(np.array([1, 0], np.float32), PANEL)
FP32 = cast(int, np.int64(32))


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    eps: float
    gains: np.ndarray
    """(layers, 2, size) of the queries' and the keys' norms, or of size 0."""
    rotations: np.ndarray
    """(2, context, size / 2) cosines and sines, or of size 0."""


class Memory(NamedTuple):
    keys: np.ndarray
    """(layers, rows x key heads, slots / PANEL, size, PANEL)"""
    values: np.ndarray
    """(layers, rows x key heads, size / PANEL, slots, PANEL)"""
    queries: np.ndarray
    """(shares, TILE_ROWS, padded size): a tile of queries, and then what they gathered."""
    scores: np.ndarray
    """(shares, TILE_ROWS, padded slots)"""


def on_demand(*shape: int) -> np.ndarray:
    """Zeros that take memory as they are written. NumPy's huge pages would take it all in the first, long, call."""
    size = 4 * math.prod(shape)
    if size < LARGE:
        return aligned(*shape)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.float32).reshape(shape)


def new_memory(heads: Heads, rows: int, slots: int, shares: int) -> Memory:
    groups = (len(heads.gains), rows * heads.keys)
    return Memory(
        keys=on_demand(*groups, padded(slots) // PANEL, heads.size, PANEL),
        values=on_demand(*groups, padded(heads.size) // PANEL, slots, PANEL),
        queries=aligned(shares, TILE_ROWS, padded(heads.size)),
        scores=aligned(shares, TILE_ROWS, padded(slots)),
    )


@routine
def normalise(x: np.ndarray, mean: float, eps: float, gain: np.ndarray, result: np.ndarray) -> None:
    """RMSNorm of x - mean, over as many values as `gain` has."""
    squares = ZERO
    for index in range(len(gain)):
        squares += (x[index] - mean) * (x[index] - mean)
    scale = ONE / np.sqrt(squares / f32(len(gain)) + eps)
    for index in range(len(gain)):
        result[index] = (x[index] - mean) * scale * gain[index]


@routine
def place_head(head: np.ndarray, gain: np.ndarray, heads: Heads, place: int, result: np.ndarray) -> None:
    """A query or a key, normalised and rotated."""
    if len(gain):
        normalise(head, ZERO, heads.eps, gain, result)
    else:
        copy(head, result[: heads.size])
    cos, sin, later = heads.rotations[0, place], heads.rotations[1, place], result[heads.size // 2 :]
    for index in range(len(cos)):
        first, second = result[index], later[index]
        result[index] = first * cos[index] - second * sin[index]
        later[index] = second * cos[index] + first * sin[index]


@inlined
def product(panels: np.ndarray, depth: int, rows: int, x: np.ndarray, y: np.ndarray) -> None:
    for number in range(len(panels)):
        target = address(y) + number * PANEL * 4
        panel, affine = address(panels[number]), address(UNSCALED)
        multiply_panel(FP32, panel, depth, affine, rows, address(x), x.strides[0], target, y.strides[0], SET)


@inlined
def remember(heads: Heads, memory: Memory, layer: int, group: int, share: int, qkv: np.ndarray, place: int) -> None:
    """Store one key head's keys and values, from a row's projections `qkv` at the places from `place` on."""
    size, head = heads.size, heads.queries + group % heads.keys
    keys, values, key = memory.keys[layer, group], memory.values[layer, group], memory.queries[share, 0]
    for item in range(len(qkv)):
        slot, value = place + item, qkv[item][(head + heads.keys) * size :]
        place_head(qkv[item][head * size :], heads.gains[layer, 1], heads, slot, key)
        for index in range(size):
            keys[slot // PANEL, index, slot % PANEL] = key[index]
        for panel in range(len(values)):
            copy(value[panel * PANEL :], values[panel, slot][: size - panel * PANEL])


@inlined
def attend(
    heads: Heads, memory: Memory, layer: int, group: int, share: int, qkv: np.ndarray, place: int, mixed: np.ndarray
) -> None:
    """Write to `mixed` what each query that uses this key head gathers. They go through the products in tiles."""
    size, sharing = heads.size, heads.queries // heads.keys
    queries, scores = memory.queries[share], memory.scores[share]
    first_head, scale = group % heads.keys * sharing, ONE / np.sqrt(f32(size))
    for first in range(0, len(qkv) * sharing, TILE_ROWS):
        count = min(TILE_ROWS, len(qkv) * sharing - first)
        slots = place + (first + count - 1) // sharing + 1
        for query in range(count):
            item, head = (first + query) // sharing, first_head + (first + query) % sharing
            place_head(qkv[item][head * size :], heads.gains[layer, 0], heads, place + item, queries[query])
        product(memory.keys[layer, group][: (slots + PANEL - 1) // PANEL], size, count, queries, scores)
        for query in range(count):
            visible = place + (first + query) // sharing + 1
            # Whole panels, with the future masked, keep these loops free of slow remainders.
            weights = scores[query][: (slots + PANEL - 1) // PANEL * PANEL]
            weights[visible:] = -np.inf
            best = largest(weights)
            for slot in range(len(weights)):
                weights[slot] = exp((weights[slot] - best) * scale)
        product(memory.values[layer, group], slots, count, scores, queries)
        for query in range(count):
            item, head = (first + query) // sharing, first_head + (first + query) % sharing
            inverse = ONE / total(scores[query][: (slots + PANEL - 1) // PANEL * PANEL])
            gathered, result = queries[query], mixed[item][head * size :]
            for index in range(size):
                result[index] = gathered[index] * inverse
