"""Choosing a codec that suits the training data."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import median

from armodels.codecs.audio import AudioCodec
from armodels.codecs.base import Codec, Kind
from armodels.codecs.image import ImageCodec
from armodels.codecs.vocabulary import byte_pairs, characters, own_codec
from armodels.core.errors import UserError
from armodels.datasets.items import Item, text_blocks
from armodels.datasets.settings import DataSettings
from armodels.files.image import read_image

VOCABULARY_TEXT = 20e6  # characters, spread over the corpus, that a vocabulary is learnt from
KEPT_SIDE = 64  # images of one size up to this are left as they are
OPTIONS: dict[Kind, tuple[str, ...]] = {
    "text": ("tokenizer", "vocab_size"),
    "image": ("image_size", "channels", "binarize", "flip"),
    "audio": ("sample_rate", "bits", "mels", "hop"),
}


def check_options(settings: DataSettings, kind: Kind) -> None:
    for other, names in OPTIONS.items():
        for name in names:
            if other != kind and getattr(settings, name):
                raise UserError(f"data.{name} is an option for {other} data, and this is {kind} data.")
    if kind == "image" and settings.crop:
        raise UserError("data.crop is an option for text and audio. For images, set data.image_size.")


def check_matches(settings: DataSettings, codec: Codec) -> None:
    """A trained model's codec is fixed, so options that ask for another are refused rather than ignored."""
    fixed: dict[str, object] = {"flip": settings.flip}
    match getattr(codec, "signal", codec):
        case ImageCodec(rows, columns, channels, binarize):
            fixed |= {"image_size": (rows, columns), "channels": channels, "binarize": binarize}
        case AudioCodec(rate, bits, mels, hop):
            fixed |= {"sample_rate": rate, "bits": bits, "mels": mels, "hop": hop}
    for name in OPTIONS[codec.kind]:
        if getattr(settings, name) not in (None, fixed.get(name)):
            raise UserError(f"data.{name} can't be changed: the trained model is for {codec.describe()}.")


def is_packed(items: Sequence[Item]) -> bool:
    """Several documents need a token between them."""
    return len({item.digest for item in items}) > 1


def text_codec(items: Sequence[Item], settings: DataSettings) -> Codec:
    every = math.ceil(sum(item.size for item in items) / VOCABULARY_TEXT)
    blocks = islice((block for item in items for block in text_blocks(item)), 0, None, every)
    if settings.tokenizer == "bpe":
        return own_codec(byte_pairs(blocks, settings.vocab_size or 2048), is_packed(items))
    tokenizer = characters(() if settings.tokenizer == "bytes" else blocks, settings.vocab_size or 8192)
    return own_codec(tokenizer, is_packed(items))


def image_codec(items: Sequence[Item], settings: DataSettings, side: int, multiple: int = 1) -> Codec:
    """Unless told otherwise, images shrink to at most `side`, at their median shape, in multiples of `multiple`."""
    size = settings.image_size
    if size is None:
        rows, columns = (median(item.format[axis] for item in items) for axis in (0, 1))
        keep = max(rows, columns) <= KEPT_SIDE and len({item.format[:2] for item in items}) == 1
        scale = 1 if keep else min(1, side / max(rows, columns))
        size = (max(1, round(rows * scale / multiple)) * multiple, max(1, round(columns * scale / multiple)) * multiple)
    return ImageCodec(*size, settings.channels or (3 if any(map(_has_colour, items)) else 1), settings.binarize)


def _has_colour(item: Item) -> bool:
    if item.format[2] == 1:
        return False
    try:
        pixels = read_image(item.value) if isinstance(item.value, Path) else item.value
    except UserError:  # reported with all the others when the files are encoded
        return False
    return pixels.shape[2] == 3 and bool((pixels != pixels[..., :1]).any())


def audio_codec(items: Sequence[Item], settings: DataSettings, quantised: bool) -> Codec:
    """`quantised` says that a VQ-VAE will read it."""
    commonest = Counter(item.format[0] for item in items).most_common(1)[0][0] if items else 16_000
    rate = settings.sample_rate or (commonest if commonest <= 24_000 else 16_000)
    hop = settings.hop or (128 if rate <= 16_000 else 256)
    return AudioCodec(rate, settings.bits or (16 if quantised else 8), settings.mels or 0, hop if settings.mels else 1)
