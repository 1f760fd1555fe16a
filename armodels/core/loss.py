"""The one loss: nats, summed over the tokens that count."""

from dataclasses import dataclass

import torch
from torch import Tensor

from armodels.core.condition import Condition
from armodels.core.network import Network


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    """(batch, length), padded on the right."""
    counted: Tensor
    """(batch, length) bool. False on padding, and on left context that is only there to be seen."""
    condition: Condition

    def rows(self, which: slice) -> "Batch":
        return Batch(self.tokens[which], self.counted[which], self.condition.map(lambda part: part[which]))

    def to(self, device: torch.device) -> "Batch":
        tokens, counted = (part.to(device, non_blocking=True) for part in (self.tokens, self.counted))
        return Batch(tokens, counted, self.condition.to(device))


def token_nats(network: Network, batch: Batch) -> Tensor:
    """(batch, length) negative log-likelihoods, zero where a token doesn't count.

    Callers add these up, over rows, batches and ranks, and divide by the count once.
    """
    return torch.where(batch.counted, -network.log_prob(batch.tokens, batch.condition), 0.0)
