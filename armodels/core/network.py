"""The interface that every autoregressive network implements."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from armodels.core.condition import UNCONDITIONAL, Condition
from armodels.core.distributions import Distribution
from armodels.core.domain import Domain
from armodels.core.heads import Head
from armodels.core.masks import shift, shift_tokens
from armodels.core.options import Options

# Distribution parameters made at once when scoring: what fits a CPU's cache for a small head, or memory for a large.
CACHE_BLOCK, MEMORY_BLOCK = 1 << 19, 1 << 26

Position = int | Tensor
"""A tensor, of no axes and on the network's device, only in a step that will be replayed as a CUDA graph."""


def take(x: Tensor, start: Position, count: int = 1, dim: int = 1) -> Tensor:
    """`count` places of `x` from `start`. Plain indexing would wait for a position that is on the device."""
    if not isinstance(start, Tensor):
        return x.narrow(dim, start, count)
    return x.index_select(dim, _places(start, count))


def put(x: Tensor, start: Position, values: Tensor, dim: int = 1) -> None:
    """Write `values` over the places of `x` from `start`."""
    if not isinstance(start, Tensor):
        x.narrow(dim, start, values.shape[dim]).copy_(values)
    else:
        x.index_copy_(dim, _places(start, values.shape[dim]), values.to(x.dtype))


def _places(start: Tensor, count: int) -> Tensor:
    return start.view(1) if count == 1 else start + torch.arange(count, device=start.device)


@dataclass(kw_only=True)
class Cache:
    """Preallocated sampling state, owned by the caller. Each network adds its tensors in a subclass."""

    condition: Condition
    position: Position = 0
    """Tokens consumed so far."""
    phase: int = 0
    """`Network.phase` of the position, while that is a tensor."""

    def tensors(self) -> Iterator[Tensor]:
        for field in fields(self):
            value = getattr(self, field.name)
            yield from (part for part in (value if isinstance(value, list) else [value]) if isinstance(part, Tensor))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


