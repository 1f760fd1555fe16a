"""Finding the data in a user's folder: which files, of which kind, with which label, in which split."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from armodels.codecs.base import Kind
from armodels.core.errors import UserError
from armodels.datasets.items import Found
from armodels.datasets.listing import list_files
from armodels.datasets.settings import SourceSettings
from armodels.files import audio, image, text

CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
STRAY = 10  # files this many times outnumbered are a cover picture or a list of labels, not the data
SAMPLE_NAMES = re.compile(r"samples\.jsonl|sample_\d+\.\w+|grid(_\d+)?\.png")
OUTPUTS = [({"samples.jsonl", f"sample_000.{suffix}"}, SAMPLE_NAMES) for suffix in ("txt", "png", "wav")]
OUTPUTS.append(({"report.json", "report.html"}, re.compile(r"(report|scores)(-\d+)?\.\w+")))
NOTES = {"readme", "license", "licence", "copying"}
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "validation"
)


def find(path: Path, kinds: Sequence[Kind], settings: SourceSettings, splits: bool = True) -> Found:
    """The items under `path`, of whichever of `kinds` it has most files of.

    A first-level sub-folder's name is its items' label. With `splits`, files or folders named train, val and test are
    honoured.
    """
    if not path.exists():
        raise UserError(f"There is no file or folder at {path}.")
    kind, files, others = _files_of_kind(path, kinds)
    places = _places(path, files, kind, splits)
    found = Found(kind, str(path), {})
    if others:
        found.notes.append(f"Not read, since their names aren't those of {kind} files: {_tally(others)}")
    for (split, label), items in zip(places, list_files(path, files, kind, settings), strict=True):
        if isinstance(items, str):
            found.unreadable.append(items)
        else:
            labelled = (item if item.label or not label else replace(item, label=label) for item in items)
            found.splits.setdefault(split if splits else "train", []).extend(labelled)
    return found


def _places(path: Path, files: Sequence[Path], kind: Kind, strict: bool) -> list[tuple[str, str | None]]:
    """Each file's split and label. Split folders may stand inside a wrapper, as unzipping leaves them."""
    if not path.is_dir():
        return [("train", None)]
    routes = [file.parts[len(path.parts) :] for file in files]
    wrappers = len(Path(os.path.commonpath([file.parent for file in files])).parts) - len(path.parts)

    def split_of(route: tuple[str, ...]) -> str | None:
        holds_many = len(route) > 1 or kind == "text" or Path(route[0]).suffix.lower() in image.ARRAYS
        return (
            SPLIT_NAMES.get((route[0] if len(route) > 1 else route[0].partition(".")[0]).lower())
            if holds_many
            else None
        )

    for depth in range(wrappers + 1):
        splits = [split_of(route[depth:]) for route in routes]
        if all(splits) and ("train" in splits or not strict):
            return [(str(split), _label(route[depth + 1 :])) for split, route in zip(splits, routes, strict=True)]
        if strict and "train" in splits and len(set(splits)) > 2:  # train/ alone may be a class, beside bus/ and car/
            raise UserError(f"{files[splits.index(None)]} is beside ready-made splits, so its own is unclear. Move it.")
    return [("train", _label(route)) for route in routes]


def _label(route: tuple[str, ...]) -> str | None:
    return route[0] if len(route) > 1 else None


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link to its own parent
        return
    names = {path.name for path in folder.iterdir()}
    if above and (
        "multirun.yaml" in names or {"config.yaml", "checkpoints"} <= names or {"config.yaml", "metrics.csv"} <= names
    ):
        return
    # A model's own samples and reports must never come back as its data.
    ours = [pattern for markers, pattern in OUTPUTS if markers <= names]
    for name in sorted(names):
        if name.startswith(".") or name.lower() in CLUTTER or any(pattern.fullmatch(name) for pattern in ours):
            continue
        path = folder / name
        yield from _walk(path, above | {real}) if path.is_dir() else [path]


def _files_of_kind(path: Path, kinds: Sequence[Kind]) -> tuple[Kind, list[Path], list[Path]]:
    """The kind, its files, and the rest."""
    known: dict[str, Kind] = dict.fromkeys(text.SUFFIXES, "text")
    known |= dict.fromkeys(image.suffixes() | image.ARRAYS, "image")
    known |= dict.fromkeys(audio.SUFFIXES | audio.UNSUPPORTED, "audio")
    if path.is_dir():
        files = [(file, known.get(text.suffix_of(file))) for file in _walk(path)]
        files = [(file, kind) for file, kind in files if kind not in ("text", None) or file.stem.lower() not in NOTES]
    else:  # a file given by name is read whatever it is called, unless its name says that it is something else
        files = [(path, known.get(text.suffix_of(path), kinds[0]))]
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
