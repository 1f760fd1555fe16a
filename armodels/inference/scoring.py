"""Exact likelihoods: every token once, whatever the batch size or the number of ranks."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from armodels.core.float32 import full_float32
from armodels.core.loss import token_nats
from armodels.core.network import Network
from armodels.datasets.corpus import Corpus
from armodels.datasets.pieces import START, STOP, collate, scoring_pieces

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
        with full_float32(network.device):
            nats = token_nats(network, collate(corpus, pieces, network).to(network.device))
        yield pieces, nats.cpu()


def total_nats(network: Network, corpus: Corpus, groups: Sequence[np.ndarray]) -> float:
    return sum(nats.double().sum().item() for _, nats in scored(network, corpus, groups))


def corpus_nats(network: Network, corpus: Corpus, batch_size: int | None = None) -> np.ndarray:
    """Nats for each of `corpus.tokens`. An imported model's first token in each document gets zero."""
    result = torch.zeros(len(corpus.tokens), dtype=network.dtype).numpy()
    for pieces, nats in scored(network, corpus, batches(scoring_pieces(corpus, network), network.device, batch_size)):
        for (document, start, first, stop), row in zip(pieces.tolist(), nats.numpy(), strict=True):
            result[corpus.offsets[document] :][first:stop] = row[first - start : stop - start]
    return result


def log_probs(network: Network, corpus: Corpus) -> Tensor:
    """(documents, longest) log-probabilities, zero at padding."""
    rows = torch.from_numpy(0 - corpus_nats(network, corpus)).split(corpus.lengths.tolist())
    return pad_sequence(list(rows), batch_first=True) if len(corpus) else torch.zeros(0, 0)
