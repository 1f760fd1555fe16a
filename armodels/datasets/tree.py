"""Finding the data in a user's folder: which files, of which kind, with which label, in which split."""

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
NOTES = {"readme", "license", "licence", "copying"}
SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "validation"
)


def find(path: Path, kinds: Sequence[Kind], settings: SourceSettings, splits: bool = True) -> Found:
    """The items under `path`, of whichever of `kinds` it has most files of.

    A first-level sub-folder's name is its items' label. With `splits`, train/, val/ and test/ folders are honoured.
    """
    if not path.exists():
        raise UserError(f"There is no file or folder at {path}.")
    kind, files, others = _files_of_kind(path, kinds)
    places = [file.parts[len(path.parts) : -1] for file in files]
    tops = [SPLIT_FOLDERS.get(place[0].lower()) if place else None for place in places]
    ready_made = "train" in tops or (not splits and all(tops))
    if splits and ready_made and not all(tops):
        raise UserError(f"{files[tops.index(None)]} is beside the train/ folder, so its split is unclear. Move it.")
    found = Found(kind, str(path), {})
    if others:
        found.notes.append(f"Not read, since their names aren't those of {kind} files: {_tally(others)}")
    for place, top, items in zip(places, tops, list_files(path, files, kind, settings), strict=True):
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
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name.lower() in CLUTTER:
            continue
        if not path.is_dir():
            yield path
        elif not _is_output(path):
            yield from _walk(path, above | {real})


def _is_output(folder: Path) -> bool:
    """A model's own samples and reports must never come back as its data."""
    markers = (["samples.jsonl"], ["config.yaml", "metrics.csv"], ["multirun.yaml"], ["report.json", "scores.csv"])
    return any(all((folder / name).exists() for name in names) for names in markers)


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
