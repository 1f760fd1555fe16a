"""Turning files into items. What is learnt is cached, so a second start only has to look at the files' dates.

Text is decoded here, into one memory-mapped file of UTF-8.
"""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from armodels.codecs.base import Kind
from armodels.core.errors import UserError
from armodels.datasets.items import Item, array_items
from armodels.datasets.settings import SourceSettings
from armodels.datasets.store import INDEX, WORKERS, entry, mapped, progress
from armodels.files import audio, image, text
from armodels.files.atomic import replacing

LAYOUT = 1
TICK_SECONDS = 0.02  # a file changed this recently could change again under the same date
Facts = list[list[Any]] | str
"""A file's documents, each as [line, digest, size, two or three numbers]; or why it can't be read."""


def list_files(source: Path, files: Sequence[Path], kind: Kind, settings: SourceSettings) -> Iterator[list[Item] | str]:
    """For each file, its items or what is wrong with it."""
    name = _hash([str(source.absolute()), kind, settings.encoding, settings.text_field])

    def write(folder: Path) -> list[Facts]:
        return _study(files, kind, settings, folder)

    with entry("listings", name, write, _hash([LAYOUT, _dates(files)])) as (folder, listing):
        texts = mapped(folder / "text", np.dtype(np.uint8))
        if any(isinstance(facts, str) for facts in listing):  # the cause may pass, so don't remember it
            (folder / INDEX).unlink()
    for file, facts in zip(files, listing, strict=True):
        if isinstance(facts, str):
            yield facts
        elif kind == "text":
            yield [
                Item(f"{file}:{line}" if line else str(file), texts[start:stop], bytes.fromhex(digest), size)
                for line, digest, size, start, stop in facts
            ]
        elif _is_array(file):
            yield _array(file)
        else:
            yield [Item(str(file), file, bytes.fromhex(digest), size, tuple(form)) for _, digest, size, *form in facts]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _dates(files: Sequence[Path]) -> list[tuple[Any, ...]]:
    stats = [(str(file), file.stat() if file.exists() else None) for file in files]
    if any(stat and abs(time.time() - stat.st_ctime) < TICK_SECONDS for _, stat in stats):
        time.sleep(TICK_SECONDS)
    return [(name, stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)) for name, stat in stats]


def _is_array(file: Path) -> bool:
    return file.suffix.lower() in image.ARRAYS


def _array(file: Path) -> list[Item] | str:
    try:
        images, labels = image.read_arrays(file)
    except UserError as error:
        return str(error)
    return array_items(str(file), images, None if labels is None else labels.tolist())


def _study(files: Sequence[Path], kind: Kind, settings: SourceSettings, folder: Path) -> list[Facts]:
    with (
        replacing(folder / "text") as texts,
        ThreadPoolExecutor(WORKERS) as pool,
        progress("Reading", len(files)) as advance,
    ):

        def study(file: Path) -> Facts:
            try:
                return list(_documents(file, settings, texts)) if kind == "text" else _media(file, kind)
            except UserError as error:
                return str(error)
            except OSError as error:
                if error.filename is None:  # not this file's fault: the cache's disk is full
                    raise
                return f"{file} can't be read: {error.strerror}."
            finally:
                advance(1)

        if kind == "text":
            return list(map(study, files))
        groups = (files[first : first + 64] for first in range(0, len(files), 64))
        return [facts for group in pool.map(lambda group: list(map(study, group)), groups) for facts in group]


def _documents(file: Path, settings: SourceSettings, texts: BinaryIO) -> Iterator[list[Any]]:
    for line, blocks in text.read_documents(file, settings.encoding, settings.text_field):
        start, size, digest = texts.tell(), 0, hashlib.sha256()
        for block in blocks:
            try:
                data = block.encode()
            except UnicodeEncodeError:
                raise UserError(
                    f"{file}, line {line}, holds half of a surrogate pair, which isn't a character."
                ) from None
            texts.write(data)
            digest.update(data)
            size += len(block)
        if size:
            yield [line, digest.hexdigest()[:32], size, start, texts.tell()]


def _media(file: Path, kind: Kind) -> Facts:
    if _is_array(file) and kind == "image":
        return []  # read afresh each time, which is as quick as a cache
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
    if kind == "image":
        return [[0, digest, 1, *image.image_shape(file)]]
    with audio.open_audio(file) as clip:
        return [[0, digest, clip.frames / clip.samplerate, clip.samplerate]] if clip.frames else []
