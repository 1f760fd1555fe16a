"""What a run minimises, and how it scores held-out data: a likelihood, or a VQ-VAE's reconstruction."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from armodels.codecs.base import Codec
from armodels.codecs.vq import VQCodec
from armodels.core.loss import Batch, token_nats
from armodels.datasets.corpus import Corpus
from armodels.datasets.pieces import FIRST, START, STOP, counted_tokens, cut_corpus, scoring_pieces
from armodels.inference import figures
from armodels.inference.checkpoint import Checkpoint
from armodels.inference.figures import Figures
from armodels.training.parallel import is_sharded
from armodels.training.perceptual import PerceptualLoss, spectral_loss
from armodels.training.world import World

ERROR_SCALE = 4.0  # brings the squared error of typical images to about the size of the commitment loss's unit


class Objective(nn.Module, ABC):
    key: str
    """The held-out figure by which the best checkpoint is chosen. Lower is better."""

    def __init__(self, codec: Codec, validation: Corpus) -> None:
        super().__init__()
        self.codec, self.validation = codec, validation

    @abstractmethod
    def loss(self, network: Any, batch: Batch) -> Tensor:
        """Summed over the batch's counted tokens."""

    @abstractmethod
    def validate(self, network: Any, tokens: int | None, world: World) -> Figures:
        """Figures on about `tokens` of the validation data, always the same ones, shared out over the ranks."""

    @abstractmethod
    def training_figures(self, mean_loss: float) -> Figures: ...

    @abstractmethod
    def checkpoint(self, network: Any) -> Checkpoint: ...

    def after_step(self, network: Any) -> None:
        pass


def spread(pieces: np.ndarray, tokens: int | None) -> np.ndarray:
    """Evenly spaced pieces that count about `tokens`. One too long for that is cut short."""
    if tokens is None or tokens >= counted_tokens(pieces):
        return pieces
    count = max(1, round(len(pieces) * tokens / counted_tokens(pieces)))
    chosen = pieces[((np.arange(count) + 0.5) * len(pieces) / count).astype(int)]
    chosen[:, STOP] = np.minimum(chosen[:, STOP], chosen[:, FIRST] + tokens)
    return chosen


class Likelihood(Objective):
    key = "nats_per_token"

    def loss(self, network: Any, batch: Batch) -> Tensor:
        return token_nats(network, batch).sum()

    def validate(self, network: Any, tokens: int | None, world: World) -> Figures:
        pieces = spread(scoring_pieces(self.validation, network), tokens)
        mine, batch_size = pieces[world.rank :: world.size], None
        if any(map(is_sharded, network.parameters())):
            # Sharded ranks must make the same number of passes, so one that is short gets a piece that counts nothing.
            if len(mine) * world.size < len(pieces):
                idle = pieces[:1].copy()
                idle[:, FIRST] = idle[:, STOP]
                mine = np.concatenate([mine, idle])
            batch_size = max(1, 8192 // int((pieces[:, STOP] - pieces[:, START]).max()))
        sums = figures.likelihood_sums(network, self.codec, self.validation, mine, batch_size)
        nats, count, size = world.sum(sums).tolist()
        return figures.likelihood_figures(nats, count, size, self.codec)

    def training_figures(self, mean_loss: float) -> Figures:
        found = figures.likelihood_figures(mean_loss, 1, 1, self.codec)
        return {name: value for name, value in found.items() if name not in ("tokens", "bytes", "bits_per_byte")}

    def checkpoint(self, network: Any) -> Checkpoint:
        return Checkpoint(self.codec, network)


class Reconstruction(Objective):
    key = "mse"
    codec: VQCodec

    def __init__(self, codec: VQCodec, validation: Corpus) -> None:
        super().__init__(codec, validation)
        self.perceptual = PerceptualLoss() if codec.autoencoder.config.perceptual else None

    def loss(self, network: Any, batch: Batch) -> Tensor:
        config, signal = network.config, self.codec.padded_signal(batch.tokens)
        if self.codec.kind == "audio":
            inside = F.pad(batch.counted, (0, signal.shape[-1] - batch.counted.shape[1]))[:, None, None]
            signal = signal * inside
            coded = inside[:, 0, :, :: network.factor]
            copy, quantized = network(signal, coded)
            copy = copy.float() * inside
            loss = ERROR_SCALE**2 * (copy - signal).square().sum() + spectral_loss(copy[:, 0, 0], signal[:, 0, 0])
        else:
            coded = torch.ones_like(signal[:, 0, :: network.factor, :: network.factor], dtype=torch.bool)
            copy, quantized = network(signal, coded)
            loss = ERROR_SCALE * (copy.float() - signal).square().sum()
            if self.perceptual is not None:
                loss = loss + config.perceptual * signal[0].numel() * self.perceptual(copy.float(), signal).sum()
        return loss + config.commitment * (quantized.loss * coded).sum() * signal[0].numel() / coded[0].numel()

    def after_step(self, network: Any) -> None:
        network.quantizer.update()

    def validate(self, network: Any, tokens: int | None, world: World) -> Figures:
        whole = self.codec.kind == "image"  # an image can't be cut short
        pieces = cut_corpus(self.validation, None if whole else (1 << 14, 0))
        pieces = spread(pieces, tokens and max(tokens, self.codec.signal.domain.length or 0))[world.rank :: world.size]
        rows = [self.validation[document][start:stop] for document, start, _, stop in pieces]
        return figures.reconstruction_figures(world.sum(figures.reconstruction_sums(self._with(network), rows)[1]))

    def training_figures(self, mean_loss: float) -> Figures:
        return {}

    def checkpoint(self, network: Any) -> Checkpoint:
        return Checkpoint(self._with(network), None)

    def _with(self, network: Any) -> VQCodec:
        return replace(self.codec, autoencoder=network)
