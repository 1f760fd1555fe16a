"""Time and private memory to get a large data set ready for its first step, at two sizes ten times apart.

python -m benchmarks.scale [text] [images] [audio]
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import numpy as np
import psutil
import soundfile
from PIL import Image

STARTER = Path(str(files("armodels") / "data"))
READY = """
import sys, torch
from armodels.cli import configs, resolving
from armodels.training import descent, folder, preparation, world
settings, here = resolving.settings_of(configs.compose(sys.argv[1:]), True), world.World(torch.device("cpu"))
prepared = preparation.prepare(settings, preparation.find_data(settings), here, None, folder.RunFolder(None))
descent.make_learner(prepared, settings, here).batches.at(0)
"""


def make_text(folder: Path, megabytes: int) -> None:
    """One file, with curly apostrophes so that it isn't all ASCII."""
    plays = gzip.decompress((STARTER / "plays.txt.gz").read_bytes()).replace(b"'", "’".encode())
    with (folder / "corpus.txt").open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(plays)


def make_images(folder: Path, count: int) -> None:
    """64x64 colour JPEGs, which are shrunk to 32x32."""
    random = np.random.default_rng(0)
    for number in range(count):
        picture = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((64, 64))
        picture.save(folder / f"{number}.jpg")


def make_audio(folder: Path, hours: int) -> None:
    """Hour-long 44.1 kHz WAVs, which are resampled to 16 kHz."""
    for hour in range(hours):
        minute = np.random.default_rng(hour).integers(-9000, 9000, 60 * 44100, dtype=np.int16)
        with soundfile.SoundFile(folder / f"{hour}.wav", "w", 44100, 1) as file:
            for _ in range(60):
                file.write(minute)


CASES = {
    "text": (make_text, 100, "MB", ["model=transformer"]),
    "images": (make_images, 10_000, "images", ["model=pixelcnn", "data.image_size=32"]),
    "audio": (make_audio, 1, "hours", ["model=wavenet"]),
}


def start(options: list[str], cache: Path) -> tuple[float, float]:
    """Seconds for the whole process, and its most private gigabytes. Mapped files don't count: they can be dropped."""
    began, most = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-c", READY, *options], env=os.environ | {"ARMODELS_CACHE": str(cache)})
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            most = max(most, memory.rss - memory.shared)
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, options)
    return time.perf_counter() - began, most / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(CASES))
    for make, smaller, unit, options in (CASES[kind] for kind in parser.parse_args().kinds):
        for amount in (smaller, 10 * smaller):
            with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
                make(Path(data), amount)
                (first, memory), (second, _) = (start([*options, f"data.path={data}"], Path(cache)) for _ in range(2))
            print(f"{amount:,} {unit}: first start {first:.1f} s, {memory:.2f} GB; second {second:.1f} s", flush=True)
