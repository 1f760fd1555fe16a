"""Keeping Python's cycle collector out of the way. Its passes over torch and Lightning take seconds."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _skip_last_passes() -> None:
    if "triton" not in sys.modules:  # its bindings would print each object that is left as a leak
        gc.freeze()


@contextmanager
def starting_process() -> Iterator[None]:
    """For the imports of a process that armodels owns. A user's own may count on finalisers at exit."""
    atexit.register(_skip_last_passes)
    with collector_paused():
        yield
        gc.freeze()
        gc.unfreeze()  # together, they move everything to the oldest generation without a pass
