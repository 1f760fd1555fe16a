"""Decoding controls. They apply in this order:

guidance -> repetition penalty -> frequency and presence penalties -> temperature -> top-k -> top-p -> min-p
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor

from armodels.core.distributions import Categorical, Distribution
from armodels.core.errors import UserError
from armodels.core.heads import Head
from armodels.core.options import Options

FILTERS = ("top_k", "top_p", "min_p")
PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
SHORTLIST = 256  # top-p nearly always ends within this many tokens, which saves sorting the vocabulary


class Controls(Options):
    temperature: float = Field(1.0, ge=0, le=1000)
    """Below 1 is safer, above 1 wilder. 0 is greedy."""
    top_k: int | None = Field(None, ge=1)
    """Keep only this many of the likeliest tokens."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Keep the fewest tokens whose probabilities add up to this."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1000)
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the sample."""
    frequency_penalty: float = Field(0.0, ge=-100, le=100)
    """Taken from a token's logit for each time that it has been drawn."""
    presence_penalty: float = Field(0.0, ge=-100, le=100)
    """Taken from a token's logit once it has been drawn."""
    guidance: float = Field(1.0, ge=0, le=100)
    """Classifier-free guidance: 0 ignores the label, 1 is plain conditioning, more follows it harder."""

    def _changed(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if getattr(self, name) != Controls.model_fields[name].default]

    @property
    def guided(self) -> bool:
        return self.guidance != 1

    @property
    def penalised(self) -> bool:
        return bool(self._changed(PENALTIES))

    @property
    def in_use(self) -> tuple[tuple[str, float], ...]:
        """The controls that aren't at their defaults, with their values."""
        return tuple((name, getattr(self, name)) for name in self._changed(list(Controls.model_fields)))

    def check_applies_to(self, head: Head) -> None:
        if head.family is not Categorical and (names := self._changed(FILTERS + PENALTIES)):
            raise UserError(f"{names[0]} acts on logits, and this model has a mixture head. Use temperature instead.")


@dataclass
class Tally:
    """What the penalties need to know of each row's past. Both are (batch, vocab)."""

    seen: Tensor
    """bool: in the prompt, or drawn."""
    drawn: Tensor
    """float32: how many times drawn."""

    @classmethod
    def of(cls, prompts: Sequence[Tensor], vocab: int, device: torch.device) -> "Tally":
        seen = torch.stack([prompt.bincount(minlength=vocab) > 0 for prompt in prompts]).to(device)
        return cls(seen, torch.zeros(seen.shape, device=device))

    def add(self, tokens: Tensor, drawn: Tensor) -> None:
        """Count `tokens` (batch,) in the rows where `drawn` is true."""
        self.seen.scatter_(1, tokens[:, None], True)
        self.drawn.scatter_add_(1, tokens[:, None], drawn[:, None].float())


def guide(distribution: Distribution, guidance: float) -> Distribution:
    """From rows that are conditional, then unconditional: the distribution pushed away from the second."""
    conditional, unconditional = distribution.params.chunk(2)
    return distribution.with_params(unconditional + guidance * (conditional - unconditional))


def penalise(logits: Tensor, controls: Controls, tally: Tally) -> Tensor:
    penalty = controls.repetition_penalty
    logits = torch.where(tally.seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    return logits - controls.frequency_penalty * tally.drawn - controls.presence_penalty * (tally.drawn > 0)


def truncate(logits: Tensor, controls: Controls, shortlist: int = SHORTLIST) -> Tensor:
    """Apply the temperature and the filters. Each filter is a threshold, so tied tokens stand or fall together."""
    vocab = logits.shape[-1]
    logits = (logits - logits.amax(-1, keepdim=True)) / max(controls.temperature, 1e-30)
    if controls.top_k is not None and controls.top_k < vocab:
        logits = logits.masked_fill(logits < logits.topk(controls.top_k).values[:, -1:], -math.inf)
    if controls.top_p < 1:
        total = logits.logsumexp(-1, keepdim=True)
        for size in (min(shortlist, vocab), vocab):
            best = logits.topk(size).values
            short = ((best - total).exp().cumsum(-1) < controls.top_p).sum(-1, keepdim=True)
            if size == vocab or short.max() < size:
                break
        logits = logits.masked_fill(logits < best.gather(-1, short.clamp(max=size - 1)), -math.inf)
    if controls.min_p > 0:
        logits = logits.masked_fill(logits < math.log(controls.min_p), -math.inf)
    return logits


def choose(
    distribution: Distribution, noise: Tensor, controls: Controls, tally: Tally | None, shortlist: int = SHORTLIST
) -> Tensor:
    """One token a row. `distribution` has had its guidance. A `shortlist` below the vocabulary waits for the device."""
    if tally is not None:
        distribution = distribution.with_params(penalise(distribution.params, controls, tally))
    if isinstance(distribution, Categorical) and controls.temperature > 0:
        return distribution.with_params(truncate(distribution.params, controls, shortlist)).draw(noise)
    return distribution.draw(noise, controls.temperature)
