"""Counted n-grams: maximum likelihood, or interpolated Kneser-Ney (Chen and Goodman, 1998).

    p(w | h) = max(count(h w) - D, 0) / count(h .)  +  D distinct(h .) / count(h .)  x  p(w | h less its oldest token)

Below the highest order, Kneser-Ney counts the distinct tokens that precede an n-gram. Maximum likelihood is D = 0
with plain counts. A history never seen falls back to the next shorter one, and at last to the uniform distribution.
There is no start token: a row's first token is scored by its unigram.

Histories form a trie that grows backwards in time. Each level is a sorted array of (parent's index, token) keys.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from armodels.core.domain import Domain
from armodels.core.heads import Head
from armodels.core.options import Options
from armodels.models.nnlm import NOTHING, WindowNetwork


class NGramConfig(Options):
    order: int = Field(5, ge=1, le=16)
    """The n: each token is predicted from the n - 1 before it."""
    smoothing: Literal["kneser_ney", "none"] = "kneser_ney"
    """none is maximum likelihood, which gives unseen n-grams probability 0."""
    discount: float = Field(0.75, gt=0, le=1)


class Level(nn.Module):
    """The histories of one length, and what followed them."""

    histories: Tensor  # sorted keys: parent history x vocab + oldest token
    grams: Tensor  # sorted keys: history x vocab + next token
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("histories", "grams", "counts"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        for name, table in list(self.named_buffers()):  # the data decides these sizes
            setattr(self, name, torch.empty_like(state.get(prefix + name, table)))
        super()._load_from_state_dict(state, prefix, *rest)


class NGram(WindowNetwork):
    Config = NGramConfig
    config: NGramConfig
    uniform: Tensor

    def __init__(self, config: NGramConfig, domain: Domain) -> None:
        super().__init__(config, domain)
        self.levels = nn.ModuleList(Level() for _ in range(config.order))
        self.register_buffer("uniform", torch.full((domain.vocab,), 1.0, device="cpu"), persistent=False)
        self.head = Head(domain.vocab)

    @property
    def start(self) -> int:
        return NOTHING

    @property
    def receptive_field(self) -> int:
        return max(1, self.config.order - 1)

    def sees(self, position: int) -> Tensor:
        return position - torch.arange(position) < self.config.order

    def describe_reach(self) -> str:
        return f"context {self.config.order - 1} tokens"

    def count(self, rows: Iterable[Tensor]) -> None:
        """Replace the tables with the counts of `rows`. No n-gram spans two rows."""
        vocab, gap = self.domain.vocab, torch.tensor([NOTHING])
        tokens = torch.cat([part for row in rows for part in (gap, row.long())])
        places = (tokens != NOTHING).nonzero()[:, 0]
        history = torch.zeros_like(places)
        keys = history[:1]
        for length, level in enumerate(self.levels):
            grams, gram, counts = (history * vocab + tokens[places]).unique(return_inverse=True, return_counts=True)
            older = tokens[places - length - 1]
            extends = older != NOTHING
            if self.config.smoothing == "kneser_ney" and length < self.config.order - 1:
                counts = ((gram * vocab + older)[extends].unique() // vocab).bincount(minlength=len(grams))
            level.histories, level.grams, level.counts = keys, grams[counts > 0], counts[counts > 0]
            places = places[extends]
            keys, history = (history * vocab + older)[extends].unique(return_inverse=True)

    def read_windows(self, windows: Tensor) -> Tensor:
        vocab, flat = self.domain.vocab, windows.flatten(0, -2)
        discount = self.config.discount if self.config.smoothing == "kneser_ney" else 0.0
        probabilities = (self.uniform / vocab).repeat(len(flat), 1)
        rows = torch.arange(len(flat), device=flat.device)
        history = torch.zeros_like(rows)
        for length, level in enumerate(self.levels):
            assert isinstance(level, Level)
            if not len(level.histories):
                break
            if length:
                older = flat[rows, -length]
                key = history * vocab + older
                history = torch.searchsorted(level.histories, key).clamp(max=len(level.histories) - 1)
                seen = (level.histories[history] == key) & (older != NOTHING)
                rows, history = rows[seen], history[seen]
            first = torch.searchsorted(level.grams, history * vocab)
            distinct = torch.searchsorted(level.grams, (history + 1) * vocab) - first
            owner = torch.repeat_interleave(distinct)  # one entry for each (row, token that followed its history)
            entry = torch.arange(len(owner), device=flat.device) + (first - distinct.cumsum(0) + distinct)[owner]
            counts = level.counts[entry].to(self.dtype)
            total = counts.new_zeros(len(rows)).index_add_(0, owner, counts)
            probabilities[rows] *= torch.where(total > 0, discount * distinct.to(self.dtype) / total, 1.0)[:, None]
            probabilities[rows[owner], level.grams[entry] % vocab] += (counts - discount) / total[owner]
        return probabilities.log().unflatten(0, windows.shape[:-1])
