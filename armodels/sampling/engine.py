"""What an engine is, and the two that are plain PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from armodels.core.condition import Condition
from armodels.core.distributions import Distribution
from armodels.core.network import Network
from armodels.sampling.controls import SHORTLIST, Controls, Tally, choose, guide
from armodels.sampling.device import sampling_on

FREE = -1  # in `forced`: this token is drawn


@dataclass(frozen=True)
class Job:
    """One batch. Rows move in step, by position, so a row with a longer prompt is fed it while the others draw."""

    network: Network
    """In eval mode. For the PyTorch engines, its weights are already rounded to `precision`."""
    prompts: Sequence[Tensor]
    length: int
    """No row grows past this many tokens, prompt included."""
    condition: Condition
    """On the network's device, one row a prompt."""
    controls: Controls
    precision: int = 32

    @property
    def start(self) -> int:
        """The first position that some row draws."""
        return min(len(prompt) for prompt in self.prompts)

    def network_inputs(self) -> tuple[Tensor, Condition]:
        """The tokens before `start`, and the condition. Guidance doubles the rows of both."""
        start = self.start
        prefix = torch.stack([prompt[:start] for prompt in self.prompts]).to(self.network.device)
        return (prefix.repeat(2, 1), self.condition.guided()) if self.controls.guided else (prefix, self.condition)

    def on_device(self) -> AbstractContextManager[None]:
        return sampling_on(self.network.device, len(self.prompts), self.length)

    def new_tally(self) -> Tally | None:
        if not self.controls.penalised:
            return None
        return Tally.of(self.prompts, self.network.domain.vocab, self.network.device)


class Engine(ABC):
    name: ClassVar[str]

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    def refusal(cls, network: Network) -> str | None:
        """Why this engine can't sample from `network`, if it can't."""
        return None

    @abstractmethod
    def advance(self, noise: Tensor, forced: Tensor, record: Tensor | None = None) -> Tensor:
        """The next (batch, steps) tokens, from `job.start` on. All is on the CPU, though `noise` need not be.

        `noise` is (batch, steps, DRAWS). `forced` (batch, steps) holds prompt tokens, and FREE elsewhere. `record`
        (batch, steps, head.size) receives each distribution's parameters, after guidance and before other controls.
        """


class TorchEngine(Engine):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        with job.on_device():
            self.prefix, self.condition = job.network_inputs()
            self.tally = job.new_tally()
        self.last: Tensor | None = None  # drawn, and not yet shown to the network

    @abstractmethod
    def predict(self, token: Tensor | None) -> Distribution:
        """The next distribution: after `token`, or at first after the prefix."""

    def settle(
        self, distribution: Distribution, noise: Tensor, forced: Tensor, shortlist: int = SHORTLIST
    ) -> tuple[Tensor, Tensor]:
        """One step's token for each of the network's rows, and the parameters that it was drawn from."""
        controls, free = self.job.controls, forced == FREE
        if controls.guided:
            distribution = guide(distribution, controls.guidance)
        token = torch.where(free, choose(distribution, noise, controls, self.tally, shortlist), forced)
        if self.tally is not None:
            self.tally.add(token, free)
        return token.repeat(2) if controls.guided else token, distribution.params

    def advance(self, noise: Tensor, forced: Tensor, record: Tensor | None = None) -> Tensor:
        with self.job.on_device():
            device = self.job.network.device
            noise, tokens = noise.to(device), forced.to(device, copy=True)
            for step in range(tokens.shape[1]):
                self.last, params = self.settle(self.predict(self.last), noise[:, step], tokens[:, step])
                tokens[:, step] = self.last[: len(tokens)]
                if record is not None:
                    record[:, step] = params
            return tokens.cpu()


class NaiveEngine(TorchEngine):
    """A full forward pass for every token. Slow, and the oracle for the others."""

    name = "naive"

    def predict(self, token: Tensor | None) -> Distribution:
        if token is not None:
            self.prefix = torch.cat([self.prefix, token[:, None]], dim=1)
        distribution = self.job.network(F.pad(self.prefix, (0, 1)), self.condition)
        return distribution.with_params(distribution.params[:, -1])


class CachedEngine(TorchEngine):
    """The network's own `prefill` and `step`, on any device."""

    name = "cached"

    @classmethod
    def refusal(cls, network: Network) -> str | None:
        return None if network.has_cache else f"{type(network).__name__} has no new_cache, prefill and step"

    def predict(self, token: Tensor | None) -> Distribution:
        network = self.job.network
        if token is None:
            self.cache = network.new_cache(len(self.prefix), self.job.length, self.condition)
            return network.prefill(self.prefix, self.cache)
        return network.step(token, self.cache)
