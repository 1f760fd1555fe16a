"""Pixels as tokens: row by row, and R, G, B within a pixel."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from armodels.codecs.base import Codec, Decoder, GridDecoder, Kind
from armodels.core.domain import Domain
from armodels.core.errors import UserError
from armodels.files.image import as_pixels, fit_image, from_pillow, read_image

Binarize = Literal["static", "dynamic"]


@dataclass(frozen=True)
class ImageCodec(Codec):
    name = "image"
    rows: int
    columns: int
    channels: int
    binarize: Binarize | None = None
    """static: on from 128 up. dynamic: on with probability value / 255."""

    @property
    def kind(self) -> Kind:
        return "image"

    @property
    def domain(self) -> Domain:
        return Domain(2 if self.binarize else 256, "pixels", (self.rows, self.columns, self.channels))

    def describe(self) -> str:
        depth = f"binarised ({self.binarize})" if self.binarize else "8-bit"
        return f"images of {self.rows}x{self.columns}, {'grey' if self.channels == 1 else 'RGB'}, {depth}"

    def _levels(self, value: Any) -> np.ndarray:
        if isinstance(value, str | Path):
            pixels = read_image(Path(value))
        elif isinstance(value, Image.Image):
            pixels = from_pillow(value)
        else:
            array = value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
            if isinstance(value, Tensor) and array.shape == (self.channels, self.rows, self.columns):
                array = array.transpose(1, 2, 0)
            try:
                pixels = as_pixels(array)
            except UserError as error:
                raise UserError(f"This model reads images, and {error}.") from None
        return fit_image(pixels, self.rows, self.columns, self.channels).reshape(-1)

    def encode(self, value: Any) -> Tensor:
        levels = self._levels(value)
        if self.binarize == "dynamic":  # seeded by the image, so that its score doesn't depend on its neighbours
            levels = np.random.default_rng(zlib.crc32(levels.tobytes())).integers(255, size=len(levels)) < levels
        elif self.binarize == "static":
            levels = levels >= 128
        return torch.from_numpy(levels.astype(np.int64))

    def encode_corpus(self, values: Sequence[Any], training: bool) -> list[Tensor]:
        if training and self.binarize == "dynamic":
            return [torch.tensor(self._levels(value)) for value in values]
        return super().encode_corpus(values, training)

    def augment(self, tokens: Tensor, generator: torch.Generator) -> Tensor:
        if self.binarize != "dynamic":
            return tokens
        return (torch.randint(255, tokens.shape, generator=generator) < tokens).long()

    def decode(self, tokens: Tensor) -> Tensor:
        levels = F.pad(tokens, (0, self.rows * self.columns * self.channels - len(tokens))) * (
            255 if self.binarize else 1
        )
        return rearrange(levels.to(torch.uint8), "(h w c) -> c h w", h=self.rows, c=self.channels)

    def decoder(self) -> Decoder:
        return GridDecoder(self)

    def to_signal(self, tokens: Tensor) -> Tensor:
        """(batch, length) tokens as (batch, channels, rows, columns) in -1..1."""
        signal = tokens * (2 / (self.domain.vocab - 1)) - 1
        return rearrange(signal, "b (h w c) -> b c h w", h=self.rows, c=self.channels)

    def from_signal(self, signal: Tensor) -> Tensor:
        levels = (signal.clamp(-1, 1) + 1) * ((self.domain.vocab - 1) / 2)
        return rearrange(levels.round().long(), "b c h w -> b (h w c)")
