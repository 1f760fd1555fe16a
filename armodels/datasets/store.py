"""Entries of the cache folder. Each appears whole or not at all, and is made by one process at a time."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from armodels.files.atomic import replacing
from armodels.files.places import cache_folder

INDEX = "index.json"  # written last, so an entry that has it is complete
WORKERS = min(16, os.cpu_count() or 1)


@contextmanager
def entry(section: str, name: str, write: Callable[[Path], Any], version: str = "") -> Iterator[tuple[Path, Any]]:
    """The entry's folder, and the index that `write` gave. An entry of another `version` is replaced."""
    root = cache_folder() / section
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's data in all but name
    folder = root / name[:32]
    with FileLock(folder.with_suffix(".lock")):
        stored = json.loads((folder / INDEX).read_bytes()) if (folder / INDEX).exists() else None
        if stored is None or stored["version"] != version:
            (folder / INDEX).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            stored = {"version": version, "index": write(folder)}
            with replacing(folder / INDEX) as file:
                file.write(json.dumps(stored).encode())
        yield folder, stored["index"]


def mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.zeros(0, dtype)


@contextmanager
def progress(doing: str, total: float) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda amount: None
        return
    with Progress(console=console, transient=True) as bar:
        yield partial(bar.advance, bar.add_task(doing, total=total))
