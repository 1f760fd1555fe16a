"""Keeping freed memory during CPU training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST = 2**31 - 1
USUAL_MMAP = 32 << 20  # where glibc's own moving threshold settles


@contextmanager
def keeping_memory() -> Iterator[None]:
    """glibc gives large blocks back to the system at once, and faulting them in again can take a quarter of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST)
    libc.mallopt(M_TRIM_THRESHOLD, LARGEST)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_THRESHOLD, USUAL_MMAP)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * USUAL_MMAP)
        libc.malloc_trim(0)
