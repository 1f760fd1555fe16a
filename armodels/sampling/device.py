"""The settings that an engine works under, whatever its caller has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from armodels.core.errors import UserError
from armodels.core.float32 import full_float32


@contextmanager
def sampling_on(device: torch.device, rows: int, length: int) -> Iterator[None]:
    try:
        with torch.inference_mode(), ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))  # Triton and graphs use the current device
                stack.enter_context(full_float32(device))
            yield
    except torch.OutOfMemoryError:
        advice = f"Set batch_size below {rows:,}" if rows > 1 else "Lower length, or use device=cpu"
        raise UserError(f"{device} ran out of memory for {rows:,} x {length:,} tokens. {advice}.") from None
