"""The threads that kernels run on. `torch.set_num_threads` and OMP_NUM_THREADS set their number."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import torch

Calls = Generator[None, None, None]
"""Work that pauses between calls of a kernel, where it may be abandoned."""


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "armodels")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)  # a child has the pool, but none of its threads


def available() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(torch.get_num_threads(), cores)


def submit(work: Callable[[], None]) -> Future[None]:
    """Run `work` on another core. Unless one is idle, Linux would wake a helper on the core of the thread it helps."""
    if sys.platform != "linux":
        return pool().submit(work)
    others = os.sched_getaffinity(0) - {_c_library().sched_getcpu()}

    def elsewhere() -> None:
        with suppress(OSError):
            os.sched_setaffinity(0, others)
        work()

    return pool().submit(elsewhere)


@cache
def _c_library() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def exhaust(tasks: Sequence[Calls], threads: int) -> None:
    """Run every task to its end, each on the next thread that is free. An error or Ctrl-C stops them all."""
    waiting, stopped = deque(tasks), threading.Event()

    def work() -> None:
        while True:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            for _ in task:
                if stopped.is_set():
                    task.close()
                    return

    helpers = [submit(work) for _ in range(min(threads, len(tasks)) - 1)]
    try:
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        stopped.set()
