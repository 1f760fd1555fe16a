"""What the fused engine asks of each kind of network."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from armodels.core.condition import Condition
from armodels.kernels.cpu.draw import Chunk
from armodels.kernels.cpu.threads import Calls
from armodels.kernels.cpu.tile import TILE_ROWS

CALL_WORK = 2e10  # multiplications in one call of a kernel, which Ctrl-C can't interrupt


class Runner(ABC):
    """The state of a group of rows, and the calls that move them on. Guidance has already doubled the rows."""

    shares_rows: ClassVar[bool] = False
    """True if threads always share one group. Otherwise they do so only when there are fewer groups than threads."""

    @abstractmethod
    def __init__(
        self, network: Any, weights: Any, prefix: Tensor, condition: Condition, length: int, threads: int
    ) -> None:
        """For rows that begin with `prefix` and grow to at most `length` tokens. It may use `threads` threads."""

    @staticmethod
    @abstractmethod
    def pack(network: Any, bits: int) -> Any:
        """The weights as the kernel reads them."""

    @staticmethod
    @abstractmethod
    def row_bytes(network: Any, length: int) -> int:
        """The memory that one row's cache takes."""

    @staticmethod
    def group_size(weights: Any) -> int:
        """The most rows that are worth running together: more would push each other out of the cache."""
        return 4 * TILE_ROWS

    @abstractmethod
    def calls(self, chunk: Chunk) -> Calls:
        """Fill in `chunk`, after whatever is unread of the prefix."""


def given(tokens: np.ndarray, like: Chunk) -> Chunk:
    """A chunk in which nothing is drawn or recorded."""
    tokens = tokens[: len(like.tokens)].copy()
    nothing = np.empty((*tokens.shape, 0), np.float32)
    return like._replace(tokens=tokens, noise=nothing, record=nothing)
