"""What the Lightning loop, with its batching, logging and W&B, costs over a bare loop of the same step."""

import contextlib
import io
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch

import armodels
from armodels.training.module import Learner
from benchmarks.sampling.measure import Row

BLOCK, BLOCKS = 10, 10  # a block holds one logged step


def bare_block(learner: Learner) -> float:
    """Seconds for forward, backward, clipping, optimiser and average, on batches made beforehand."""
    batches = [learner.batches.at(learner.step + step).to(learner.device) for step in range(BLOCK)]
    counts = [int(batch.counted.sum()) for batch in batches]
    began = time.perf_counter()
    for batch, count in zip(batches, counts, strict=True):
        learner.optimizer.zero_grad()
        with torch.autocast(learner.device.type, torch.bfloat16, enabled=learner.trainer.precision == "bf16-mixed"):
            loss = learner.objective.loss(learner.network, batch) / count
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learner.live_weights, 1.0, foreach=True)
        learner.optimizer.step()
        with torch.no_grad():
            learner.objective.after_step(learner.network)
            torch._foreach_lerp_(learner.average_weights, learner.live_weights, 0.1)
    loss.item()
    return time.perf_counter() - began


def measured(model: str, folder: Path, **options: object) -> tuple[float, float]:
    """Median seconds a block of a real run, and of the bare loop, which takes turns with it on the same batches."""
    real, bare, marks = [], [], []

    def between_blocks(learner: Learner, *_: object) -> None:
        if learner.step % BLOCK == 0:
            real.extend(time.perf_counter() - mark for mark in marks[-1:])
            bare.append(bare_block(learner))
            marks.append(time.perf_counter())

    steps = BLOCK * (BLOCKS + 1) + 1
    with patch.object(Learner, "on_train_batch_start", between_blocks), contextlib.redirect_stdout(io.StringIO()):
        armodels.fit(model, out=folder / model, max_steps=steps, val_check_interval=steps, **options)
    return statistics.median(real[1:]), statistics.median(bare[1:-1])


def rows(_: Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        for model in ("transformer", "pixelcnn", "wavenet", "vqvae", "vq_transformer"):
            tokenizer = {"model.tokenizer": Path(scratch, "vqvae")} if model == "vq_transformer" else {}
            real, bare = measured(model, Path(scratch), **tokenizer)
            yield Row(f"Default {model}", "steps/s", BLOCK / real, "a bare loop", {"same step": BLOCK / bare}, 0.95)
