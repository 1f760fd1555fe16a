"""The sizes that both sides are measured at, and how they are timed. Rates are tokens a second unless named."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from benchmarks.sampling.measure import Contender, race

Figures = Iterator[tuple[str, float | str]]
GUIDANCE, LABELS = 2.0, 1000


@dataclass(frozen=True)
class Shapes:
    device: str
    wavenet: dict[str, int]
    pixelcnn: dict[str, int]
    transformers: dict[str, tuple[dict[str, int], int]]
    """Each size's options and vocabulary."""
    codes: int
    side: int
    """Of an image, in pixels."""
    code_side: int
    samples: int
    tokens: int
    streams: int
    batch: int


REAL = Shapes(
    device="cuda",
    wavenet={"layers": 30, "width": 64, "skip_width": 256},
    pixelcnn={"layers": 10, "width": 128, "skip_width": 128},
    transformers={
        "10M": ({"layers": 6, "width": 384, "heads": 6, "hidden": 1024}, 257),
        "124M": ({"layers": 12, "width": 768, "heads": 12, "hidden": 2048}, 50257),
    },
    codes=16384,
    side=28,
    code_side=16,
    samples=16_000,
    tokens=250,
    streams=1024,
    batch=64,
)
SMOKE = Shapes(
    device="cpu",
    wavenet={"layers": 3, "width": 16, "skip_width": 16},
    pixelcnn={"layers": 2, "width": 16, "skip_width": 16},
    transformers=dict.fromkeys(REAL.transformers, ({"layers": 1, "width": 32, "heads": 2, "hidden": 64}, 257)),
    codes=32,
    side=4,
    code_side=2,
    samples=160,
    tokens=6,
    streams=4,
    batch=3,
)


def shapes_for(arguments: Namespace) -> Shapes:
    return SMOKE if arguments.smoke else REAL


def rate(work: Contender, amount: float, rounds: int = 3, warm: bool = True) -> float:
    def finished() -> None:
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return race({"": finished}, amount, rounds, warm)[""]
