"""The interface of every codec."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from armodels.core.domain import Domain

Kind = Literal["text", "image", "audio"]


class Decoder(ABC):
    """Decodes one row as its tokens arrive."""

    @abstractmethod
    def push(self, tokens: Tensor, final: bool = False) -> Any:
        """The next piece of text or waveform, which may be empty; or the image so far."""


class Codec(ABC):
    name: ClassVar[str]

    @property
    @abstractmethod
    def kind(self) -> Kind: ...

    @property
    @abstractmethod
    def domain(self) -> Domain: ...

    @property
    def expansion(self) -> int:
        """The pixel values or audio samples that one token stands for."""
        return 1

    @abstractmethod
    def encode(self, value: Any) -> Tensor:
        """(length,) tokens of a value or a file."""

    @abstractmethod
    def decode(self, tokens: Tensor) -> Any:
        """A string, a uint8 image (channels, rows, columns), or a float waveform."""

    @abstractmethod
    def decoder(self) -> Decoder: ...

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def sample_rate(self) -> int:
        """Of decoded audio."""
        raise TypeError(f"{self.kind} has no sample rate")

    @property
    def tokens_per_second(self) -> float:
        return self.sample_rate

    def decode_rows(self, rows: Sequence[Tensor]) -> list[Any]:
        return [self.decode(row) for row in rows]

    def encode_corpus(self, values: Sequence[Any], training: bool) -> list[Tensor]:
        """Rows as a data set stores them. Training rows pass through `augment` before a network sees them."""
        return [self.encode(value) for value in values]

    def augment(self, tokens: Tensor, generator: torch.Generator) -> Tensor:
        """The random part of encoding, drawn afresh for each training batch."""
        return tokens

    def state(self) -> dict[str, Any]:
        """Plain values and tensors from which `restore` rebuilds this codec."""
        return {"name": self.name, **asdict(self)}  # type: ignore[call-overload]


class GridDecoder(Decoder):
    """Shows the image so far, black where it isn't drawn yet."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self.tokens = codec, torch.zeros(0, dtype=torch.long)

    def push(self, tokens: Tensor, final: bool = False) -> Tensor:
        self.tokens = torch.cat([self.tokens, tokens])
        return self.codec.decode(self.tokens)
