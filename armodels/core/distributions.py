"""Distributions over integer tokens. Each works in at least fp32, whatever the network ran in."""

from abc import ABC, abstractmethod
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

DRAWS = 2  # uniform numbers that one token may use
MIN_LOG_SCALE = -14.0  # a component this narrow already fits inside one 16-bit bin


class Distribution(ABC):
    """Distributions over `vocab` tokens, one for each index of `params` but the last."""

    def __init__(self, params: Tensor, vocab: int) -> None:
        self.params = params.to(torch.promote_types(params.dtype, torch.float32))
        self.vocab = vocab

    def with_params(self, params: Tensor) -> Self:
        return type(self)(params, self.vocab)

    @abstractmethod
    def log_prob(self, tokens: Tensor) -> Tensor:
        """Log-probabilities of `tokens`, in nats."""

    @abstractmethod
    def log_probs(self) -> Tensor:
        """Log-probabilities of every token, on a new last axis."""

    @abstractmethod
    def draw(self, noise: Tensor, temperature: float = 1.0) -> Tensor:
        """Tokens, as a pure function of `noise` (..., DRAWS) in (0, 1). Temperature 0 is greedy."""


def pick(logits: Tensor, uniform: Tensor, temperature: float) -> Tensor:
    """Invert the cumulative distribution, in token order."""
    if temperature == 0:
        return logits.argmax(-1)
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
    cumulative = weights.cumsum(-1)
    if not cumulative.is_cpu:  # a parallel sum wobbles over zeros, and could land on a token that was filtered out
        cumulative = cumulative.masked_fill(weights == 0, 0).cummax(-1).values
    return (cumulative < uniform[..., None] * cumulative[..., -1:]).sum(-1)


class Categorical(Distribution):
    """`params` are logits."""

    def log_prob(self, tokens: Tensor) -> Tensor:
        nats = F.cross_entropy(self.params.reshape(-1, self.vocab), tokens.reshape(-1), reduction="none")
        return -nats.view(tokens.shape)

    def log_probs(self) -> Tensor:
        return self.params.log_softmax(-1)

    def draw(self, noise: Tensor, temperature: float = 1.0) -> Tensor:
        return pick(self.params, noise[..., 0], temperature)


class LogisticMixture(Distribution):
    """A mixture of logistics, cut into `vocab` bins centred from -1 to 1 (Salimans et al., 2017).

    `params` are the components' logits, then their means, then their log scales. The first and last bins take
    the tails.
    """

    def log_prob(self, tokens: Tensor) -> Tensor:
        return self._log_mass(self.params, tokens)

    def log_probs(self) -> Tensor:
        return self._log_mass(self.params[..., None, :], torch.arange(self.vocab, device=self.params.device))

    def _log_mass(self, params: Tensor, tokens: Tensor) -> Tensor:
        logits, means, log_scales = params.chunk(3, dim=-1)
        tokens = tokens[..., None]
        half_bin = 1 / (self.vocab - 1)
        inverse_scale = (-log_scales.clamp(MIN_LOG_SCALE, -MIN_LOG_SCALE)).exp()
        centre = tokens.to(params.dtype) * (2 * half_bin) - 1 - means
        below_top = F.logsigmoid((centre + half_bin) * inverse_scale)
        above_bottom = F.logsigmoid((half_bin - centre) * inverse_scale)
        # s(a) - s(b) = s(a) s(-b) (1 - exp(b - a)): exact, and free of cancellation in the far tails.
        inside = below_top + above_bottom + (-torch.expm1(-2 * half_bin * inverse_scale)).log()
        mass = torch.where(tokens == 0, below_top, torch.where(tokens == self.vocab - 1, above_bottom, inside))
        return (logits.log_softmax(-1) + mass).logsumexp(-1)

    def draw(self, noise: Tensor, temperature: float = 1.0) -> Tensor:
        """Temperature sharpens the choice of component, and narrows the one chosen."""
        logits, means, log_scales = self.params.chunk(3, dim=-1)
        chosen = pick(logits, noise[..., 0], temperature)[..., None]
        scale = log_scales.gather(-1, chosen)[..., 0].clamp(MIN_LOG_SCALE, -MIN_LOG_SCALE).exp()
        value = means.gather(-1, chosen)[..., 0] + temperature * scale * noise[..., 1].logit()
        return ((value + 1) * ((self.vocab - 1) / 2)).round().clamp(0, self.vocab - 1).long()
