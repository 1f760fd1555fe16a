"""Recurrent baselines: Elman's RNN (1990) and the LSTM (Hochreiter and Schmidhuber, 1997)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from armodels.core.condition import UNCONDITIONAL, Condition
from armodels.core.domain import Domain
from armodels.core.heads import LinearHead
from armodels.core.network import Cache, SequenceNetwork
from armodels.core.options import Options

BLOCK = 4096  # steps a call: a whole book at once would hold every gate of every step


class RecurrentConfig(Options):
    layers: int = Field(1, ge=1)
    width: int = Field(256, ge=1)
    dropout: float = Field(0.0, ge=0, lt=1)


@dataclass(kw_only=True)
class RecurrentCache(Cache):
    state: Tensor
    """(states, layers, batch, width)"""


class Recurrent(SequenceNetwork):
    Config = RecurrentConfig
    config: RecurrentConfig
    cell: ClassVar[type[nn.RNN] | type[nn.LSTM]]
    states: ClassVar[int]

    def __init__(self, config: RecurrentConfig, domain: Domain) -> None:
        super().__init__(config, domain)
        self.embedding = nn.Embedding(self.inputs, config.width)
        between = config.dropout if config.layers > 1 else 0.0
        self.cells = self.cell(config.width, config.width, config.layers, batch_first=True, dropout=between)
        self.dropout = nn.Dropout(config.dropout)
        self.head = LinearHead(config.width, domain.vocab)

    def _run(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        carried = state[0] if self.states == 1 else tuple(state)
        outputs = []
        # oneDNN's bf16 recurrences are missing on many CPUs, and rounding builds up over time.
        with torch.autocast(inputs.device.type, enabled=False):
            for block in inputs.split(BLOCK, dim=1):
                output, carried = self.cells(self.embedding(block), carried)
                outputs.append(output)
        return self.dropout(torch.cat(outputs, dim=1)), torch.stack([*carried]).view_as(state)

    def read(self, inputs: Tensor, condition: Condition) -> Tensor:
        return self._run(inputs, self.new_cache(*inputs.shape).state)[0]

    def new_cache(self, batch: int, length: int, condition: Condition = UNCONDITIONAL) -> RecurrentCache:
        state = self.embedding.weight.new_zeros(self.states, self.config.layers, batch, self.config.width)
        return RecurrentCache(condition=condition, state=state)

    def read_next(self, inputs: Tensor, cache: RecurrentCache) -> Tensor:
        features, state = self._run(inputs, cache.state)
        cache.state.copy_(state)
        return features[:, -1]


class RNN(Recurrent):
    cell, states = nn.RNN, 1


class LSTM(Recurrent):
    cell, states = nn.LSTM, 2
