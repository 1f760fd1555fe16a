"""What a prediction may depend on besides the earlier tokens of its row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

NO_LABEL = -1


@dataclass(frozen=True)
class Condition:
    label: Tensor | None = None
    """(batch,) class or speaker. NO_LABEL, or None for every row, asks for the unconditional distribution."""
    frames: Tensor | None = None
    """(batch, frames, mels) spectrogram. Frame f is centred on token f x hop."""
    before: Tensor | None = None
    """(batch,) the token before each row, where rows were cut from longer ones. None starts a sequence."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "Condition":
        return Condition(*(None if part is None else change(part) for part in (self.label, self.frames, self.before)))

    def to(self, device: torch.device) -> "Condition":
        return self.map(lambda part: part.to(device, non_blocking=True))

    def guided(self) -> "Condition":
        """The rows twice: with their labels, then without. Classifier-free guidance runs both."""
        assert self.label is not None
        twice = self.map(lambda part: torch.cat([part, part]))
        return Condition(torch.cat([self.label, torch.full_like(self.label, NO_LABEL)]), twice.frames, twice.before)


UNCONDITIONAL = Condition()


def pad_frames(frames: Sequence[Tensor]) -> Tensor:
    """Stack spectrograms, repeating a short one's last frame, as a network does past the end."""
    places = torch.arange(max(map(len, frames)))
    return torch.stack([part[places.clamp(max=len(part) - 1)] for part in frames])


class LabelEmbedding(nn.Embedding):
    """A vector for each label, and one more for no label."""

    def __init__(self, labels: int, width: int, scale: float = 0.3) -> None:
        super().__init__(labels + 1, width)
        nn.init.normal_(self.weight, std=scale)

    def of(self, condition: Condition, batch: int) -> Tensor:
        """(batch, width)"""
        label = condition.label
        if label is None:
            label = torch.full((batch,), NO_LABEL, device=self.weight.device)
        return self(label - NO_LABEL)
