"""Cutting a long row into overlapping windows that count each token once."""

from collections.abc import Iterator
from typing import NamedTuple


class Window(NamedTuple):
    start: int
    first: int
    """Tokens from `start` up to here are context; the rest are counted."""
    stop: int


def cut(length: int, span: int, overlap: int) -> Iterator[Window]:
    """Windows of at most `span` tokens, each starting with the last `overlap` tokens of the one before."""
    stop = 0
    while stop < length:
        start, first = max(0, stop - overlap), stop
        stop = min(length, start + span)
        yield Window(start, first, stop)


def window_start(position: int, span: int, overlap: int) -> int:
    """Where the window that counts `position` starts."""
    stride = span - overlap
    return max(0, position - overlap) // stride * stride
