"""WaveNet (van den Oord et al., 2016): a gated stack over audio samples.

    dilation 4    x . . . x        Dilations double from 1 to 512, then start again.
    dilation 2    x . x . x . x
    dilation 1    x x x x x x x x -> the next sample

A speaker adds one vector to each layer's gates. A spectrogram adds one for each frame, joined by straight lines.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from armodels.core.condition import UNCONDITIONAL, Condition, LabelEmbedding
from armodels.core.domain import Domain
from armodels.core.errors import UserError
from armodels.core.network import Cache, Position, SequenceNetwork, take
from armodels.models.gated import GatedConfig, GatedStack, Levels

MU = 255


class WaveNetConfig(GatedConfig):
    cycle: int = Field(10, ge=1, le=16)
    """Layers before the dilation returns to 1. Ten layers go from 1 to 512."""


@dataclass(kw_only=True)
class WaveNetCache(Cache):
    ring: Tensor


def level_features(domain: Domain) -> Tensor:
    """(vocab + 1, 2): each level on the linear and the mu-law scale, sized for speech. The start is silence."""
    level = torch.linspace(-1, 1, domain.vocab, dtype=torch.float64, device="cpu")
    if domain.values == "mu_law":
        linear, companded = level.sign() * ((1 + MU) ** level.abs() - 1) / MU, level
    else:
        linear, companded = level, level.sign() * (1 + MU * level.abs()).log() / torch.tensor(1.0 + MU).log().item()
    return F.pad(torch.stack([8 * linear, 4 * companded], dim=-1), (0, 0, 0, 1)).float()


class WaveNet(SequenceNetwork):
    Config = WaveNetConfig
    config: WaveNetConfig

    def __init__(self, config: WaveNetConfig, domain: Domain) -> None:
        super().__init__(config, domain)
        gates = config.layers * 2 * config.width
        self.levels = Levels(level_features(domain))
        self.embedding = nn.Linear(self.levels.width, config.width)
        self.labels = LabelEmbedding(domain.labels, gates) if domain.labels else None
        self.frames = None
        if domain.mels:
            hidden = 2 * config.width
            self.frames = nn.Sequential(nn.Linear(domain.mels, hidden), nn.ReLU(), nn.Linear(hidden, gates))
        self.stack = GatedStack(config, [2 ** (layer % config.cycle) for layer in range(config.layers)])
        self.head = config.make_head(domain)

    def frame_biases(self, condition: Condition, batch: int, start: Position, stop: Position) -> Tensor | None:
        """(batch, frames, layers, 2 x width): the gates' conditioning at the frames around tokens `start` to `stop`.

        The first is the frame at or before `start`. With no spectrogram there is one frame, for all time.
        """
        bias = None if self.labels is None else self.labels.of(condition, batch)[:, None]
        if self.frames is not None:
            if condition.frames is None:
                raise UserError("This model is a vocoder, so it needs a spectrogram: pass mel=CLIP.")
            hop = self.domain.hop
            known = isinstance(start, int) and isinstance(stop, int)  # or else this is a step, of one token
            count = int((stop - 1) // hop + 2 - start // hop) if known else 2
            index = start // hop + torch.arange(count, device=condition.frames.device)
            frames = condition.frames[:, index.clamp(max=condition.frames.shape[1] - 1)].to(self.dtype)
            spectral = self.frames((frames + 5) / 2.5)  # log-mel values of speech lie around -5
            bias = spectral if bias is None else spectral + bias
        return None if bias is None else bias.unflatten(-1, (self.config.layers, -1))

    def _upsampled(self, biases: Tensor, start: Position, time: int) -> Iterator[Tensor]:
        hop = self.domain.hop
        offset = start % hop
        share = (torch.arange(hop, device=biases.device, dtype=self.dtype) / hop).to(biases.dtype)[:, None]
        for bias in biases.unbind(2):
            if self.frames is None:
                yield bias
            elif time == 1:
                yield torch.lerp(bias[:, :1], bias[:, 1:], take(share, offset, dim=0))
            else:
                between = torch.addcmul(bias[:, :-1, None], bias.diff(dim=1)[:, :, None], share)
                yield between.flatten(1, 2)[:, offset : offset + time]

    def _trunk(self, inputs: Tensor, condition: Condition, ring: Tensor | None, start: Position) -> Tensor:
        batch, time = inputs.shape
        biases = self.frame_biases(condition, batch, start, start + time)
        x = self.embedding(self.levels(inputs))
        return self.stack(x, None if biases is None else self._upsampled(biases, start, time), ring, start)

    def read(self, inputs: Tensor, condition: Condition) -> Tensor:
        return self._trunk(inputs, condition, None, 0)

    def new_cache(self, batch: int, length: int, condition: Condition = UNCONDITIONAL) -> WaveNetCache:
        return WaveNetCache(condition=condition, ring=self.stack.new_ring(batch))

    def read_next(self, inputs: Tensor, cache: WaveNetCache) -> Tensor:
        unseen = max(0, inputs.shape[1] - self.receptive_field)  # a long prompt's beginning can't matter
        return self._trunk(inputs[:, unseen:], cache.condition, cache.ring, cache.position + unseen)[:, -1]

    @property
    def receptive_field(self) -> int:
        return self.stack.reach + 1

    def windows(self, span: int) -> tuple[int, int]:
        hop = self.domain.hop  # windows start on a frame
        overlap = -(-self.stack.reach // hop) * hop
        return -(-max(span, 2 * overlap) // hop) * hop, overlap
