"""Threads that go through one kernel together, stage by stage, and don't stall when one of them has no core.

A stage is cut into one share a thread. The calling thread does its own, then any that nobody has started, so a
helper that is asleep is not waited for. When it wakes, it finds those stages done and skips through them.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from armodels.kernels.cpu import threads
from armodels.kernels.cpu.compiler import inlined, routine
from armodels.kernels.cpu.matrix import address, aligned

DONE = -1
ABANDONED = -1  # in place of the first share's mark
SHARE_WORK = 1 << 16  # multiplications that take longer than handing them over
PATIENCE = 2000  # looks at an unfinished share before offering the core to whoever holds it
LOST_SECONDS, REST_SECONDS = 0.005, 0.3
YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"

_resting_until: dict[int, float] = {}


def team_size(threads: int, parts: int, work: int) -> int:
    """How many members pay, for stages of `work` multiplications that can be cut into `parts`."""
    return max(1, min(threads, parts, work // SHARE_WORK))


def _help(work: Callable[[], None], member: int) -> None:
    """A helper that loses its core in the middle of a share does hold the others up, so it then sits out a while."""
    began, used = time.perf_counter(), time.thread_time()
    work()
    elapsed = time.perf_counter() - began
    if elapsed - (time.thread_time() - used) > max(LOST_SECONDS, elapsed / 3):
        _resting_until[member] = time.perf_counter() + REST_SECONDS


def together(kernel: Callable[..., None], arguments: tuple[Any, ...], members: int) -> None:
    """Run `kernel(*arguments, board, member)` on this thread, as member 0, and on any of the others that turn up."""
    # For each share, on cache lines of its own: 2 x stage - 1 once it is claimed, and 2 x stage once it is finished.
    board = aligned(members, 16, dtype=np.int64)
    now, helpers = time.perf_counter(), []
    try:
        for member in range(1, members):
            if _resting_until.get(member, now) <= now:
                helpers.append(threads.submit(partial(_help, partial(kernel, *arguments, board, member), member)))
        kernel(*arguments, board, 0)
    except BaseException:  # such as Ctrl-C while compiling: a helper would wait for this thread's share for ever
        board[0, 0] = ABANDONED
        raise
    finally:
        for helper in helpers:
            helper.cancel()


def _cell(builder: Any, place: Any) -> Any:
    return builder.inttoptr(place, ir.IntType(64).as_pointer())


@intrinsic
def _read(typing: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_cell(builder, arguments[0]), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def _write(typing: Any, place: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[1], _cell(builder, arguments[0]), "release", 8)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


@intrinsic
def _replace(typing: Any, place: Any, expected: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_cell(builder, arguments[0]), *arguments[1:], "acquire"), 1)

    return types.boolean(types.int64, types.int64, types.int64), emit


@intrinsic
def _give_way(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, YIELD), [])

    return types.int32(), emit


read: Any = _read
write: Any = _write
replace: Any = _replace
give_way: Any = _give_way


@routine
def claim(board: np.ndarray, member: int, stage: int) -> int:
    """A share of `stage` (from 1) that is now this member's to do, or DONE once every share is finished."""
    looks = 0
    while True:
        unfinished = False
        for share in range(len(board)):
            mark = read(address(board[share]))
            if mark == ABANDONED:
                return DONE
            mine = member == 0 or member == share
            if mine and mark == 2 * stage - 2 and replace(address(board[share]), mark, mark + 1):
                return share
            unfinished |= mark < 2 * stage
        if not unfinished:
            return DONE
        looks += 1
        if looks > PATIENCE:
            give_way()


@inlined
def finish(board: np.ndarray, share: int, stage: int) -> None:
    write(address(board[share]), 2 * stage)


@inlined
def portion(count: int, share: int, shares: int) -> tuple[int, int]:
    """Where a share of `count` things starts and stops."""
    return count * share // shares, count * (share + 1) // shares