class Network(nn.Module):
    """p(x) = prod p(x_i | x_<i), over rows of integer tokens.

    A subclass sets `head` and writes `features`, which is enough to train, score and sample with the naive engine.
    `new_cache`, `prefill` and `step` add the cached engine.
    """

    Config: ClassVar[type[Options]] = Options
    head: Head

    def __init__(self, config: Any, domain: Domain) -> None:
        super().__init__()
        self.config = config
        self.domain = domain

    def features(self, tokens: Tensor, condition: Condition) -> Tensor:
        """(batch, steps, width): at each step, a function of the tokens of earlier steps alone."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, condition: Condition = UNCONDITIONAL) -> Distribution:
        """At position i, the distribution of token i given the tokens before it."""
        whole = self._whole_steps(tokens)
        distribution = self.head(self.features(whole, condition), whole)
        return distribution.with_params(distribution.params[:, : tokens.shape[1]])

    def log_prob(self, tokens: Tensor, condition: Condition = UNCONDITIONAL) -> Tensor:
        """`forward(tokens).log_prob(tokens)`, without holding a large vocabulary's logits for every position."""
        whole = self._whole_steps(tokens)
        channels = self.head.channels
        features = self.features(whole, condition)
        cached = features.is_cpu and self.head.size <= 512 and not torch.compiler.is_compiling()
        steps = max(1, (CACHE_BLOCK if cached else MEMORY_BLOCK) // (channels * self.head.size))
        blocks = zip(features.flatten(0, 1).split(steps), whole.reshape(-1).split(steps * channels), strict=True)
        scores = torch.cat([self.head(block[None], part[None]).log_prob(part[None])[0] for block, part in blocks])
        scores = scores.view(whole.shape)
        if self.domain.first_given and condition.before is None:
            scores = F.pad(scores[:, 1:], (1, 0))
        return scores[:, : tokens.shape[1]].clone()  # FSDP hooks the output, and a view could lose the hook

    def _whole_steps(self, tokens: Tensor) -> Tensor:
        missing = -tokens.shape[1] % self.head.channels
        return F.pad(tokens, (0, missing)) if missing else tokens

    def new_cache(self, batch: int, length: int, condition: Condition = UNCONDITIONAL) -> Any:
        """An empty cache for `batch` rows of at most `length` tokens."""
        raise NotImplementedError

    def prefill(self, tokens: Tensor, cache: Any) -> Distribution:
        """Fill an empty cache with `tokens` (batch, any length, even 0). Gives the next token's distribution."""
        raise NotImplementedError

    def step(self, token: Tensor, cache: Any) -> Distribution:
        """Consume one `token` (batch,). Gives the next token's distribution."""
        raise NotImplementedError

    def phase(self, position: int) -> int | None:
        """Which kind of step is taken from `position`. On a GPU, each kind is one graph. None is never replayed.

        A step can be replayed if it updates its cache in place, and never reads a tensor's value in Python.
        """
        return 0

    @property
    def has_cache(self) -> bool:
        return type(self).new_cache is not Network.new_cache

    @property
    def receptive_field(self) -> int | None:
        """How many tokens back a prediction can see. None means all of them."""
        return None

    def windows(self, span: int) -> tuple[int, int] | None:
        """The length and overlap of windows, about `span` long, that score a row exactly. None: don't cut rows."""
        if self.receptive_field is None or self.domain.grid is not None:
            return None
        overlap = self.receptive_field - 1  # `Condition.before` supplies one more
        return max(span, 2 * overlap), overlap

    def sees(self, position: int) -> Tensor:
        """(position,) bool: the earlier tokens that the prediction at `position` depends on."""
        return position - torch.arange(position) <= (self.receptive_field or position)

    def describe_reach(self) -> str:
        reach = self.receptive_field
        return "unlimited context" if reach is None else f"receptive field {reach:,} tokens"

    @property
    def device(self) -> torch.device:
        return self._any_weight().device

    @property
    def dtype(self) -> torch.dtype:
        return self._any_weight().dtype

    def _any_weight(self) -> Tensor:
        first = next(self.parameters(), None)
        return next(buffer for buffer in self.buffers() if buffer.is_floating_point()) if first is None else first


class SequenceNetwork(Network):
    """A network that reads a row left to right. The shift is done here, so a subclass never sees its target."""

    @property
    def start(self) -> int:
        """The input that stands before a sequence."""
        return self.domain.vocab if self.domain.start is None else self.domain.start

    @property
    def inputs(self) -> int:
        """How many distinct inputs there are: the vocabulary and the start."""
        return self.domain.vocab if self.domain.first_given else max(self.domain.vocab, self.start + 1)

    def read(self, inputs: Tensor, condition: Condition) -> Tensor:
        """(batch, length, width) features: at position i, a function of inputs 0 to i."""
        raise NotImplementedError

    def read_next(self, inputs: Tensor, cache: Any) -> Tensor:
        """Append `inputs` (batch, length) to the `cache.position` already read. Gives the last one's features."""
        raise NotImplementedError

    def features(self, tokens: Tensor, condition: Condition) -> Tensor:
        if self.domain.first_given and condition.before is None:
            return shift(self.read(tokens, condition))
        return self.read(shift_tokens(tokens, self._first(tokens, condition)), condition)

    def prefill(self, tokens: Tensor, cache: Any) -> Distribution:
        if not self.domain.first_given:
            tokens = torch.cat([self._first(tokens, cache.condition)[:, None], tokens], dim=1)
        return self._advance(tokens, cache)

    def step(self, token: Tensor, cache: Any) -> Distribution:
        return self._advance(token[:, None], cache)

    def _first(self, tokens: Tensor, condition: Condition) -> Tensor:
        return tokens.new_full((len(tokens),), self.start) if condition.before is None else condition.before

    def _advance(self, inputs: Tensor, cache: Cache) -> Distribution:
        features = self.read_next(inputs, cache)
        cache.position += inputs.shape[1]
        return self.head.next(features)
