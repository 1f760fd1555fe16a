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
from armodels.kernels.gpu.overlap import overlaps, prefetch, wait_turn

VECTOR_ROWS = 2
VECTOR_TILE = 4096  # weights that a program of `times_vector` holds
PREFETCHED_OUTPUTS = tl.constexpr(8192)  # a wider matrix, such as a head, would only push others out of the L2 cache
LINE = tl.constexpr(64)  # 16-bit weights in a line of that cache
PROGRAMS = 128  # about one for each multiprocessor


class Norm(NamedTuple):
    gain: Tensor
    shift: Tensor | None
    """None for an RMS norm, which doesn't centre its input either."""
    eps: float
    scratch: Tensor
    """Room for the normalised rows, in the type that products multiply."""


@triton.jit
def row_of(values: tl.tensor, inputs: tl.constexpr, span: tl.constexpr) -> tl.tensor:
    return tl.load(values + tl.arange(0, span), tl.arange(0, span) < inputs, 0.0).to(tl.float32)


@triton.jit
def normalised(x: tl.tensor, gain: tl.tensor, shift: tl.tensor, eps: tl.constexpr, inputs: tl.constexpr) -> tl.tensor:
    if shift is not None:
        x = tl.where(tl.arange(0, x.shape[0]) < inputs, x - tl.sum(x, 0) / inputs, 0.0)
    x = x / tl.sqrt(tl.sum(x * x, 0) / inputs + eps) * gain
    if shift is not None:
        x += shift
    return x


@triton.jit
def finish(y: tl.tensor, second: tl.tensor, ending: tl.constexpr) -> tl.tensor:
    """`second` is the other half of a SwiGLU, or what is added."""
    if ending == "swiglu":
        y = y * sigmoid(y) * second
    if ending == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    if ending == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        y = y * sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    if ending == "add":
        y += second
    return y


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
    launch_pdl: tl.constexpr,
) -> None:
    row, across = tl.program_id(1), tl.arange(0, span)[None, :]
    column = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    own, real = tl.minimum(column, outputs - 1), column < outputs
    tile, cell = matrix.weight + own[:, None] * inputs + across, target + row * outputs + column
    weight, scale, bias = tl.load(tile, across < inputs, 0), tl.load(matrix.scale + own), tl.load(matrix.bias + own)
    if ending == "swiglu":
        more = tl.load(tile + outputs * inputs, across < inputs, 0)
        more_scale, more_bias = tl.load(matrix.scale + outputs + own), tl.load(matrix.bias + outputs + own)
    gains = None if gain is None else row_of(gain, inputs, span)
    shifts = None if shift is None else row_of(shift, inputs, span)
    wait_turn(launch_pdl)
    x = row_of(source + row * inputs, inputs, span)
    second = tl.load(cell, real, 0.0) if ending == "add" else bias
    if gain is not None:
        x = normalised(x, gains, shifts, eps, inputs)
        if half:  # as for many rows, so that the batch size changes nothing but the order of sums
            x = x.to(tl.float16).to(tl.float32)
    if ending == "swiglu":
        second = tl.sum(more.to(tl.float32) * x[None, :], 1) * more_scale + more_bias
    y = finish(tl.sum(weight.to(tl.float32) * x[None, :], 1) * scale + bias, second, ending)
    tl.store(cell, y.to(target.dtype.element_ty), real)


@triton.jit
def normalise(
    source: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    target: tl.tensor,
    eps: tl.constexpr,
    inputs: tl.constexpr,
    span: tl.constexpr,
    launch_pdl: tl.constexpr,
) -> None:
    first, across = tl.program_id(0).to(tl.int64) * inputs, tl.arange(0, span)
    gains, shifts = row_of(gain, inputs, span), None if shift is None else row_of(shift, inputs, span)
    wait_turn(launch_pdl)
    x = normalised(row_of(source + first, inputs, span), gains, shifts, eps, inputs)
    tl.store(target + first + across, x.to(target.dtype.element_ty), across < inputs)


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
    launch_pdl: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[None, :]
    own, real = tl.minimum(column, outputs - 1), (row < rows) & (column < outputs)
    cell = target + row * outputs + column
    if launch_pdl and outputs < PREFETCHED_OUTPUTS:
        starts = tl.arange(0, triton.next_power_of_2(inputs // LINE + 1))[:, None] * LINE
        lines = own * inputs + tl.minimum(starts, inputs - 1)
        prefetch(matrix.weight + lines)
        if ending == "swiglu":
            prefetch(matrix.weight + outputs * inputs + lines)
    wait_turn(launch_pdl)
    total = tl.full((height, block), 0, tl.float32)
    second = tl.load(cell, real, 0.0) if ending == "add" else total
    for start in range(0, inputs, depth):
        part = start + tl.arange(0, depth)
        x = tl.load(source + row * inputs + part[None, :], (row < rows) & (part[None, :] < inputs), 0.0)
        tile, inside = matrix.weight + own * inputs + part[:, None], part[:, None] < inputs
        total = product(x, tl.load(tile, inside, 0), total)
        if ending == "swiglu":
            second = product(x, tl.load(tile + outputs * inputs, inside, 0), second)
    if ending == "swiglu":
        second = scaled(second, matrix, outputs + own)
    tl.store(cell, finish(scaled(total, matrix, own), second, ending).to(target.dtype.element_ty), real)


def linear(source: Tensor, norm: Norm | None, matrix: Matrix, target: Tensor, ending: str) -> None:
    """`target` from `source`, both contiguous and (rows, width). `ending` is an activation, "add" or "set"."""
    (rows, inputs), outputs = source.shape, target.shape[1]
    gain, shift, eps, operands = norm or (None, None, 0.0, source)
    half, span, early = operands.dtype == torch.float16, tile_size(inputs), overlaps(source.device)
    if rows <= VECTOR_ROWS:
        block = min(max(1, VECTOR_TILE // span), tile_size(outputs))
        times_vector[triton.cdiv(outputs, block), rows](
            source, gain, shift, matrix, target, eps, inputs, outputs, ending, half, span, block,
            launch_pdl=early, num_warps=4 if span <= 4096 else 16,
        )  # fmt: skip
        return
    if norm is not None:
        normalise[(rows,)](source, gain, shift, operands, eps, inputs, span, launch_pdl=early)
    # The largest of these, three stages deep, fit in LEAST_SHARED_MEMORY.
    height = SMALLEST_TILE if rows <= SMALLEST_TILE else 64
    block = min(tile_size(outputs // PROGRAMS), 32 if ending == "swiglu" else 64)
    depth = min(span, 128 if half else 32)
    times_matrix[triton.cdiv(outputs, block), triton.cdiv(rows, height)](
        operands, matrix, target, rows, inputs, outputs, ending, height, block, depth,
        launch_pdl=early, num_warps=4, num_stages=3,
    )  # fmt: skip
