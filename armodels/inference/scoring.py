"""Exact likelihoods: every token once, whatever the batch size or the number of ranks."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from armodels.core.loss import token_nats
from armodels.core.network import Network
from armodels.datasets.corpus import Corpus
from armodels.datasets.pieces import DOCUMENT, START, STOP, collate, scoring_pieces

BATCH_TOKENS = {"cpu": 1 << 12, "cuda": 1 << 16}  # small enough for a CPU's cache


def batches(pieces: np.ndarray, device: torch.device, batch_size: int | None = None) -> list[np.ndarray]:
    """Groups of pieces of like length."""
    budget = BATCH_TOKENS.get(device.type, BATCH_TOKENS["cuda"])
    pieces = pieces[np.argsort(pieces[:, START] - pieces[:, STOP], kind="stable")]
    groups, first = [], 0
    while first < len(pieces):
        size = batch_size or max(1, budget // (pieces[first, STOP] - pieces[first, START]))
        groups.append(pieces[first : first + size])
        first += size
    return groups


@torch.no_grad()
def scored(network: Network, corpus: Corpus, groups: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each group of pieces with its (pieces, length) nats, which are zero where a token isn't counted."""
    for pieces in groups:
        with torch.autocast(network.device.type, enabled=False):
            nats = token_nats(network, collate(corpus, pieces, network).to(network.device))
        yield pieces, nats.cpu()


def document_nats(network: Network, corpus: Corpus, groups: Sequence[np.ndarray]) -> Tensor:
    """(documents,) float64 sums over the pieces in `groups`."""
    totals = torch.zeros(len(corpus), dtype=torch.float64)
    for pieces, nats in scored(network, corpus, groups):
        totals.index_add_(0, torch.from_numpy(pieces[:, DOCUMENT]), nats.double().sum(1))
    return totals


def log_probs(network: Network, corpus: Corpus) -> Tensor:
    """(documents, longest) log-probabilities, zero at padding and at an imported model's first token."""
    result = torch.zeros(len(corpus), int(corpus.lengths.max(initial=0)), dtype=network.dtype)
    for pieces, nats in scored(network, corpus, batches(scoring_pieces(corpus, network), network.device)):
        for (document, start, _, stop), row in zip(pieces.tolist(), nats, strict=True):
            result[document, start:stop] -= row[: stop - start]
    return result
