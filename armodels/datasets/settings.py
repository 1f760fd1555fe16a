"""The `data.*` options."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import webencodings
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from armodels.core.options import Options

MOVABLE = {"path", "val_path", "root"}  # where data is, as opposed to what it is
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
"""Absolute, so that a run can be evaluated or resumed from any folder."""
Side = Annotated[int, Field(ge=1, le=1024)]


def _square(size: Any) -> Any:
    if isinstance(size, str) and "x" in size:
        return size.split("x")
    return [size, size] if isinstance(size, int | str) else size


class SourceSettings(Options):
    """Where data is, and how to read its files."""

    name: str | None = None
    """A named data set. `data=NAME` sets it."""
    path: Location | None = None
    """Your own file or folder. It takes the place of the named data set."""
    val_path: Location | None = None
    """Validation data. By default some of the training data is held out."""
    val_fraction: float | None = Field(None, gt=0, lt=1)
    """The share to hold out. By default a tenth, up to 250,000 characters, 1,000 images or a minute of audio."""
    root: Location | None = None
    """Where named data sets are, or will be downloaded to. By default in the user's cache folder."""
    encoding: str = "utf-8"
    """Of text files without a byte-order mark."""
    text_field: str = "text"
    """The field of JSON Lines, or the column of CSV, that holds the text."""
    skip_unreadable: bool = False
    """Leave out files that can't be read, instead of stopping."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str) -> str:
        if webencodings.lookup(name) is None:
            raise ValueError(
                f"data.encoding={name} isn't an encoding's web name, such as utf-16, latin1 or windows-1252."
            )
        return name


class DataSettings(SourceSettings):
    batch_size: int | None = Field(None, ge=1)
    """Rows in one optimiser step, over all devices. By default as many as hold `batch_tokens`."""
    batch_tokens: int = Field(4096, ge=1)
    crop: int | None = Field(None, ge=2)
    """Tokens in a training row of text or audio. Defaults to the context, or 4,096 audio samples."""

    tokenizer: str | None = None
    """Text: chars (the default), bytes, bpe, or hf:NAME_OR_FOLDER."""
    vocab_size: int | None = Field(None, ge=257)
    """Text: the most tokens that chars or bpe may have. Defaults to 8,192 for chars, 2,048 for bpe."""

    image_size: Annotated[tuple[Side, Side] | None, BeforeValidator(_square)] = None
    """Images: a side, or ROWSxCOLUMNS. By default small images of one size stay as they are, and others shrink."""
    channels: Literal[1, 3] | None = None
    """Images: 1 for grey, 3 for RGB. By default RGB if any image has colour."""
    binarize: Literal["static", "dynamic"] | None = None
    """Images: a threshold at mid-grey, or a fresh random draw each time."""
    flip: bool = False
    """Images: mirror half of the training images."""

    sample_rate: int | None = Field(None, ge=1000, le=192_000)
    """Audio: by default the files' commonest rate, or 16,000 if that is above 24,000."""
    bits: Literal[8, 16] | None = None
    """Audio: 8-bit mu-law (the default) or 16-bit linear."""
    mels: int | None = Field(None, ge=1)
    """Audio: condition WaveNet on a spectrogram with this many bands, which makes it a vocoder. 80 is usual."""
    hop: int | None = Field(None, ge=2)
    """Audio: samples between spectrogram frames. Defaults to 128 up to 16 kHz, and 256 above."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tokenizer not in (None, "chars", "bytes", "bpe") and not str(self.tokenizer).startswith("hf:"):
            raise ValueError(f"data.tokenizer={self.tokenizer} must be chars, bytes, bpe or hf:NAME_OR_FOLDER.")
        if self.vocab_size and self.tokenizer not in (None, "chars", "bpe"):
            raise ValueError(f"data.vocab_size doesn't apply to data.tokenizer={self.tokenizer}.")
        if self.hop and not self.mels:
            raise ValueError("data.hop needs data.mels.")
        return self
