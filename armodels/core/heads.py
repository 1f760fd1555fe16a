"""Heads turn a network's features into distributions."""

from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from armodels.core.distributions import Categorical, Distribution, LogisticMixture

HeadKind = Literal["categorical", "mixture"]


class Head(nn.Module):
    """Takes features as logits. One step of features predicts `channels` tokens."""

    family: type[Distribution] = Categorical
    channels = 1

    def __init__(self, vocab: int) -> None:
        super().__init__()
        self.vocab = vocab
        self.size = vocab  # parameters of one token's distribution

    def params(self, features: Tensor, earlier: Tensor) -> Tensor:
        """Parameters for the channel that follows the tokens `earlier` (..., channels so far) in its step."""
        return features

    def next(self, features: Tensor, earlier: Tensor | None = None) -> Distribution:
        """The distribution of one token a row, from features (batch, width)."""
        if earlier is None:
            earlier = features.new_zeros(len(features), 0, dtype=torch.long)
        return self.family(self.params(features, earlier), self.vocab)

    def forward(self, features: Tensor, tokens: Tensor) -> Distribution:
        """Distributions for `tokens` (batch, steps x channels), from features (batch, steps, width)."""
        steps = rearrange(tokens, "b (t c) -> b t c", c=self.channels)
        if self.channels == 1:
            return self.family(self.params(features, steps[..., :0]), self.vocab)
        params = [self.params(features, steps[..., :channel]) for channel in range(self.channels)]
        return self.family(rearrange(params, "c b t p -> b (t c) p"), self.vocab)


class LinearHead(Head):
    """Logits from one matrix. `tied` is an embedding whose first `vocab` rows serve as that matrix."""

    def __init__(self, width: int, vocab: int, tied: nn.Embedding | None = None) -> None:
        super().__init__(vocab)
        self.weight = nn.Parameter(torch.zeros(vocab, width)) if tied is None else tied.weight

    def params(self, features: Tensor, earlier: Tensor) -> Tensor:
        return F.linear(features, self.weight if len(self.weight) == self.vocab else self.weight[: self.vocab])


class ValueHead(Head):
    """One hidden layer, for pixels and audio samples. Green sees its pixel's red, and blue sees both."""

    def __init__(self, width: int, vocab: int, channels: int, kind: HeadKind, mixtures: int) -> None:
        super().__init__(vocab)
        self.channels = channels
        if kind == "mixture":
            self.family, self.size = LogisticMixture, 3 * mixtures
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(channels))
        self.earlier = nn.ModuleList(nn.Linear(channel, width, bias=False) for channel in range(1, channels))
        self.output = nn.ModuleList(nn.Linear(width, self.size) for _ in range(channels))
        with torch.no_grad():
            for layer in self.output.children():
                layer.get_parameter("weight").zero_()
                bias = layer.get_parameter("bias").zero_()
                if kind == "mixture":  # equal components would get equal gradients for ever
                    bias[mixtures : 2 * mixtures] = torch.linspace(-0.1, 0.1, mixtures)
                    bias[2 * mixtures :] = torch.linspace(-4, -1, mixtures)

    def params(self, features: Tensor, earlier: Tensor) -> Tensor:
        channel = earlier.shape[-1]
        hidden = self.hidden[channel](features)
        if self.family is Categorical and not channel:
            return self.output[channel](hidden.relu())
        # bf16 has 8 significant bits: too few for an earlier channel's value, or for a mixture's means.
        with torch.autocast(features.device.type, enabled=False):
            hidden = hidden.to(next(self.parameters()).dtype)
            if channel:
                hidden = hidden + self.earlier[channel - 1](earlier.to(hidden.dtype) * (2 / (self.vocab - 1)) - 1)
            if self.family is LogisticMixture:
                return self.output[channel](hidden.relu())
        return self.output[channel](hidden.relu())
