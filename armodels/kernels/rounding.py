"""Narrow weights: 16-bit or 8-bit integers, times one fp32 scale for each output.

Integers, unlike fp16, convert to fp32 quickly on every CPU, and can't overflow.
"""

import torch
from torch import Tensor

INTEGERS = {16: torch.int16, 8: torch.int8}


def quantise(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The (outputs, inputs) values that stand for `weight`, and the (outputs, 1) scales that they are multiplied by."""
    if bits == 32:
        return weight, weight.new_ones(len(weight), 1)
    largest = weight.abs().amax(1, keepdim=True)
    scale = (largest / torch.iinfo(INTEGERS[bits]).max).clamp(min=torch.finfo(torch.float32).tiny)
    return (weight / scale).round_().to(INTEGERS[bits]), scale
