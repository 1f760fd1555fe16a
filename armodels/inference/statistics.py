"""What puts a likelihood in context: its standard error, and a baseline."""

import math

import numpy as np
import torch

from armodels.core.domain import Domain
from armodels.datasets.corpus import Corpus

FEWEST_DOCUMENTS = 20
BLOCKS = 50
SHORTEST_BLOCK = 64
CHUNK = 1 << 22


def standard_error(nats: np.ndarray, corpus: Corpus, skip: int, images: bool = False) -> tuple[float | None, str]:
    """Of the mean nats a token, and the units taken as independent. `skip` tokens of each document aren't counted.

    Neighbouring tokens are far from independent, so the units are documents or, where those are few, long blocks.
    """
    starts, units = corpus.offsets[:-1], "documents"
    if len(corpus) < FEWEST_DOCUMENTS and not images:
        block = max(SHORTEST_BLOCK, len(nats) // BLOCKS)
        starts, units = np.union1d(starts, np.arange(0, len(nats), block)), f"blocks of {block:,} tokens"
    starts = np.unique(starts[starts < len(nats)])
    sums = np.add.reduceat(nats, starts, dtype=np.float64)
    counts = np.diff(starts, append=len(nats)) - skip * np.isin(starts, corpus.offsets)
    if len(sums) < 2 or not np.isfinite(sums).all():
        return None, units
    residuals = sums - sums.sum() / counts.sum() * counts
    return math.sqrt(len(sums) / (len(sums) - 1) * (residuals @ residuals)) / float(counts.sum()), units


def baseline(corpus: Corpus, domain: Domain) -> tuple[str, float]:
    """The name and total nats of the better of two coders that count the data as they go.

    Each predicts a token from the counts of those before it, so it is a true likelihood, and needs no training data.
    """
    lag = domain.grid[2] if domain.grid else 1  # the same colour of the pixel before
    keys, counts = np.zeros(0, np.int64), np.zeros(0)
    for first in range(0, len(corpus.tokens), CHUNK):
        places = np.arange(first, min(first + CHUNK, len(corpus.tokens)))
        along = places - corpus.offsets[np.searchsorted(corpus.offsets, places, "right") - 1]
        context = np.where(along < lag, domain.vocab, corpus.tokens[np.maximum(places - lag, 0)].astype(np.int64))
        pairs = (context * domain.vocab + corpus.tokens[places])[along >= domain.first_given]
        keys, owner = np.unique(np.concatenate([keys, pairs]), return_inverse=True)
        counts = np.bincount(owner, np.concatenate([counts, np.ones(len(pairs))])).astype(np.float64)
    singles = np.bincount(keys % domain.vocab, counts)
    totals = {
        "adaptive unigram": _adaptive_nats(singles, singles.sum(keepdims=True), domain.vocab),
        "adaptive bigram": _adaptive_nats(counts, np.bincount(keys // domain.vocab, counts), domain.vocab),
    }
    return min(totals.items(), key=lambda pair: pair[1])


def _adaptive_nats(counts: np.ndarray, context_counts: np.ndarray, vocab: int) -> float:
    """The product of (count so far + prior) / (context's count so far + vocab x prior), in closed form."""
    prior = vocab**-0.5

    def rising(values: np.ndarray, start: float) -> float:
        return (torch.lgamma(torch.from_numpy(values) + start) - math.lgamma(start)).sum().item()

    return rising(context_counts, vocab * prior) - rising(counts, prior)
