"""Things to look at and listen to: a model's samples, reconstructions, and pictures of audio."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from armodels.codecs.base import Codec
from armodels.codecs.vq import VQCodec
from armodels.datasets.corpus import Corpus
from armodels.files.audio import write_audio
from armodels.files.image import grid
from armodels.files.plots import as_image, new_figure
from armodels.inference.model import Model
from armodels.inference.samples import Samples

CLIP_SECONDS = 3.0


@dataclass
class Media:
    samples: Samples | None = None
    html: str = ""
    pictures: dict[str, Image.Image] = field(default_factory=dict)
    clips: dict[str, Tensor] = field(default_factory=dict)
    rate: int = 0

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        if self.samples is not None:
            self.samples.save(folder)
        for name, picture in self.pictures.items():
            if name != "samples/images":  # saved with the samples
                picture.save(folder / f"{name.replace('/', '_')}.png")
        for name, clip in self.clips.items():
            if not name.startswith("samples/"):
                write_audio(folder / f"{name.replace('/', '_')}.wav", [clip], self.rate)


def make_media(model: Model, validation: Corpus, seed: int) -> Media:
    """`validation` is in the model's own tokens or, for a VQ-VAE, in its signal's."""
    codec = model.codec
    media = Media(rate=codec.sample_rate if codec.kind == "audio" else 0)
    if not model.generates:
        add_reconstructions(media, codec, validation)
        return media
    options: dict[str, Any] = {"n": 2, "length": 400}
    if codec.kind == "image":
        options = {"n": 40 if (codec.domain.length or 0) <= 1024 else 10}
    elif codec.domain.mels:
        frames = validation.spectrogram(0)[: int(CLIP_SECONDS * media.rate / codec.domain.hop)]
        options = {"mel": torch.tensor(frames.T)}
    elif codec.kind == "audio":
        options = {"n": 2, "seconds": CLIP_SECONDS}
    if codec.kind == "text" and model.network.has_cache:
        options["engine"] = "cached"  # so few tokens take less time than a kernel takes to compile
    if not model.network.has_cache:  # a full pass for each token
        options |= {"n": 4} if codec.kind == "image" else {"n": 1, "seconds": None, "length": 400}
    media.samples = samples = model.sample(seed=seed, **options)
    if codec.kind == "text":
        media.html = samples._repr_html_()
    elif codec.kind == "image":
        media.pictures["samples/images"] = samples.grid()
    else:
        media.clips["samples/audio"] = samples.values[0]
        media.pictures["samples/spectrogram"] = audio_picture(samples.values, media.rate)
    return media


def add_reconstructions(media: Media, codec: Codec, validation: Corpus) -> None:
    assert isinstance(codec, VQCodec)
    media.rate = codec.sample_rate if codec.kind == "audio" else 0
    count, longest = (32, None) if codec.kind == "image" else (1, int(CLIP_SECONDS * media.rate))
    chosen = range(0, len(validation), max(1, len(validation) // count))[:count]
    rows = [torch.tensor(validation[document][:longest]).long() for document in chosen]
    originals, copies = codec.signal.decode_rows(rows), codec.decode_rows(codec.compress(rows))
    if codec.kind == "image":
        pairs = torch.stack([image for pair in zip(originals, copies, strict=True) for image in pair])
        media.pictures["reconstructions/images"] = grid(pairs.permute(0, 2, 3, 1).numpy(), 8)
    else:
        media.clips |= {"reconstructions/original": originals[0], "reconstructions/audio": copies[0]}
        media.pictures["reconstructions/spectrogram"] = audio_picture([originals[0], copies[0]], media.rate)


def audio_picture(clips: Sequence[Tensor], rate: int) -> Image.Image:
    """Each clip's waveform over its spectrogram."""
    figure = new_figure(5 * len(clips), 4)
    axes = figure.subplots(2, len(clips), sharex="col", sharey="row", squeeze=False, height_ratios=(1, 2))
    window = torch.hann_window(max(32, rate // 32))
    for clip, (above, below) in zip(clips, axes.T, strict=True):
        above.plot(torch.arange(len(clip)) / rate, clip, linewidth=0.4)
        spectrum = torch.stft(clip, len(window), window=window, pad_mode="constant", return_complex=True)
        decibels = 20 * (spectrum.abs() / window.sum()).clamp(min=1e-6).log10()
        extent = (0, len(clip) / rate, 0, rate / 2)
        below.imshow(decibels.numpy(), origin="lower", aspect="auto", extent=extent, vmin=-90, vmax=-10, cmap="magma")
        below.set_xlabel("seconds")
    axes[1, 0].set_ylabel("Hz")
    return as_image(figure)
