"""Finding a user's texts, images or clips, and noting what each is without keeping it in memory."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from armodels.codecs.base import Kind
from armodels.core.errors import UserError
from armodels.datasets.settings import SourceSettings
from armodels.files import audio, image, text

CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
STRAY = 10  # files this many times outnumbered are a cover picture or a list of labels, not the data
NOTES = {"readme", "license", "licence", "copying"}
SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "validation"
)


@dataclass(frozen=True, slots=True)
class Item:
    """One document."""

    name: str
    value: Any = field(repr=False)
    """A text, an image's pixels, or the Path of an image or a clip."""
    digest: bytes
    """Equal for identical content."""
    size: float
    """Characters, seconds, or 1 for an image."""
    format: tuple[int, ...] = ()
    """An image's rows and columns, or a clip's sample rate."""
    label: str | None = None
    part: tuple[float, float] = (0.0, 1.0)
    """The stretch of a clip that this item stands for."""


@dataclass
class Found:
    kind: Kind
    where: str
    splits: dict[str, list[Item]]
    """train, and validation and test where the data comes with them."""
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the user should know of the choices made."""
    val_fraction: float | None = None
    """Where custom fixes one."""


def digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def text_item(name: str, value: str) -> Item:
    try:
        return Item(name, value, digest(value.encode()), len(value))
    except UnicodeEncodeError:
        raise UserError(f"{name} holds half of a surrogate pair, which isn't a character.") from None


def array_items(name: str, images: np.ndarray, labels: Sequence[Any] | None) -> list[Item]:
    images, size = np.ascontiguousarray(images), images.shape[1:3]
    return [
        Item(f"{name}:{index}", pixels, digest(pixels.data), 1, size, None if labels is None else str(labels[index]))
        for index, pixels in enumerate(images)
    ]


def find(path: Path, kinds: Sequence[Kind], settings: SourceSettings, splits: bool = True) -> Found:
    """The items under `path`, of whichever of `kinds` it has most files of.

    A first-level sub-folder's name is its items' label. With `splits`, train/, val/ and test/ folders are honoured.
    """
    if not path.exists():
        raise UserError(f"There is no file or folder at {path}.")
    kind, files, others = _files_of_kind(path, kinds)
    places = [file.relative_to(path).parts[:-1] if file != path else () for file in files]
    tops = [SPLIT_FOLDERS.get(place[0].lower()) if place else None for place in places]
    ready_made = "train" in tops or (not splits and all(tops))
    if splits and ready_made and not all(tops):
        raise UserError(f"{files[tops.index(None)]} is beside the train/ folder, so its split is unclear. Move it.")
    found = Found(kind, str(path), {})
    if others:
        found.notes.append(f"Not read, since their names aren't those of {kind} files: {_tally(others)}")

    def read(file: Path) -> list[Item] | str:
        try:
            return _read(file, kind, settings)
        except UserError as error:
            return str(error)
        except OSError as error:
            return f"{file} can't be read: {error.strerror}."

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for place, top, items in zip(places, tops, pool.map(read, files), strict=True):
            if isinstance(items, str):
                found.unreadable.append(items)
                continue
            folders = place[1:] if ready_made and top else place
            if folders:
                items = [item if item.label else replace(item, label=folders[0]) for item in items]
            found.splits.setdefault(top if splits and ready_made and top else "train", []).extend(items)
    return found


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link to its own parent
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name.lower() in CLUTTER:
            continue
        if not path.is_dir():
            yield path
        elif not _is_output(path):
            yield from _walk(path, above | {real})


def _is_output(folder: Path) -> bool:
    """A model's own samples must never come back as its data."""
    markers = (["samples.jsonl"], ["config.yaml", "metrics.csv"], ["multirun.yaml"])
    return any(all((folder / name).exists() for name in names) for names in markers)


def _files_of_kind(path: Path, kinds: Sequence[Kind]) -> tuple[Kind, list[Path], list[Path]]:
    """The kind, its files, and the rest."""
    known: dict[str, Kind] = dict.fromkeys(text.SUFFIXES, "text")
    known |= dict.fromkeys(image.suffixes() | image.ARRAYS, "image")
    known |= dict.fromkeys(audio.SUFFIXES | audio.UNSUPPORTED, "audio")
    if path.is_dir():
        files = [(file, known.get(file.suffix.lower())) for file in _walk(path)]
        files = [(file, kind) for file, kind in files if kind not in ("text", None) or file.stem.lower() not in NOTES]
    else:  # a file given by name is read whatever it is called, unless its name says that it is something else
        files = [(path, known.get(path.suffix.lower(), kinds[0]))]
    counts = Counter(kind for _, kind in files if kind)
    kind = max(kinds, key=lambda kind: counts[kind])
    wanted, others = " or ".join(kinds), [file for file, its_kind in files if its_kind != kind]
    if counts[kind] * STRAY < max(counts.values(), default=0):
        raise UserError(f"This model reads {wanted} files, but {path} holds {counts.most_common(1)[0][0]} data.")
    if not counts[kind]:
        raise UserError(f"{path} has no {wanted} files{f', only {_tally(others)}' if others else ''}.")
    return kind, [file for file, its_kind in files if its_kind == kind], others


def _tally(files: Sequence[Path]) -> str:
    suffixes = Counter(file.suffix.lower() or "without a suffix" for file in files)
    return ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common(5))


def _read(file: Path, kind: Kind, settings: SourceSettings) -> list[Item]:
    if kind == "text":
        return [text_item(*document) for document in text.read_documents(file, settings.encoding, settings.text_field)]
    if kind == "image" and file.suffix.lower() in image.ARRAYS:
        images, labels = image.read_arrays(file)
        return array_items(str(file), images, None if labels is None else labels.tolist())
    with file.open("rb") as stream:
        content = hashlib.file_digest(stream, "sha256").digest()[:16]
    if kind == "image":
        return [Item(str(file), file, content, 1, image.image_size(file))]
    with audio.open_audio(file) as clip:
        return (
            [Item(str(file), file, content, clip.frames / clip.samplerate, (clip.samplerate,))] if clip.frames else []
        )
