"""Training batches as a pure function of (seed, step), so a resumed run and every rank agree on them for free."""

from dataclasses import replace

import numpy as np
import torch

from armodels.codecs.base import Codec
from armodels.core.condition import NO_LABEL
from armodels.core.errors import UserError
from armodels.core.loss import Batch
from armodels.core.network import Network, SequenceNetwork
from armodels.datasets.corpus import Corpus
from armodels.datasets.pieces import START, STOP, collate, counted_tokens, cut_corpus
from armodels.datasets.settings import DataSettings

TEXT_CROP = 128  # for networks with no context of their own
LONGEST_TEXT_CROP = 1024  # an imported model's context can be far more than a batch should hold
AUDIO_CROP = 4096
OPENING_SHARE = 1 / 16
SORTED_BATCHES = 16  # this many batches are sorted by length together, to save padding


class Batches:
    """Every epoch shows each image, or each piece of each clip, once."""

    def __init__(
        self,
        corpus: Corpus,
        codec: Codec,
        network: Network | None,
        settings: DataSettings,
        seed: int,
        label_dropout: float = 0.0,
    ) -> None:
        self.corpus, self.codec, self.network = corpus, codec, network
        self.seed, self.label_dropout = seed, label_dropout
        self.flip = settings.flip and codec.domain.values == "pixels"  # codes were mirrored before encoding
        self.rows, self.row_tokens = self._cut(settings.crop)
        self.size = settings.batch_size or max(2, round(settings.batch_tokens / self.row_tokens))
        self._epoch: tuple[int, np.ndarray] | None = None

    @property
    def per_epoch(self) -> int:
        return -(-self.rows // self.size)

    def _cut(self, crop: int | None) -> tuple[int, float]:
        """The rows in an epoch, and the mean number of tokens that one counts."""
        span = crop or AUDIO_CROP
        windows = (span, 0) if self.network is None else self.network.windows(span)
        self.pieces = cut_corpus(self.corpus, None if self.codec.kind == "image" else windows)
        return len(self.pieces), counted_tokens(self.pieces) / len(self.pieces)

    def _order(self, random: np.random.Generator) -> np.ndarray:
        """(batches, size) row numbers. The last batch is filled from the first."""
        return np.resize(random.permutation(self.rows), (self.per_epoch, self.size))

    def _shuffled(self, random: np.random.Generator) -> np.ndarray:
        """One epoch's plan, with an entry for each batch: here its pieces."""
        pieces = self.pieces[self._order(random).ravel()]
        group = np.arange(len(pieces)) // (SORTED_BATCHES * self.size)
        pieces = pieces[np.lexsort((pieces[:, STOP] - pieces[:, START], group))]
        return random.permutation(pieces.reshape(self.per_epoch, self.size, 4))

    def _planned(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._shuffled(np.random.default_rng([self.seed, 0, epoch]))
        return self._epoch[1][index]

    def at(self, step: int) -> Batch:
        """The whole batch, for all ranks."""
        batch = collate(self.corpus, self._planned(step), self.network)
        random = torch.Generator().manual_seed(int(np.random.default_rng([self.seed, 1, step]).integers(1 << 32)))
        tokens, condition = self.codec.augment(batch.tokens, random), batch.condition
        if self.flip and (grid := self.codec.domain.grid):
            mirrored = tokens.view(-1, *grid).flip(2).flatten(1)
            tokens = torch.where(torch.rand(len(tokens), 1, generator=random) < 0.5, mirrored, tokens)
        if condition.label is not None:
            dropped = torch.rand(len(tokens), generator=random) < self.label_dropout
            condition = replace(condition, label=condition.label.masked_fill(dropped, NO_LABEL))
        return Batch(tokens, batch.counted, condition)


class TextBatches(Batches):
    """Documents are packed end to end, and cut at places that move from epoch to epoch.

    A few rows begin with the start token instead of the token before them, so that an unprompted sample begins
    well: at a document where documents are short and many, otherwise at a line.
    """

    def _cut(self, crop: int | None) -> tuple[int, float]:
        assert isinstance(self.network, SequenceNetwork)
        documents, tokens = self.corpus, self.corpus.tokens
        self.corpus = Corpus(tokens, np.array([0, len(tokens)]))
        self.first = int(self.network.domain.first_given)
        context = getattr(self.network, "context", None)
        if crop and context and crop > context:
            raise UserError(f"data.crop={crop} is longer than the model's context of {context}.")
        self.crop = min(crop or min(context or TEXT_CROP, LONGEST_TEXT_CROP), len(tokens) - self.first)
        if self.crop < 1:
            raise UserError("The training text is too short: it comes to a single token.")
        self.openings = documents.offsets[:-1]
        if len(documents) * self.crop < len(tokens) * OPENING_SHARE / 2:
            line_ends = np.array(
                [self.codec.decode(torch.tensor([token])).endswith("\n") for token in range(self.codec.domain.vocab)]
            )
            lines = np.flatnonzero(line_ends[tokens[: 1 << 24]]) + 1
            self.openings = (
                lines if len(lines) > len(tokens[: 1 << 24]) / 1000 else np.arange(0, len(tokens), self.crop)
            )
        self.openings = np.append(0, self.openings[self.openings < len(tokens)])
        return -(-(len(tokens) - self.first) // self.crop), self.crop

    def _crops(self, starts: np.ndarray) -> np.ndarray:
        starts = starts.clip(self.first, len(self.corpus.tokens) - self.crop)
        return np.stack([0 * starts, starts, starts, starts + self.crop], axis=-1)

    def _shuffled(self, random: np.random.Generator) -> np.ndarray:
        """Only where each row starts, since a large corpus has millions."""
        return self._order(random) * self.crop + (self.first + random.integers(self.crop) - self.crop // 2)

    def at(self, step: int) -> Batch:
        assert isinstance(self.network, SequenceNetwork)
        random = np.random.default_rng([self.seed, 1, step])
        opens = (random.random(self.size) < OPENING_SHARE) & (not self.first)
        starts = np.where(opens, random.choice(self.openings, self.size), self._planned(step))
        batch = collate(self.corpus, self._crops(starts), self.network)
        assert batch.condition.before is not None
        batch.condition.before[torch.from_numpy(opens)] = self.network.start
        return batch
