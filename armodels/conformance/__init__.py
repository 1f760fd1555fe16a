"""Proof that a network is a causal, normalised model which every engine samples correctly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from armodels.conformance import probes
from armodels.conformance.subject import Subject

PROBES: dict[str, Callable[[Subject], str]] = {
    "causality": probes.causality,
    "receptive field": probes.receptive_field,
    "normalisation": probes.normalisation,
    "engines": probes.engines,
    "memorisation": probes.memorisation,
}


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str


def run_probe(name: str, probe: Callable[[], str]) -> Result:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        try:
            return Result(name, True, probe())
        except probes.Failure as failure:
            return Result(name, False, str(failure))


def check(subject: Subject) -> Iterator[Result]:
    """Run every probe on networks of this class and config, with random weights."""
    for name, probe in PROBES.items():
        yield run_probe(name, partial(probe, subject))
