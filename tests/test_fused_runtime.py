"""What the kernels stand on: the disk cache, other CPUs' code, and the threads."""

import os
import platform
import queue
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numba
import pytest

from armodels.kernels.cpu import compiler, team, threads
from armodels.kernels.cpu.team import claim

PART = """
from compiler import routine

@routine
def answer():
    return {}
"""
MAIN = """
import numpy as np
from compiler import kernel
from part import answer

@kernel("small")
def fill(values):
    values[0] = answer()

values = np.zeros(1, np.int64)
fill(values), fill(values)
print(values[0])
"""
PRODUCTS = """
import torch
from armodels.kernels.cpu.compiler import kernel
from armodels.kernels.cpu.matrix import ADD, Affine, aligned, multiply, pack

@kernel("product")
def product(matrices, x, y):
    multiply(matrices, 0, x, y, ADD)

torch.manual_seed(0)
weight, bias = torch.randn(70, 37), torch.randn(70)
for bits, tolerance in [(32, 1e-4), (16, 1e-3), (8, 0.3)]:
    for rows in range(1, 15):
        x, y = torch.randn(rows, 37), aligned(rows, 128) + 1
        product(pack([Affine(weight, bias)], bits), x.numpy(), y)
        torch.testing.assert_close(torch.from_numpy(y[:, :70]), 1 + x @ weight.T + bias, atol=tolerance, rtol=0)
"""


def python(script, **environment):
    done = subprocess.run([sys.executable, script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr.splitlines()


@pytest.fixture
def source(tmp_path):
    """A small kernel in two files, beside a copy of the compiler."""
    folder = tmp_path / "source"
    folder.mkdir()
    shutil.copy(compiler.__file__, folder)
    (folder / "__pycache__").touch()  # nothing can be kept beside the source, even by root
    (folder / "part.py").write_text(PART.format(1))
    (folder / "main.py").write_text(MAIN)
    return folder


def test_a_kernel_is_compiled_once_and_again_after_an_edit_or_damage(source, tmp_path):
    def launch():
        return python(source / "main.py", ARMODELS_CACHE=str(tmp_path / "cache"))

    notice = ["Compiling the small kernel for this CPU. This happens once."]
    assert [launch(), launch()] == [("1", notice), ("1", [])]
    (source / "part.py").write_text(PART.format(2))
    assert launch() == ("2", notice)
    for path in Path(tmp_path, "cache").rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:20])
    assert [launch(), launch()] == [("2", notice), ("2", [])]


def test_a_kernel_runs_with_nowhere_to_keep_it(source, tmp_path):
    blocked = str(source / "main.py" / "cache")
    answer, (notice,) = python(source / "main.py", ARMODELS_CACHE=blocked, XDG_CACHE_HOME=str(tmp_path))
    assert answer == "1" and "Set ARMODELS_CACHE" in notice


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"], ids=["baseline", "avx2"])
def test_products_are_right_with_fewer_and_narrower_registers(features, tmp_path):
    from llvmlite.binding import get_host_cpu_features

    if features and not (platform.machine() in ("x86_64", "AMD64") and get_host_cpu_features().get("avx2")):
        pytest.skip("this CPU can't run AVX2")
    (script := tmp_path / "products.py").write_text(PRODUCTS)
    python(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)


def test_a_helper_without_a_core_sits_out(monkeypatch):
    monkeypatch.setattr(team, "_resting_until", {})
    monkeypatch.setattr(team, "REST_SECONDS", 1000)
    monkeypatch.setattr(threads, "submit", lambda work: work() or mock.Mock())
    members = []

    def starved(board, member):
        members.append(member)
        time.sleep(0.05)

    team.together(starved, (), 2)
    team.together(starved, (), 2)
    assert members == [1, 0, 0]


def test_a_helper_stops_waiting_when_ctrl_c_keeps_the_caller_out(monkeypatch):
    monkeypatch.setattr(team, "_resting_until", {})
    wait = numba.njit(nogil=True)(lambda board: claim(board, 1, 2))
    boards, started, answers = [], threading.Event(), queue.Queue()

    def kernel(board, member):
        if member == 0:
            started.wait(60)
            raise KeyboardInterrupt
        boards.append(board)
        started.set()
        answers.put(wait(board))

    with pytest.raises(KeyboardInterrupt):
        team.together(kernel, (), 2)
    try:
        assert answers.get(timeout=60) == team.DONE
    finally:
        boards[0][:] = 4  # or a failure would hang the tests


def test_ctrl_c_stops_the_other_threads_too():
    started, stopped = threading.Event(), threading.Event()

    def task():
        if threading.current_thread() is threading.main_thread():
            assert started.wait(60)
            raise KeyboardInterrupt
        try:
            for _ in range(60_000):
                started.set()
                yield stopped.wait(0.001)
        except GeneratorExit:
            stopped.set()

    with pytest.raises(KeyboardInterrupt):
        threads.exhaust([task(), task()], 2)
    assert stopped.wait(30)


def test_an_error_on_another_thread_is_raised():
    started = threading.Event()

    def task():
        if threading.current_thread() is not threading.main_thread():
            started.set()
            raise ZeroDivisionError
        yield started.wait(60)

    with pytest.raises(ZeroDivisionError):
        threads.exhaust([task(), task()], 2)
