import functools
import os
import sys

import pytest
import tiny
import torch
from hypothesis import settings

from armodels.__main__ import main

pytest.register_assert_rewrite("huggingface_zoo")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure():
    # Test workers share the cores, and idle threads spin.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"  # workers share compiled kernels
    cache.mkdir(exist_ok=True)
    os.environ["ARMODELS_CACHE"] = str(cache)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.make_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """The folder of a tiny finished run of a model. Tests must leave it unchanged."""

    @functools.cache
    def run(model):
        out = tmp_path_factory.mktemp(model)
        tiny.fit(model, data, out)
        return out

    return run


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command in this process, from an empty folder. Gives its status, and what it printed to each stream."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["armodels", *map(str, words)])
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return (1, out, err + status) if isinstance(status, str) else (status or 0, out, err)

    return run
