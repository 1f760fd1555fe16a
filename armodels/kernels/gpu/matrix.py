"""Matrices as the kernels read them, and the product of one tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from armodels.core.distributions import Categorical
from armodels.core.heads import Head
from armodels.kernels.rounding import quantise

SMALLEST_TILE = 16  # on any side, for `tl.dot`


class Matrix(NamedTuple):
    weight: Tensor
    """(outputs, inputs)"""
    scale: Tensor
    """(outputs,) float32, as is the bias."""
    bias: Tensor


def operand_type(head: Head, bits: int) -> torch.dtype:
    """What products multiply. Sums are fp32. Tensor cores need fp16, which is too coarse for a mixture's means."""
    return torch.float16 if bits < 32 and head.family is Categorical else torch.float32


def pack(weight: Tensor, bias: Tensor | None, bits: int, operand: torch.dtype) -> Matrix:
    values, scale = quantise(weight.detach(), bits)
    if values.dtype == torch.int16 and operand == torch.float16:  # converting at every load would be the bottleneck
        values, scale = (values / 2**15).half(), scale * 2**15
    bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
    return Matrix(values.contiguous(), scale.flatten(), bias.contiguous())


def tile_size(size: int) -> int:
    return max(SMALLEST_TILE, triton.next_power_of_2(size))


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    """total + left @ right, with integer weights on either side. Triton's default for fp32 would be TF32."""
    operand: tl.constexpr = right.dtype if left.dtype.is_int() else left.dtype
    return tl.dot(left.to(operand), right.to(operand), total, input_precision="ieee")


@triton.jit
def scaled(total: tl.tensor, matrix: Matrix, outputs: tl.tensor) -> tl.tensor:
    """The layer's `outputs`, from their sums of products."""
    return total * tl.load(matrix.scale + outputs) + tl.load(matrix.bias + outputs)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # one instruction each, unlike a division and `exp`
    return root * root
