"""The settings that an engine works under, whatever its caller has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from armodels.core.errors import UserError


@contextmanager
def full_float32() -> Iterator[None]:
    """No TF32, which cuDNN uses by default, and which is ten times coarser than the engines' tolerance."""
    backends: Any = torch.backends
    kinds = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [kind.fp32_precision for kind in kinds]
    try:
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield
    finally:
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision


@contextmanager
def sampling_on(device: torch.device, rows: int, length: int) -> Iterator[None]:
    try:
        with torch.inference_mode(), ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))  # Triton and graphs use the current device
                stack.enter_context(torch.autocast("cuda", enabled=False))
                stack.enter_context(full_float32())
            yield
    except torch.OutOfMemoryError:
        advice = f"Set batch_size below {rows:,}" if rows > 1 else "Lower length, or use device=cpu"
        raise UserError(f"{device} ran out of memory for {rows:,} x {length:,} tokens. {advice}.") from None
