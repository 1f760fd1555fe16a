"""Tiny data sets and runs."""

import csv
import json
import os
import subprocess
import sys

import numpy as np
import soundfile
from PIL import Image

import armodels

GATED = {"model.layers": 3, "model.width": 16, "model.skip_width": 16}
TRANSFORMER = {"model.layers": 2, "model.width": 16, "model.heads": 2, "model.context": 16}
OPTIONS = {
    "transformer": ("text", TRANSFORMER),
    "pixelcnn": ("images", GATED),
    "wavenet": ("audio", {**GATED, "data.crop": 256}),
    "vqvae": ("images", {"model.width": 16, "model.layers": 1, "model.codes": 16}),
    "vq_transformer": ("images", {**TRANSFORMER, "model.vqvae.width": 16, "model.vqvae.codes": 16}),
    "ngram": ("text", {}),
    "nnlm": ("text", {"model.width": 16}),
    "rnn": ("text", {"model.width": 16}),
    "lstm": ("text", {"model.width": 16}),
}
MAIN = ["transformer", "pixelcnn", "wavenet", "vqvae", "vq_transformer"]
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "café", "ate", "fish"]


def prose(lines, seed=0):
    random = np.random.default_rng(seed)
    return "".join(" ".join(random.choice(WORDS, 6)) + ".\n" for _ in range(lines))


def tone(hertz, samples, rate=4000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(samples) / rate)).astype(np.float32)


def make_data(root):
    random = np.random.default_rng(0)
    (root / "text").mkdir()
    (root / "text" / "story.txt").write_text(prose(200), encoding="utf-8")
    for label, level, hertz in (("dark", 0, 200), ("light", 200, 700)):
        for kind in ("images", "audio"):
            (root / kind / label).mkdir(parents=True)
        for number in range(15):
            pixels = (level + random.integers(0, 56, (8, 12, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(root / "images" / label / f"{number}.png")
            soundfile.write(root / "audio" / label / f"{number}.wav", tone(hertz + number, 300 + 40 * number), 4000)
    return root


def options(model, root, out, **changes):
    kind, own = OPTIONS[model]
    shared = {"data.batch_size": 4, "trainer.max_steps": 6, "trainer.precision": "32-true", "wandb.mode": "disabled"}
    if "model__tokenizer" in changes:
        own = TRANSFORMER
    if changes.get("model__quantizer") == "fsq":
        own = {key: value for key, value in own.items() if key != "model.codes"}
    chosen = {"data.path": root / kind, "out": out, "trainer.accelerator": "cpu", **shared, **own}
    return chosen | {key.replace("__", "."): value for key, value in changes.items()}


def fit(model, root, out, **changes):
    return armodels.fit(model, **options(model, root, out, **changes))


def arguments(model, root, out, **changes):
    pairs = options(model, root, out, **changes).items()
    return [f"model={model}", *(f"{key}={value}" for key, value in pairs if value is not None)]


def argv(name, *words):
    return [sys.executable, "-m", f"armodels.{name}", *map(str, words)]


def command(name, *words, cwd=None, status=0, **environment):
    """Run a command in a process of its own."""
    done = subprocess.run(
        argv(name, *words), capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def summary(run):
    return json.loads((run / "summary.json").read_text())


def metrics(run, column):
    with (run / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row.get(column)}
