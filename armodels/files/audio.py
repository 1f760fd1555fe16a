"""Audio files. In memory a clip is mono float32, within -1..1."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import torch
from torch import Tensor

from armodels.core.errors import UserError

SUFFIXES = {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64"}
UNSUPPORTED = {".m4a", ".aac", ".wma"}  # audio all the same, so these are reported rather than passed over


def open_audio(path: Path) -> soundfile.SoundFile:
    try:
        return soundfile.SoundFile(path)
    except soundfile.LibsndfileError as error:
        cause = error.error_string if path.exists() else "No such file."
        raise UserError(f"{path} can't be read as audio: {cause}") from None


def read_audio(path: Path, rate: int) -> Tensor:
    """The clip at `rate`, its channels averaged. A float file that peaks above 1 is scaled down, not clipped."""
    with open_audio(path) as file:
        blocks = []
        try:
            while len(block := file.read(1 << 20, dtype="float32", always_2d=True)):
                blocks.append(block.mean(1))
        except soundfile.LibsndfileError as error:
            raise UserError(f"{path} is damaged: {error.error_string}") from None
    waveform = as_waveform(np.concatenate(blocks) if blocks else np.zeros(0, np.float32), str(path))
    if file.samplerate == rate or not len(waveform):
        return waveform
    from torchaudio.functional import resample

    return resample(waveform, file.samplerate, rate, lowpass_filter_width=16).clamp(-1, 1)


def as_waveform(samples: np.ndarray | Tensor, name: str = "The waveform") -> Tensor:
    waveform = torch.as_tensor(samples).cpu()
    if waveform.ndim != 1 or not waveform.is_floating_point():
        raise UserError(f"{name} must be one axis of floats, not {waveform.dtype} of shape {tuple(waveform.shape)}.")
    if not waveform.isfinite().all():
        raise UserError(f"{name} holds NaN or infinite samples.")
    return waveform.float() / waveform.abs().max().clamp(min=1).float() if len(waveform) else waveform.float()


def write_audio(target: Path | BinaryIO, pieces: Iterable[Tensor], rate: int) -> None:
    """A 16-bit WAV, written as the pieces arrive."""
    with soundfile.SoundFile(target, "w", rate, 1, "PCM_16", format="WAV") as file:
        for piece in pieces:
            file.write((piece * 32768).round().clamp(-32768, 32767).short().numpy())
