"""A user's texts, images or clips: what is known of each before it is encoded."""

import hashlib
from codecs import getincrementaldecoder
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armodels.codecs.base import Kind
from armodels.files.text import BLOCK


@dataclass(frozen=True, slots=True)
class Item:
    """One document."""

    name: str
    value: Any = field(repr=False)
    """A text's UTF-8 bytes, an image's pixels, or the Path of an image or a clip."""
    digest: bytes
    """Equal for identical content."""
    size: float
    """Characters, seconds, or 1 for an image."""
    format: tuple[int, ...] = ()
    """An image's rows, columns and stored channels, or a clip's sample rate."""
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


def fingerprint(items: Sequence[Item]) -> str:
    return hashlib.sha256(b"".join(item.digest for item in items)).hexdigest()


def text_blocks(item: Item) -> Iterator[str]:
    decoder = getincrementaldecoder("utf-8")()
    for start in range(0, len(item.value), BLOCK):
        yield decoder.decode(item.value[start : start + BLOCK].tobytes())


def array_items(name: str, images: np.ndarray, labels: Sequence[Any] | None) -> list[Item]:
    images, size = np.ascontiguousarray(images), images.shape[1:]
    return [
        Item(f"{name}:{index}", pixels, digest(pixels.data), 1, size, None if labels is None else str(labels[index]))
        for index, pixels in enumerate(images)
    ]
