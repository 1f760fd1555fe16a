"""What the fused engine asks of each kind of network."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
import triton
from torch import Tensor

from armodels.core.condition import Condition
from armodels.core.network import Network
from armodels.kernels.gpu.draw import Chunk, Rules
from armodels.kernels.gpu.feed import Feed

LEAST_SHARED_MEMORY = 99 * 1024  # what a block may have on every GPU of compute capability 8.0 or later


def shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return LEAST_SHARED_MEMORY
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


class Runner(ABC):
    """The state of a batch, and the launches that move it on. It serves one request after another.

    It is kept for as long as its network lives, so it is given the network for each call, and never holds it.
    """

    def __init__(self, network: Any, weights: Any, rows: int, twins: int, penalised: bool, length: int) -> None:
        """For `rows` rows of at most `length` tokens. Guidance gives each two streams, so `twins` is 1 or 2."""
        self.weights, self.rows, self.twins, self.streams = weights, rows, twins, rows * twins
        self.feed, size = Feed(rows, network.device), network.head.size
        floats = self.feed.noise.new_zeros
        tally = (rows, size) if penalised else (1, 1)
        self.chunk = Chunk(
            tokens=self.feed.tokens,
            noise=self.feed.noise,
            rules=floats(len(Rules._fields)),
            seen=floats(tally),
            drawn=floats(tally),
            params=floats(self.streams, size),
            logits=floats(self.streams, size),
        )
        self.latest = floats(rows, size)
        """The record of the latest step."""

    @staticmethod
    @abstractmethod
    def pack(network: Any, bits: int) -> Any:
        """The weights as the kernels read them."""

    @staticmethod
    @abstractmethod
    def refusal(network: Any) -> str | None:
        """Why the kernels can't serve a network of this shape, if they can't."""

    @staticmethod
    def size_for(network: Network, length: int) -> Hashable:
        """Lengths with the same answer can use the same runner."""
        return None

    @abstractmethod
    def begin(self, network: Any, prefix: Tensor, condition: Condition) -> Tensor:
        """Start again, with streams that begin with `prefix`. Gives the end of it that must still be run as steps."""

    @abstractmethod
    def run(self, network: Any, steps: int, record: Tensor | None) -> None:
        """Settle the feed's first `steps` steps, as `feed.Run` describes."""
