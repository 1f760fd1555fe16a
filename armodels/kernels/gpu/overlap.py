"""Letting a kernel start, and fetch its weights, while the kernels before it still run. It needs Hopper or later.

A kernel launched with `launch_pdl` must call `wait_turn` before it writes anything, or reads anything but weights.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def overlaps(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def wait_turn(launch_pdl: tl.constexpr) -> None:
    if launch_pdl:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Into the L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)
