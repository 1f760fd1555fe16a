"""Cutting documents into pieces, and pieces into a padded batch.

A set of pieces is an integer array (pieces, 4). Tokens from START up to FIRST are context, and the rest count.
"""

import numpy as np
import torch

from armodels.core.condition import Condition, pad_frames
from armodels.core.loss import Batch
from armodels.core.network import Network, SequenceNetwork
from armodels.core.windows import cut
from armodels.datasets.corpus import Corpus

DOCUMENT, START, FIRST, STOP = range(4)
SCORING_SPAN = 1 << 13


def cut_corpus(corpus: Corpus, windows: tuple[int, int] | None, skip: int = 0) -> np.ndarray:
    """Pieces that count each token once, but for each document's first `skip`. No `windows`: one piece a document."""
    lengths = corpus.lengths - skip
    span, overlap = windows or (int(lengths.max(initial=1)), 0)
    short = np.flatnonzero((lengths > 0) & (lengths <= span))
    whole = np.stack([short, 0 * short, 0 * short, lengths[short]], axis=1)
    parts = [
        (document, *window)
        for document in np.flatnonzero(lengths > span).tolist()
        for window in cut(int(lengths[document]), span, overlap)
    ]
    pieces = np.concatenate([whole, np.array(parts, np.int64).reshape(-1, 4)])
    return pieces[np.argsort(pieces[:, DOCUMENT], kind="stable")] + np.array([0, skip, skip, skip])


def scoring_pieces(corpus: Corpus, network: Network) -> np.ndarray:
    return cut_corpus(corpus, network.windows(SCORING_SPAN), int(network.domain.first_given))


def counted_tokens(pieces: np.ndarray) -> int:
    return int((pieces[:, STOP] - pieces[:, FIRST]).sum())


def collate(corpus: Corpus, pieces: np.ndarray, network: Network | None) -> Batch:
    document, start, first, stop = pieces.T
    offset = corpus.offsets[document]
    places = start[:, None] + np.arange((stop - start).max())
    inside = places < stop[:, None]
    tokens = np.where(inside, corpus.tokens[offset[:, None] + np.where(inside, places, 0)], 0).astype(np.int64)
    label = before = frames = None
    if isinstance(network, SequenceNetwork):
        previous = corpus.tokens[offset + np.maximum(start - 1, 0)].astype(np.int64)
        before = torch.from_numpy(np.where(start > 0, previous, network.start))
    if network is not None and network.domain.labels and corpus.labels is not None:
        label = torch.from_numpy(corpus.labels[document].astype(np.int64))
    if network is not None and network.domain.mels:
        hop, count = network.domain.hop, places.shape[1] // network.domain.hop + 2
        spectrograms = (corpus.spectrogram(index) for index in document)
        parts = (part[min(at // hop, len(part) - 1) :][:count] for part, at in zip(spectrograms, start, strict=True))
        frames = pad_frames([torch.tensor(part) for part in parts])
    counted = torch.from_numpy(inside & (places >= first[:, None]))
    return Batch(torch.from_numpy(tokens), counted, Condition(label, frames, before))
