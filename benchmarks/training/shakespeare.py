"""Whole process against whole process: the time to nanoGPT's loss on Tiny Shakespeare."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.sampling.measure import Row

THEIR_CPU = (
    "--device=cpu --compile=False --eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 "
    "--n_head=4 --n_embd=128 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)


def timed(command: list[str], folder: Path, **environment: str) -> tuple[float, str]:
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *command], cwd=folder, env=os.environ | environment, text=True)
    return time.perf_counter() - began, printed


def rows(arguments: Namespace) -> Iterator[Row]:
    if arguments.nanogpt is None or arguments.data_root is None:
        raise FileNotFoundError("it needs --nanogpt CHECKOUT and --data-root FOLDER")
    gpu = torch.cuda.is_available()
    recipe, goal, target = ("shakespeare_gpu", 1.4697, 3) if gpu else ("shakespeare_cpu", 1.88, 4)
    with tempfile.TemporaryDirectory() as scratch:
        theirs = [
            "train.py",
            "config/train_shakespeare_char.py",
            f"--out_dir={scratch}",
            *THEIR_CPU.split() * (not gpu),
        ]
        their_seconds, printed = timed(theirs, arguments.nanogpt)
        notes = {
            "their loss": min(map(float, re.findall(r"val loss ([\d.]+)", printed))),
            "their seconds": their_seconds,
        }
        # The first run on a machine also tokenises the text and compiles the sampling kernel.
        for run in ("first", "second"):
            ours = [
                "-m",
                "armodels.train",
                f"recipe={recipe}",
                f"data.root={arguments.data_root.absolute()}",
                f"out={run}",
                *["trainer.max_steps=600"] * gpu,  # the recipe's own length aims past this goal
            ]
            notes[f"{run} run's seconds"] = timed(ours, Path(scratch), ARMODELS_CACHE=f"{scratch}/cache")[0]
        notes["our loss"] = json.loads(Path(scratch, "second", "summary.json").read_text())["nats_per_token"]
    if notes["our loss"] > goal:
        raise RuntimeError(f"recipe={recipe} reached {notes['our loss']:.4f}, not {goal}, so its time doesn't count")
    for run in ("first", "second"):
        rate, peer = 3600 / notes[f"{run} run's seconds"], {"its README's recipe": 3600 / their_seconds}
        yield Row(f"Tiny Shakespeare to {goal} nats, {run} run", "runs/hour", rate, "nanoGPT", peer, target, notes)
