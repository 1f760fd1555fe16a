"""Capturing work as CUDA graphs, and keeping them for the next call."""

import threading
import weakref
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch

from armodels.core.collector import collector_paused

Work = Callable[[], None]
SHELF_SIZE = 2  # each entry holds a whole cache

_capturing = threading.Lock()


class CaptureError(RuntimeError):
    """The work was done, but CUDA refused to record it."""


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(work: Work, device: torch.device) -> Work | None:
    """Do `work` once, and give a way to repeat its launches. `work` must change nothing but tensors, in place."""
    if device.type != "cuda":
        work()
        return None
    side, graph = _side_stream(device), torch.cuda.CUDAGraph()
    with _capturing:
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            work()  # compiles kernels and makes library handles, which a capture can't
            side.synchronize()
            # As Inductor does: cuBLAS's workspace must be in this graph's own pool, or freeing another graph frees it.
            torch._C._cuda_clearCublasWorkspaces()
            try:
                # A capture begun in inference mode can leave the generator unusable to other code's captures.
                with (
                    collector_paused(),  # freeing an old graph would spoil the capture
                    torch.inference_mode(False),
                    torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
                    torch.inference_mode(),
                ):
                    work()  # recorded, not run
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise CaptureError(str(error)) from error
            finally:
                torch._C._cuda_clearCublasWorkspaces()
    return graph.replay


class Graphs:
    """One graph for each kind of work on the same tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replays: dict[Hashable, Work | None] = {}

    def run(self, kind: Hashable, work: Work) -> None:
        if kind in self.replays:
            (self.replays[kind] or work)()
        else:
            self.replays[kind] = capture(work, self.device)


class Shelf:
    """Graphs with their tensors, between calls. What is lent is off the shelf, so two live streams never share it."""

    def __init__(self) -> None:
        self.idle: dict[Hashable, Any] = {}

    def lend[Kept](self, borrower: object, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """What was kept under `key`, or else `make()`. It comes back when `borrower` is gone."""
        kept = self.idle.pop(key, None)
        if kept is None:
            kept = make()
        weakref.finalize(borrower, self._keep, key, kept)
        return kept

    def _keep(self, key: Hashable, kept: Any) -> None:
        self.idle[key] = kept
        for oldest in list(self.idle)[:-SHELF_SIZE]:
            self.idle.pop(oldest, None)
