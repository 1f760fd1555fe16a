"""The token cache: items are decoded once, and afterwards memory-mapped.

An entry's name is a hash of the items' content and of the codec, a VQ-VAE's weights included, so none can go stale.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
import platformdirs
from filelock import FileLock
from rich.console import Console
from rich.progress import track
from torch import Tensor

from armodels.codecs.audio import AudioCodec
from armodels.codecs.base import Codec
from armodels.core.errors import UserError
from armodels.datasets.corpus import Corpus
from armodels.datasets.items import Item
from armodels.files.atomic import replacing
from armodels.files.audio import read_audio
from armodels.files.image import fit_image, read_image

LAYOUT = 1  # raise it when the same files would be encoded differently
GROUP_SIZE = {"text": 1e6, "image": 256, "audio": 120.0}
Purpose = Literal["scoring", "training", "mirrored"]
"""mirrored is for training on images whose codec can't mirror its own tokens: each is encoded both ways."""


def cache_folder() -> Path:
    return Path(os.environ.get("ARMODELS_CACHE") or platformdirs.user_cache_dir("armodels"))


def fingerprint(items: Sequence[Item]) -> str:
    return hashlib.sha256(b"".join(item.digest for item in items)).hexdigest()


def encoded(
    items: Sequence[Item], codec: Codec, purpose: Purpose, labels: Sequence[str] = ()
) -> tuple[Corpus, list[str]]:
    """The corpus of those `items` that can be decoded, and what is wrong with each of the others."""
    key = hashlib.sha256()
    for part in _leaves([LAYOUT, purpose, fingerprint(items), codec.state()]):
        key.update(part)
    root = cache_folder() / "tokens"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens are the user's data in all but name
    folder = root / key.hexdigest()[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            _write(partial, items, codec, purpose)
            partial.rename(folder)
    index = json.loads((folder / "index.json").read_text())
    kept = [items[number] for number in index["items"]]
    # Messages name files, and the same content may since have moved, so they are made afresh.
    missing = sorted(set(range(len(items))) - set(index["items"]))
    problems = [problem for number in missing if isinstance(problem := _load(items[number], codec), UserError)]
    numbers = {name: number for number, name in enumerate(labels)}
    frames, mels = None, codec.domain.mels
    if mels:
        frames = _mapped(folder / "frames", np.dtype(np.float32)).reshape(-1, mels)
    corpus = Corpus(
        tokens=_mapped(folder / "tokens", _token_type(codec)),
        offsets=np.cumsum([0, *index["lengths"]]),
        labels=np.array([numbers[str(item.label)] for item in kept]) if labels else None,
        frames=frames,
        frame_offsets=np.cumsum([0, *index["frames"]]),
        names=[item.name for item in kept],
    )
    return corpus, [str(problem) for problem in problems]


def _leaves(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value.numpy().tobytes() if isinstance(value, Tensor) else repr(value).encode() + b"\0"


def _token_type(codec: Codec) -> np.dtype:
    return np.min_scalar_type(max(255, codec.domain.vocab - 1))


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.zeros(0, dtype)


def _load(item: Item, codec: Codec) -> Any:
    """The item's value, at the codec's size or rate; or the error that says why not."""
    try:
        if codec.kind == "audio":
            waveform = read_audio(item.value, codec.sample_rate)
            return waveform[int(len(waveform) * item.part[0]) : int(len(waveform) * item.part[1])]
        if isinstance(item.value, Path):
            grid = getattr(codec, "signal", codec).domain.grid
            assert grid is not None
            return fit_image(read_image(item.value), *grid)
    except UserError as error:
        return error
    return item.value


def _groups(items: Sequence[Item], limit: float) -> list[list[int]]:
    groups: list[list[int]] = []
    size = limit
    for number, item in enumerate(items):
        if size >= limit:
            groups.append([])
            size = 0
        groups[-1].append(number)
        size += item.size
    return groups


def _write(folder: Path, items: Sequence[Item], codec: Codec, purpose: Purpose) -> None:
    index: dict[str, list[int]] = {"items": [], "lengths": [], "frames": []}
    console = Console(stderr=True)
    groups = _groups(items, GROUP_SIZE[codec.kind])
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "frames").open("wb") as frames,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        for group in track(groups, "Reading data", console=console, transient=True, disable=not console.is_terminal):
            each = pool.map if isinstance(items[group[0]].value, Path) else map
            loaded = zip(group, each(lambda number: _load(items[number], codec), group), strict=True)
            values = [(number, value) for number, value in loaded if not isinstance(value, UserError)]
            if purpose == "mirrored":
                values += [(number, value[:, ::-1]) for number, value in values]
            rows = codec.encode_corpus([value for _, value in values], training=purpose != "scoring")
            for (number, value), row in zip(values, rows, strict=True):
                tokens.write(row.numpy().astype(_token_type(codec)).data)
                index["items"].append(number)
                index["lengths"].append(len(row))
                if isinstance(codec, AudioCodec) and codec.mels:
                    spectrogram = codec.spectrogram(value)
                    frames.write(spectrogram.numpy().tobytes())
                    index["frames"].append(len(spectrogram))
        for file in (tokens, frames):
            file.flush()
            os.fsync(file.fileno())
    with replacing(folder / "index.json") as listing:
        listing.write(json.dumps(index).encode())
