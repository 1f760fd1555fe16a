"""The neural network language model (Bengio et al., 2003): an MLP over a fixed window of tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from armodels.core.condition import UNCONDITIONAL, Condition
from armodels.core.domain import Domain
from armodels.core.heads import LinearHead
from armodels.core.network import Cache, SequenceNetwork
from armodels.core.options import Options

NOTHING = -1  # stands in a window's places before the row began


@dataclass(kw_only=True)
class WindowCache(Cache):
    window: Tensor


class WindowNetwork(SequenceNetwork):
    """A network that is a function of its last `receptive_field` inputs."""

    @property
    def receptive_field(self) -> int:
        raise NotImplementedError

    def read_windows(self, windows: Tensor) -> Tensor:
        """(..., receptive_field) inputs, oldest first -> (..., width) features."""
        raise NotImplementedError

    def read(self, inputs: Tensor, condition: Condition) -> Tensor:
        size = self.receptive_field
        return self.read_windows(F.pad(inputs, (size - 1, 0), value=NOTHING).unfold(1, size, 1))

    def new_cache(self, batch: int, length: int, condition: Condition = UNCONDITIONAL) -> WindowCache:
        return WindowCache(
            condition=condition, window=torch.full((batch, self.receptive_field), NOTHING, device=self.device)
        )

    def read_next(self, inputs: Tensor, cache: WindowCache) -> Tensor:
        cache.window.copy_(torch.cat([cache.window, inputs], dim=1)[:, -self.receptive_field :])
        return self.read_windows(cache.window)


class NNLMConfig(Options):
    layers: int = Field(2, ge=1)
    width: int = Field(512, ge=1)
    embedding_width: int = Field(32, ge=1)
    context: int = Field(16, ge=1)
    """Tokens in the window."""
    dropout: float = Field(0.0, ge=0, lt=1)


class NNLM(WindowNetwork):
    Config = NNLMConfig
    config: NNLMConfig

    def __init__(self, config: NNLMConfig, domain: Domain) -> None:
        super().__init__(config, domain)
        self.embedding = nn.Embedding(self.inputs + 1, config.embedding_width)
        self.hidden = nn.Sequential()
        for width in [config.context * config.embedding_width] + [config.width] * (config.layers - 1):
            self.hidden.extend([nn.Linear(width, config.width), nn.GELU(), nn.Dropout(config.dropout)])
        self.head = LinearHead(config.width, domain.vocab)

    @property
    def receptive_field(self) -> int:
        return self.config.context

    def read_windows(self, windows: Tensor) -> Tensor:
        return self.hidden(self.embedding(windows - NOTHING).flatten(-2))
