"""A Transformer's linear layers, with the norm before them and the activation or the residual sum after.

A few rows are bound by the weights' traffic, so each takes one kernel with many small programs. More rows are
normalised once, and then go through a real matrix product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from armodels.kernels.gpu.matrix import SMALLEST_TILE, Matrix, product, scaled, sigmoid, tile_size

VECTOR_ROWS = 2
VECTOR_TILE = 4096  # weights that a program of `times_vector` holds
PROGRAMS = 128  # about one for each multiprocessor


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor | None
    """None for an RMS norm, which doesn't centre its input either."""
    eps: float
    scratch: Tensor
    """Room for the normalised rows, in the type that products multiply."""


@triton.jit
def normalised(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, eps: tl.constexpr, inputs: tl.constexpr, span: tl.constexpr
) -> tl.tensor:
    across = tl.arange(0, span)
    if shift is not None:
        x = tl.where(across < inputs, x - tl.sum(x, 0) / inputs, 0.0)
    x = x / tl.sqrt(tl.sum(x * x, 0) / inputs + eps) * tl.load(gain + across, across < inputs, 0.0)
    if shift is not None:
        x += tl.load(shift + across, across < inputs, 0.0)
    return x


@triton.jit
def finish(
    total: tl.tensor,
    second: tl.tensor,
    matrix: Matrix,
    column: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    outputs: tl.constexpr,
    ending: tl.constexpr,
) -> None:
    column = tl.minimum(column, outputs - 1)
    y = scaled(total, matrix, column)
    if ending == "swiglu":
        y = y * sigmoid(y) * scaled(second, matrix, outputs + column)
    if ending == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    if ending == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        y = y * sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    if ending == "add":
        y += tl.load(target, inside, 0.0)
    tl.store(target, y.to(target.dtype.element_ty), inside)


@triton.jit
def times_vector(
    source: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    matrix: Matrix,
    target: tl.tensor,
    eps: tl.constexpr,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    ending: tl.constexpr,
    half: tl.constexpr,
    span: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, across = tl.program_id(1), tl.arange(0, span)
    column = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tile = matrix.weight + column[:, None] * inputs + across[None, :]
    inside = (column[:, None] < outputs) & (across[None, :] < inputs)
    weight = tl.load(tile, inside, 0)
    x = tl.load(source + row * inputs + across, across < inputs, 0.0).to(tl.float32)
    if gain is not None:
        x = normalised(x, gain, shift, eps, inputs, span)
        if half:  # as for many rows, so that the batch size changes nothing but the order of sums
            x = x.to(tl.float16).to(tl.float32)
    total = tl.sum(weight.to(tl.float32) * x[None, :], 1)
    second = total
    if ending == "swiglu":
        second = tl.sum(tl.load(tile + outputs * inputs, inside, 0).to(tl.float32) * x[None, :], 1)
    finish(total, second, matrix, column, target + row * outputs + column, column < outputs, outputs, ending)


@triton.jit
def normalise(
    source: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    target: tl.tensor,
    eps: tl.constexpr,
    inputs: tl.constexpr,
    span: tl.constexpr,
) -> None:
    across = tl.arange(0, span)
    cell = tl.program_id(0).to(tl.int64) * inputs + across
    x = normalised(tl.load(source + cell, across < inputs, 0.0), gain, shift, eps, inputs, span)
    tl.store(target + cell, x.to(target.dtype.element_ty), across < inputs)


@triton.jit(do_not_specialize=["rows"])
def times_matrix(
    source: tl.tensor,
    matrix: Matrix,
    target: tl.tensor,
    rows: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    ending: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[None, :]
    total = tl.full((height, block), 0, tl.float32)
    second = total
    for start in range(0, inputs, depth):
        part = start + tl.arange(0, depth)
        x = tl.load(source + row * inputs + part[None, :], (row < rows) & (part[None, :] < inputs), 0.0)
        tile, inside = matrix.weight + column * inputs + part[:, None], (column < outputs) & (part[:, None] < inputs)
        total = product(x, tl.load(tile, inside, 0), total)
        if ending == "swiglu":
            second = product(x, tl.load(tile + outputs * inputs, inside, 0), second)
    cell = target + row * outputs + column
    finish(total, second, matrix, column, cell, (row < rows) & (column < outputs), outputs, ending)


def linear(source: Tensor, norm: Norm | None, matrix: Matrix, target: Tensor, ending: str) -> None:
    """`target` from `source`, both contiguous and (rows, width). `ending` is an activation, "add" or "set"."""
    (rows, inputs), outputs = source.shape, target.shape[1]
    gain, shift, eps, operands = norm or (None, None, 0.0, source)
    half, span = operands.dtype == torch.float16, tile_size(inputs)
    if rows <= VECTOR_ROWS:
        block = min(max(1, VECTOR_TILE // span), tile_size(outputs))
        times_vector[triton.cdiv(outputs, block), rows](
            source, gain, shift, matrix, target, eps, inputs, outputs, ending, half, span, block,
            num_warps=4 if span <= VECTOR_TILE else 16,
        )  # fmt: skip
        return
    if norm is not None:
        normalise[(rows,)](source, gain, shift, operands, eps, inputs, span)
    # The largest of these, three stages deep, fit in LEAST_SHARED_MEMORY.
    height = SMALLEST_TILE if rows <= SMALLEST_TILE else 64
    block = min(tile_size(outputs // PROGRAMS), 32 if ending == "swiglu" else 64)
    depth = min(span, 128 if half else 32)
    times_matrix[triton.cdiv(outputs, block), triton.cdiv(rows, height)](
        operands, matrix, target, rows, inputs, outputs, ending, height, block, depth, num_warps=4, num_stages=3
    )
