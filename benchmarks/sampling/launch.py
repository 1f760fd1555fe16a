"""`armodels sample` as a whole process, against Python importing torch and doing nothing."""

import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.sampling.measure import Row, race

DEFAULT_RUNS = ("transformer", "pixelcnn", "wavenet", "vq_transformer")


def default_runs(arguments: Namespace) -> dict[str, Path]:
    if arguments.runs is None or not all((arguments.runs / name).is_dir() for name in DEFAULT_RUNS):
        raise FileNotFoundError(f"it needs --runs FOLDER, with {', '.join(DEFAULT_RUNS)} in it")
    return {name: arguments.runs / name for name in DEFAULT_RUNS}


def python(*arguments: str, cache: str = "") -> None:
    subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"ARMODELS_CACHE": cache}, check=True, capture_output=True
    )


def sample(run: Path, folder: str) -> None:
    python("-m", "armodels", "sample", f"checkpoint={run}", f"out={mkdtemp(dir=folder)}", cache=folder)


def launch(arguments: Namespace) -> Iterator[Row]:
    for name, run in default_runs(arguments).items():
        with TemporaryDirectory() as folder:
            ours = {"ours": partial(sample, run, folder)}
            first = 1 / race(ours, 1, rounds=1, warm=False)["ours"]
            rates = race(ours | {"": partial(python, "-c", "import torch")}, 1, warm=False)
        notes = {"first launch, seconds": first}
        yield Row(f"Second launch, {name}", "s", rates.pop("ours"), "import torch", rates, 1 / 2.5, notes)
