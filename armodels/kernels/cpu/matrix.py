"""Matrices packed into panels, in the order that a kernel reads them, and products with them."""

import math
from collections.abc import Iterable
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armodels.kernels.cpu.compiler import inlined, routine
from armodels.kernels.cpu.tile import CACHE_LINE, PANEL, TILE_ROWS, tile
from armodels.kernels.rounding import quantise

AFFINE_BYTES = 2 * PANEL * 4
SET, ADD = (cast(int, np.int64(flag)) for flag in (0, 1))  # Numba would compile a routine anew for each plain int
LOOKAHEAD = 2048  # bytes between the weights in use and those being fetched


class Matrices(NamedTuple):
    data: np.ndarray
    """Bytes: panel after panel, each followed by its scales and biases."""
    table: np.ndarray
    """(matrices, 3): where each starts in `data`, its inputs and its panels."""
    bits: int


class Affine(NamedTuple):
    """A layer to pack."""

    weight: Tensor
    """(outputs, inputs)"""
    bias: Tensor | None = None
    parts: int = 1
    """The outputs are this many equal parts, whose panels take turns."""
    inputs: slice = slice(None)
    """The columns to keep. They are rounded as part of the whole."""

    @classmethod
    def of(cls, layer: torch.nn.Module, parts: int = 1) -> "Affine":
        return cls(layer.get_parameter("weight"), getattr(layer, "bias", None), parts)

    def panels(self) -> list[slice]:
        size = len(self.weight) // self.parts
        return [
            slice(part * size + start, part * size + min(size, start + PANEL))
            for start in range(0, size, PANEL)
            for part in range(self.parts)
        ]


def padded(size: int) -> int:
    """Products write whole panels, so whatever receives one is this wide."""
    return -(-size // PANEL) * PANEL


def aligned(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def array(tensor: Tensor) -> np.ndarray:
    """The same memory, if it is contiguous."""
    return tensor.detach().contiguous().numpy()


@torch.no_grad()
def pack(layers: Iterable[Affine], bits: int) -> Matrices:
    layers, table, size = list(layers), [], 0
    for layer in layers:
        depth, panels = layer.weight[:, layer.inputs].shape[1], len(layer.panels())
        table.append((size, depth, panels))
        size += panels * (depth * PANEL * bits // 8 + AFFINE_BYTES)
    data, written = aligned(size, dtype=np.uint8), 0
    for layer in layers:
        for outputs in layer.panels():
            values, scale = quantise(layer.weight[outputs], bits)
            bias = torch.zeros_like(scale) if layer.bias is None else layer.bias[outputs, None]
            for part in (values[:, layer.inputs], scale, bias):
                block = array(F.pad(part.T, (0, PANEL - len(part)))).reshape(-1).view(np.uint8)
                data[written : written + len(block)] = block
                written += len(block)
    return Matrices(data, np.array(table, np.int64), bits)


@routine
def multiply_panel(
    bits: int, panel: int, depth: int, affine: int, rows: int, x: int, x_stride: int, y: int, y_stride: int, add: int
) -> None:
    """Any number of rows times one panel. `panel`, `affine`, `x` and `y` are addresses, as `Operands` describes."""
    pace, ahead, tiles = PANEL * bits // 8, panel + LOOKAHEAD, 1
    if rows > TILE_ROWS:  # the panel will be in the cache: fetch the next one evenly, over all the tiles
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        pace, ahead = (pace + tiles - 1) // tiles, panel + depth * pace + AFFINE_BYTES
    while tiles:
        count = rows // tiles if tiles > 1 else rows
        tile(bits, count, (panel, depth, affine, x, x_stride, y, y_stride, add, ahead, pace))
        x, y, ahead = x + count * x_stride, y + count * y_stride, ahead + depth * pace
        rows, tiles = rows - count, tiles - 1


@inlined
def address(values: np.ndarray) -> int:
    return np.int64(values.ctypes.data)  # type: ignore[return-value]


@inlined
def multiply_part(
    matrices: Matrices, index: int, first: int, last: int, x: np.ndarray, y: np.ndarray, add: int
) -> None:
    """Panels `first` up to `last` of y = x W + b, or with `add` of y += x W + b, for every row of `x`."""
    depth = matrices.table[index, 1]
    size = depth * PANEL * matrices.bits // 8
    for number in range(first, last):
        panel = address(matrices.data) + matrices.table[index, 0] + number * (size + AFFINE_BYTES)
        target = address(y) + number * PANEL * 4
        multiply_panel(
            matrices.bits, panel, depth, panel + size, len(x), address(x), x.strides[0], target, y.strides[0], add
        )


@inlined
def multiply(matrices: Matrices, index: int, x: np.ndarray, y: np.ndarray, add: int) -> None:
    multiply_part(matrices, index, 0, matrices.table[index, 2], x, y, add)
