"""Encoded documents: the one form in which networks meet data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from armodels.core.condition import UNCONDITIONAL, Condition


@dataclass(frozen=True)
class Corpus:
    """Texts, images or clips as rows of tokens, laid end to end. The arrays may be memory-mapped."""

    tokens: np.ndarray
    offsets: np.ndarray
    """(documents + 1,): where each starts, and the total."""
    labels: np.ndarray | None = None
    frames: np.ndarray | None = None
    """(frames, mels): the documents' spectrograms, end to end."""
    frame_offsets: np.ndarray | None = None
    names: Sequence[str] = ()

    @classmethod
    def of(cls, rows: Sequence[Tensor], condition: Condition = UNCONDITIONAL) -> "Corpus":
        tokens = np.concatenate([row.numpy() for row in rows]) if rows else np.zeros(0, np.int64)
        offsets = np.cumsum([0, *map(len, rows)])
        labels = None if condition.label is None else condition.label.numpy()
        if condition.frames is None:
            return cls(tokens, offsets, labels)
        frame_offsets = np.arange(len(rows) + 1) * condition.frames.shape[1]
        return cls(tokens, offsets, labels, condition.frames.flatten(0, 1).numpy(), frame_offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, document: int) -> np.ndarray:
        return self.tokens[self.offsets[document] : self.offsets[document + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def spectrogram(self, document: int) -> np.ndarray:
        assert self.frames is not None and self.frame_offsets is not None
        return self.frames[self.frame_offsets[document] : self.frame_offsets[document + 1]]
