"""Holding out validation data: whole documents where there are enough, otherwise the tail of each."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from armodels.codecs.base import Kind
from armodels.core.errors import UserError
from armodels.datasets.items import Found, Item, digest, fingerprint
from armodels.datasets.named import find_named
from armodels.datasets.settings import SourceSettings
from armodels.datasets.tree import find

FRACTION = 0.1
MOST_HELD_OUT = {"text": 250_000, "image": 1000, "audio": 60.0}  # enough for a steady figure, and quick to score
LEAST_HELD_OUT = {"text": 2, "image": 1, "audio": 0.002}
DOCUMENTS_TO_SPLIT = 10
SUFFIX = re.compile(r"\.\w+(?=(:\d+)?$)")


def find_splits(settings: SourceSettings, kinds: Sequence[Kind]) -> Found:
    """The data that `settings` names, with train and validation splits that share no document."""
    if settings.path is not None:
        found = find(settings.path, kinds, settings)
    else:
        found = find_named(settings.name or "", kinds, settings.root)
    if settings.val_path is not None:
        given = find(settings.val_path, [found.kind], settings, splits=False)
        found.splits["validation"] = given.splits.get("train", [])
        found.unreadable += given.unreadable
    splits = found.splits
    if "validation" in splits:
        if settings.val_fraction:
            raise UserError("data.val_fraction doesn't apply: this data has a validation split of its own.")
        tested = {item.digest for item in splits.get("test", ())}
        splits["validation"] = [item for item in splits["validation"] if item.digest not in tested]
    held = {item.digest for name, items in splits.items() if name != "train" for item in items}
    train = [item for item in splits.get("train", []) if item.digest not in held]
    if not train or not splits.get("validation", True):
        check_readable(found.unreadable, settings)
        if splits.get("train") and not train:
            raise UserError(f"Everything in {found.where} is also in the held-out data.")
        raise UserError(
            f"{found.where if not train else settings.val_path or 'The validation split'} has nothing of its own in it."
        )
    if repeats := len(splits["train"]) - len(train):
        found.notes.append(f"Not trained on, since they are also held out: {repeats:,} documents")
    if "validation" not in splits:
        train, splits["validation"] = hold_out(
            train, found.kind, settings.val_fraction or found.val_fraction, found.where
        )
        if not train or sum(item.size for item in splits["validation"]) < LEAST_HELD_OUT[found.kind]:
            check_readable(found.unreadable, settings)
            raise UserError(f"{found.where} is too small to split into training and validation data.")
    splits["train"] = train
    return found


def check_readable(unreadable: Sequence[str], settings: SourceSettings) -> None:
    if unreadable and not settings.skip_unreadable:
        advice = "To leave out files that can't be read, add data.skip_unreadable=true."
        raise UserError("\n".join([*dict.fromkeys(unreadable), advice]))


def hold_out(
    items: Sequence[Item], kind: Kind, fraction: float | None, where: str = ""
) -> tuple[list[Item], list[Item]]:
    """Training and validation items. The choice doesn't depend on the run's seed, so runs can be compared."""
    sizes = {item.digest: item.size for item in items}
    total = sum(sizes.values())
    fraction = fraction or min(FRACTION, MOST_HELD_OUT[kind] / total)
    if kind == "image" or len(sizes) >= DOCUMENTS_TO_SPLIT:
        held, size, target = set(), 0.0, fraction * total
        for content in _shuffled(items, kind, where):
            if size < target - 1e-6 and (kind == "image" or size + sizes[content] <= 2 * target):
                held.add(content)
                size += sizes[content]
        if size >= target / 2:  # otherwise the documents are too large for so small a share
            return [item for item in items if item.digest not in held], [item for item in items if item.digest in held]
    halves = [_cut(item, kind, 1 - fraction) for item in items]
    return [head for head, _ in halves if head.size], [tail for _, tail in halves if tail.size]


def _shuffled(items: Sequence[Item], kind: Kind, where: str) -> list[bytes]:
    """Contents in an order that survives adding files, moving the folder, and saving in another format."""
    if kind == "text":
        return sorted({item.digest for item in items})
    names = (SUFFIX.sub("", item.name.removeprefix(where)).encode(errors="replace") for item in items)
    return list(
        dict.fromkeys(
            content for _, content in sorted(zip(map(digest, names), (item.digest for item in items), strict=True))
        )
    )


def _cut(item: Item, kind: Kind, share: float) -> tuple[Item, Item]:
    size = int(item.size * share + 1e-6) if kind == "text" else item.size * share
    head, tail = (
        replace(item, part=part, size=part_size, digest=digest(item.digest + repr(part).encode()))
        for part, part_size in (((0.0, share), size), ((share, 1.0), item.size - size))
    )
    if kind != "text":
        return head, tail
    at = _byte_offset(item, int(size))
    return replace(head, value=item.value[:at]), replace(tail, value=item.value[at:])


def _byte_offset(item: Item, characters: int) -> int:
    """Counted from the end, which is near."""
    left = int(item.size) - characters
    tail = item.value[max(0, len(item.value) - 4 * left) :]
    firsts = np.flatnonzero(tail & 0xC0 != 0x80)  # the bytes that begin a character
    return len(item.value) - (len(tail) - int(firsts[-left]) if left else 0)


def fingerprints(found: Found) -> dict[str, str]:
    """Hashes of each split's content, and of the labels."""
    labels = repr([item.label for split in ("train", "validation") for item in found.splits[split]])
    return {split: fingerprint(items) for split, items in found.splits.items()} | {
        "labels": digest(labels.encode()).hex()
    }
