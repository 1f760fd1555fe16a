"""What `Model.sample` returns."""

import html
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from armodels.codecs.base import Codec
from armodels.files.embedding import audio_tag, image_tag
from armodels.sampling.stopping import Reason

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = {"text": ".txt", "image": ".png", "audio": ".wav"}
GRID_IMAGES = 256
INDEX = "samples.jsonl"


@dataclass(frozen=True)
class Samples:
    tokens: Tensor = field(repr=False)
    """(rows, longest), prompts included, padded on the right with 0."""
    lengths: Tensor
    prompt_lengths: Tensor
    values: list[Any] = field(repr=False)
    """Strings, uint8 images (channels, rows, columns), or float waveforms."""
    reasons: list[Reason]
    """Why each row ended."""
    labels: list[str] | None
    seed: int
    engine: str
    codec: Codec = field(repr=False)
    score: Callable[[], Tensor] = field(repr=False)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def log_probs(self) -> Tensor:
        """(rows,) nats of each row's new tokens under the fp32 model, before any control. Costs a forward pass."""
        return self.score()

    def grid(self) -> "Image":
        from armodels.files.image import grid

        # Labels cycle, so one column a label lines them up.
        kinds = len(set(self.labels or ()))
        images = torch.stack(self.values[:GRID_IMAGES]).permute(0, 2, 3, 1).numpy()
        return grid(images, kinds if 4 <= kinds <= 20 else None)

    def save(self, folder: str | Path) -> list[Path]:
        """Write one file a sample, a grid of images, and a line each in samples.jsonl. Nothing is overwritten."""
        paths = new_paths(Path(folder), self.codec, len(self))
        for path, value in zip(paths, self.values, strict=True):
            self._write(value, path)
        if self.codec.kind == "image":
            number = paths[0].stem.removeprefix("sample")
            self.grid().save(paths[0].with_name(f"grid{number if int(number[1:]) else ''}.png"))
        new = (self.lengths - self.prompt_lengths).tolist()
        for row, path in enumerate(paths):
            label = self.labels[row] if self.labels else None
            record(path, self.seed, self.engine, label, new[row], self.reasons[row], self.log_probs[row].item())
        return paths

    def _write(self, value: Any, path: Path) -> None:
        if self.codec.kind == "text":
            path.write_bytes(value.encode())
        elif self.codec.kind == "image":
            from armodels.files.image import to_pillow

            to_pillow(value.permute(1, 2, 0).numpy()).save(path)
        else:
            from armodels.files.audio import write_audio

            write_audio(path, [value], self.codec.sample_rate)

    def _repr_html_(self) -> str:
        if self.codec.kind == "text":
            return "<hr>".join(
                f'<pre style="white-space: pre-wrap">\n{html.escape(text)}</pre>' for text in self.values
            )
        if self.codec.kind == "audio":
            return "".join(audio_tag(value, self.codec.sample_rate) for value in self.values)
        return image_tag(self.grid(), "Samples")


def new_paths(folder: Path, codec: Codec, count: int) -> list[Path]:
    """Names for `count` samples, numbered on from those that the folder holds."""
    folder = folder.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    taken = [int(match[1]) for path in folder.iterdir() if (match := re.fullmatch(r"(?:sample|grid)_(\d+)", path.stem))]
    first = max(taken, default=0 if (folder / "grid.png").exists() else -1) + 1
    return [folder / f"sample_{number:03d}{SUFFIXES[codec.kind]}" for number in range(first, first + count)]


def record(
    path: Path, seed: int, engine: str, label: str | None, tokens: int, reason: Reason | None, log_prob: float | None
) -> None:
    facts = {"file": path.name, "seed": seed, "engine": engine, "label": label, "tokens": tokens}
    with (path.parent / INDEX).open("a", encoding="utf-8") as index:
        print(json.dumps({**facts, "reason": reason, "log_prob": log_prob}, ensure_ascii=False), file=index)
