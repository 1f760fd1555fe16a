"""What a codec tells a network about its tokens."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Domain:
    vocab: int
    values: Literal["symbols", "pixels", "mu_law", "linear"] = "symbols"
    """What a token's number means. Symbols have no order; the others are levels of a signal."""
    grid: tuple[int, int, int] | None = None
    """Rows, columns and channels, if every sequence is one image."""
    start: int | None = None
    """A token of the vocabulary that the network may use as its start of sequence."""
    first_given: bool = False
    """True for imported models, which have no start of their own: a row's first token is not predicted."""
    labels: int = 0
    mels: int = 0
    hop: int = 1
    """Tokens between two spectrogram frames."""

    @property
    def length(self) -> int | None:
        """Tokens in a sequence, where that is fixed."""
        return None if self.grid is None else self.grid[0] * self.grid[1] * self.grid[2]
