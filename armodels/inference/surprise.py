"""One document's surprise, token by token, as HTML: shaded text, a heat map, or a curve along a waveform."""

import html
import math

import numpy as np
import torch
from torch import Tensor

from armodels.codecs.base import Codec
from armodels.files.embedding import audio_tag, image_tag
from armodels.files.plots import as_image, new_figure

TEXT_TOKENS = 1500
AUDIO_SECONDS = 6.0
DARKEST_BITS = 12


def show_surprise(codec: Codec, tokens: np.ndarray, nats: np.ndarray) -> str:
    shown = {"text": TEXT_TOKENS, "image": len(tokens)}.get(codec.kind) or int(AUDIO_SECONDS * codec.tokens_per_second)
    view = {"text": _text, "image": _image, "audio": _audio}[codec.kind]
    cut = f'<p class="note">The first {shown:,} of {len(tokens):,} tokens.</p>' * (shown < len(tokens))
    return view(codec, torch.tensor(tokens[:shown]).long(), nats[:shown] / math.log(2)) + cut


def _text(codec: Codec, tokens: Tensor, bits: np.ndarray) -> str:
    decoder, spans, owed = codec.decoder(), [], 0.0
    for token, cost in zip(tokens.split(1), bits.tolist(), strict=True):
        owed += cost  # a character spelt in bytes costs all of them
        if piece := decoder.push(token):
            shade = min(1.0, owed / DARKEST_BITS)
            spans.append(f'<span title="{owed:.1f} bits" style="--shade:{shade:.2f}">{html.escape(piece)}</span>')
            owed = 0.0
    return f"<pre>\n{''.join(spans)}</pre>"


def _image(codec: Codec, tokens: Tensor, bits: np.ndarray) -> str:
    assert codec.domain.grid is not None
    figure = new_figure(5, 2.2)
    left, right = figure.subplots(1, 2)
    left.imshow(codec.decode(tokens).permute(1, 2, 0).numpy(), cmap="gray", vmin=0, vmax=255)
    heat = right.imshow(
        bits.reshape(codec.domain.grid).mean(-1), cmap="inferno", vmin=0, vmax=math.log2(codec.domain.vocab) + 2
    )
    figure.colorbar(heat, label="bits a token")
    for axes in (left, right):
        axes.set_axis_off()
    return image_tag(as_image(figure), "The image, and a heat map of its surprise")


def _audio(codec: Codec, tokens: Tensor, bits: np.ndarray) -> str:
    waveform, rate = codec.decode(tokens), codec.sample_rate
    figure = new_figure(9, 2.6)
    above, below = figure.subplots(2, sharex=True)
    above.plot(np.arange(len(waveform)) / rate, waveform.numpy(), linewidth=0.4)
    starts = np.arange(0, len(bits), max(1, round(codec.tokens_per_second / 100)))  # means over 10 ms
    means = np.add.reduceat(bits, starts) / np.diff(starts, append=len(bits))
    below.fill_between(starts / codec.tokens_per_second, means, step="post", color="tab:orange", linewidth=0)
    below.set(xlabel="seconds", ylabel="bits a token")
    return image_tag(as_image(figure), "The waveform, over its surprise") + audio_tag(waveform, rate)
