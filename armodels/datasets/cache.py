"""The token cache: items are decoded once, and afterwards memory-mapped.

An entry's name is a hash of the items' content and of the codec, a VQ-VAE's weights included, so none can go stale.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from armodels.codecs.audio import AudioCodec
from armodels.codecs.base import Codec
from armodels.codecs.text import TextCodec
from armodels.core.errors import UserError
from armodels.datasets.corpus import Corpus
from armodels.datasets.items import Item, fingerprint, text_blocks
from armodels.datasets.store import INDEX, WORKERS, entry, mapped, progress
from armodels.files.atomic import replacing
from armodels.files.audio import BLOCK, read_audio
from armodels.files.image import fit_image, read_image

LAYOUT = 2  # raise it when the same files would be encoded differently
GROUP_SIZE = {"text": 1e6, "image": 256, "audio": 120.0}
Purpose = Literal["scoring", "training", "mirrored"]
"""mirrored is for training on images whose codec can't mirror its own tokens: each is encoded both ways."""


def encoded(
    items: Sequence[Item], codec: Codec, purpose: Purpose, labels: Sequence[str] = ()
) -> tuple[Corpus, list[str]]:
    """The corpus of those `items` that can be decoded, and what is wrong with each of the others."""
    key = hashlib.sha256()
    for part in _leaves([LAYOUT, purpose, fingerprint(items), codec.state()]):
        key.update(part)
    with entry("tokens", key.hexdigest(), lambda folder: _write(folder, items, codec, purpose)) as (folder, index):
        tokens = mapped(folder / "tokens", _token_type(codec))
        frames = mapped(folder / "frames", np.dtype(np.float32))
    kept = [items[number] for number in index["items"]]
    # Messages name files, and the same content may since have moved, so they are made afresh.
    missing = sorted(set(range(len(items))) - set(index["items"]))
    problems = [problem for number in missing if isinstance(problem := _load(items[number], codec), UserError)]
    if len(problems) < len(missing):  # a file was unreadable only for the moment
        (folder / INDEX).unlink()
        return encoded(items, codec, purpose, labels)
    numbers = {name: number for number, name in enumerate(labels)}
    corpus = Corpus(
        tokens=tokens,
        offsets=np.cumsum([0, *index["lengths"]]),
        labels=np.array([numbers[str(item.label)] for item in kept]) if labels else None,
        frames=frames.reshape(-1, codec.domain.mels) if codec.domain.mels else None,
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


def _load(item: Item, codec: Codec) -> Any:
    """The item's value, at the codec's size or rate; or the error that says why not."""
    if codec.kind == "text":
        return "".join(text_blocks(item))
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
    """Runs of items that are decoded together. One larger than `limit` is alone."""
    groups: list[list[int]] = []
    size = math.inf
    for number, item in enumerate(items):
        whole = item.size / (item.part[1] - item.part[0])  # a clip is decoded whole, however short its stretch
        if size + whole > limit:
            groups.append([])
            size = 0
        groups[-1].append(number)
        size += whole
    return groups


def _rows(
    items: Sequence[Item], group: list[int], codec: Codec, purpose: Purpose, pool: ThreadPoolExecutor
) -> Iterator[tuple[int, Iterable[Any], Tensor | None]]:
    """For each readable item of the group: its number, its tokens in blocks, and its spectrogram if one is wanted."""
    if isinstance(codec, TextCodec) and len(group) == 1:
        yield group[0], codec.encode_blocks(text_blocks(items[group[0]]), purpose != "scoring"), None
        return
    each = pool.map if len(group) > 1 and isinstance(items[group[0]].value, Path) else map
    loaded = zip(group, each(lambda number: _load(items[number], codec), group), strict=True)
    values = [(number, value) for number, value in loaded if not isinstance(value, UserError)]
    if isinstance(codec, AudioCodec):
        for number, waveform in values:
            spectrogram = codec.spectrogram(waveform) if codec.mels else None
            yield number, map(codec.encode, waveform.split(BLOCK)), spectrogram
        return
    if purpose == "mirrored":
        values += [(number, value[:, ::-1]) for number, value in values]
    rows = codec.encode_corpus([value for _, value in values], training=purpose != "scoring")
    yield from ((number, [row], None) for (number, _), row in zip(values, rows, strict=True))


def _write(folder: Path, items: Sequence[Item], codec: Codec, purpose: Purpose) -> dict[str, list[int]]:
    index: dict[str, list[int]] = {"items": [], "lengths": [], "frames": []}
    dtype = _token_type(codec)
    with (
        replacing(folder / "tokens") as tokens,
        replacing(folder / "frames") as frames,
        ThreadPoolExecutor(WORKERS) as pool,
        progress("Encoding", sum(item.size for item in items)) as advance,
    ):
        for group in _groups(items, GROUP_SIZE[codec.kind]):
            for number, blocks, spectrogram in _rows(items, group, codec, purpose, pool):
                written = sum(tokens.write(np.asarray(block).astype(dtype).data) for block in blocks)
                index["items"].append(number)
                index["lengths"].append(written // dtype.itemsize)
                if spectrogram is not None:
                    frames.write(spectrogram.numpy().data)
                    index["frames"].append(len(spectrogram))
            advance(sum(items[number].size for number in group))
    return index
