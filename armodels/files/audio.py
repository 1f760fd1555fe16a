"""Audio files. In memory a clip is mono float32, within -1..1."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import torch
from torch import Tensor

from armodels.core.errors import UserError

SUFFIXES = {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64"}
UNSUPPORTED = {".m4a", ".aac", ".wma"}  # audio all the same, so these are reported rather than passed over
MOST_HOURS = 12
BLOCK = 1 << 20


def open_audio(path: Path) -> soundfile.SoundFile:
    try:
        file = soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path)
    except soundfile.LibsndfileError as error:
        cause = error.error_string if path.exists() else "No such file."
        raise UserError(f"{path} can't be read as audio: {cause}") from None
    if file.frames > MOST_HOURS * 3600 * file.samplerate:
        file.close()
        raise UserError(f"{path} is longer than {MOST_HOURS} hours, or doesn't state its length. Cut it into parts.")
    return file


def read_audio(path: Path, rate: int) -> Tensor:
    """The clip at `rate`, its channels averaged. A float file that peaks above 1 is scaled down, not clipped."""
    peak = 1.0

    def blocks(file: soundfile.SoundFile, size: int) -> Iterator[Tensor]:
        nonlocal peak
        while len(block := file.read(size, dtype="float32", always_2d=True).mean(1)):
            if not np.isfinite(block).all():
                raise UserError(f"{path} holds NaN or infinite samples.")
            peak = max(peak, float(np.abs(block).max()))
            yield torch.from_numpy(block)

    with open_audio(path) as file:
        # The filter has a weight for each pair of phases, so a rate like 11,127 Hz is matched to a millionth instead.
        ratio = Fraction(rate, file.samplerate).limit_denominator(2000)
        waveform, filled = torch.empty(math.ceil(file.frames * ratio)), 0
        try:
            for part in _resampled(blocks(file, BLOCK // ratio.denominator * ratio.denominator), ratio):
                waveform[filled : filled + len(part)] = part
                filled += len(part)
        except soundfile.LibsndfileError as error:
            raise UserError(f"{path} is damaged: {error.error_string}") from None
    return waveform[:filled].div_(peak).clamp_(-1, 1)


def _resampled(blocks: Iterator[Tensor], ratio: Fraction) -> Iterator[Tensor]:
    """Each block is filtered with the edges of its neighbours, so the result is that of the whole clip."""
    if ratio == 1:
        yield from blocks
        return
    down, up = ratio.denominator, ratio.numerator
    resample, margin = _resampler(down, up), -(-4096 // down) * down
    before = torch.zeros(0)
    for block, after in pairwise(chain(blocks, [torch.zeros(0)])):
        skipped = len(before) // down * up
        yield resample(torch.cat([before, block, after[:margin]]))[skipped : skipped + math.ceil(len(block) * ratio)]
        before = block[-margin:]


@lru_cache(maxsize=8)
def _resampler(down: int, up: int) -> Callable[[Tensor], Tensor]:
    from torchaudio.transforms import Resample

    return Resample(down, up, lowpass_filter_width=16)


def as_waveform(samples: np.ndarray | Tensor) -> Tensor:
    waveform = torch.as_tensor(samples).detach().cpu()
    if waveform.ndim != 1 or not waveform.is_floating_point():
        raise UserError(f"A waveform is one axis of floats, not {waveform.dtype} of shape {tuple(waveform.shape)}.")
    peak = torch.linalg.vector_norm(waveform, math.inf).item() if len(waveform) else 0
    if not math.isfinite(peak):
        raise UserError("The waveform holds NaN or infinite samples.")
    return (waveform / peak if peak > 1 else waveform).float()


def write_audio(target: Path | BinaryIO, pieces: Iterable[Tensor], rate: int) -> None:
    """A 16-bit WAV, written as the pieces arrive."""
    with soundfile.SoundFile(target, "w", rate, 1, "PCM_16", format="WAV") as file:
        for piece in pieces:
            file.write((piece * 32768).round().clamp(-32768, 32767).short().numpy())
