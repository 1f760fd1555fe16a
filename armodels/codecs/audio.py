"""Audio samples as tokens: 8-bit mu-law or 16-bit linear. Also the spectrogram that conditions a vocoder."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.functional import melscale_fbanks, mu_law_decoding, mu_law_encoding

from armodels.codecs.base import Codec, Decoder, Kind
from armodels.core.domain import Domain
from armodels.core.errors import UserError
from armodels.files.audio import as_waveform, read_audio

MEL_FLOOR = 1e-5


@dataclass(frozen=True)
class AudioCodec(Codec):
    name = "audio"
    rate: int
    bits: Literal[8, 16] = 8
    mels: int = 0
    """Bands of the conditioning spectrogram, or 0 for none."""
    hop: int = 1

    @property
    def kind(self) -> Kind:
        return "audio"

    @property
    def domain(self) -> Domain:
        return Domain(1 << self.bits, "mu_law" if self.bits == 8 else "linear", mels=self.mels, hop=self.hop)

    @property
    def sample_rate(self) -> int:
        return self.rate

    def describe(self) -> str:
        mel = f", conditioned on {self.mels} mel bands every {self.hop} samples" if self.mels else ""
        return f"mono audio at {self.rate:,} Hz, {'8-bit mu-law' if self.bits == 8 else '16-bit linear'}{mel}"

    def waveform(self, value: Any) -> Tensor:
        if isinstance(value, str | Path):
            return read_audio(Path(value), self.rate)
        if not isinstance(value, np.ndarray | Tensor):
            raise UserError(f"This model reads audio, not {type(value).__name__}.")
        return as_waveform(value)

    def encode(self, value: Any) -> Tensor:
        return self.from_signal(self.waveform(value)[None, None, None])[0]

    def decode(self, tokens: Tensor) -> Tensor:
        return self._levels.to(tokens.device).index_select(0, tokens.long())

    @cached_property
    def _levels(self) -> Tensor:
        return self.to_signal(torch.arange(1 << self.bits)[None]).flatten()

    def decoder(self) -> Decoder:
        return SampleDecoder(self)

    def to_signal(self, tokens: Tensor) -> Tensor:
        """(batch, length) tokens as (batch, 1, 1, length) in -1..1."""
        return (mu_law_decoding(tokens, 256) if self.bits == 8 else tokens / 32768 - 1)[:, None, None]

    def from_signal(self, signal: Tensor) -> Tensor:
        samples = signal[:, 0, 0].clamp(-1, 1)
        return (
            mu_law_encoding(samples, 256)
            if self.bits == 8
            else ((samples * 32768).round().long() + 32768).clamp(max=65535)
        )

    @cached_property
    def _filters(self) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # its warning about empty bands is the error below
            filters = melscale_fbanks(2 * self.hop + 1, 0, self.rate / 2, self.mels, self.rate, "slaney", "slaney")
        if not filters.any(0).all():
            raise UserError(
                f"data.mels={self.mels} is too many bands for data.hop={self.hop}. Lower one or raise the other."
            )
        return filters

    def spectrogram(self, waveform: Tensor) -> Tensor:
        """(frames, mels) natural logs of mel magnitudes. Frame f is a Hann window of 4 hops, centred on f x hop."""
        window, hop = torch.hann_window(4 * self.hop), self.hop
        frames = F.pad(waveform, (2 * hop, 2 * hop)).unfold(0, len(window), hop)
        mels = [torch.fft.rfft(block * window).abs() @ self._filters for block in frames.split(4096)]
        return torch.cat(mels).clamp_(min=MEL_FLOOR).log_()

    def frames(self, value: Any) -> tuple[Tensor, int]:
        """The spectrogram of a clip, or one given as a (mels, frames) array or `.npy` file; and its sample count."""
        if isinstance(value, str | Path) and Path(value).suffix.lower() == ".npy":
            try:
                value = np.asarray(np.load(value), np.float32)
            except (OSError, ValueError, EOFError) as error:
                raise UserError(f"{value} can't be read as a spectrogram: {error}") from None
        if not isinstance(value, np.ndarray | Tensor) or value.ndim == 1:
            waveform = self.waveform(value)
            if not len(waveform):
                raise UserError("The clip to resynthesise is empty.")
            return self.spectrogram(waveform), len(waveform)
        frames = torch.as_tensor(value).float().cpu()
        frames = frames[0] if frames.ndim == 3 and len(frames) == 1 else frames
        if frames.ndim != 2 or self.mels not in frames.shape or not frames.numel() or not frames.isfinite().all():
            raise UserError(
                f"A spectrogram must be ({self.mels}, frames) finite numbers. This is {tuple(frames.shape)}."
            )
        frames = frames.T if len(frames) == self.mels else frames
        return frames, len(frames) * self.hop


class SampleDecoder(Decoder):
    def __init__(self, codec: AudioCodec) -> None:
        self.codec = codec

    def push(self, tokens: Tensor, final: bool = False) -> Tensor:
        return self.codec.decode(tokens)
