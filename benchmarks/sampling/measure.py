"""Timing contenders against each other, and the rows that come of it."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from armodels import Model, models
from armodels.codecs.base import Codec
from armodels.conformance.subject import randomise

CORES = torch.get_num_threads()
SETTLE_SECONDS = 0.05  # OpenMP's idle threads spin for a while, on cores that the next contender needs

Contender = Callable[[], Any]


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: float
    """A rate, like the peer's: more is better. With the unit "s", the table shows the time for one."""
    peer: str
    settings: dict[str, float]
    """The peer's rate at each setting tried. The fastest counts."""
    target: float | None = None
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def best(self) -> str:
        return max(self.settings, key=self.settings.__getitem__)

    @property
    def ratio(self) -> float:
        return self.ours / self.settings[self.best]


def race(contenders: Mapping[str, Contender], amount: float, rounds: int = 3, warm: bool = True) -> dict[str, float]:
    """Each contender's best rate. They take turns, so a slow spell of the machine falls on all of them."""
    rates = dict.fromkeys(contenders, 0.0)
    for turn in range(-warm, rounds):
        for name, contender in contenders.items():
            time.sleep(SETTLE_SECONDS)
            began = time.perf_counter()
            contender()
            if turn >= 0:
                rates[name] = max(rates[name], amount / (time.perf_counter() - began))
    return rates


def among(rates: Mapping[str, float], prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix).strip(): rate for name, rate in rates.items() if name.startswith(prefix)}


def on_threads(threads: int, contender: Contender) -> Contender:
    def run() -> None:
        torch.set_num_threads(threads)
        try:
            contender()
        finally:
            torch.set_num_threads(CORES)

    return run


@contextmanager
def busy_neighbour() -> Iterator[None]:
    """Another process that wants a whole core."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def random_model(name: str, options: Mapping[str, Any], codec: Codec, labels: int = 0) -> Model:
    network = randomise(models.build(name, options, replace(codec.domain, labels=labels)))
    return Model(network.eval(), codec, [str(label) for label in range(labels)])
