"""Held-out figures, in each field's own unit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armodels.codecs.base import Codec
from armodels.codecs.vq import VQCodec
from armodels.core.network import Network
from armodels.datasets.corpus import Corpus
from armodels.datasets.pieces import DOCUMENT, FIRST, STOP, counted_tokens
from armodels.inference.scoring import batches, document_nats

Figures = dict[str, Any]


def unit(codec: Codec, generates: bool = True) -> str:
    """The name of the figure that people quote for this kind of model."""
    if not generates:
        return "psnr"
    if isinstance(codec, VQCodec):
        return "bits_per_code"  # of the codes, which is no likelihood of the pixels or samples
    return {"text": "bits_per_byte", "image": "bits_per_dim", "audio": "bits_per_sample"}[codec.kind]


def text_bytes(codec: Codec, tokens: np.ndarray) -> int:
    sizes = np.array([len(piece) for piece in getattr(codec, "pieces", ())])
    return int(np.bincount(tokens, minlength=len(sizes)) @ sizes) if len(sizes) else 0


def likelihood_sums(
    network: Network, codec: Codec, corpus: Corpus, pieces: np.ndarray, batch_size: int | None = None
) -> Tensor:
    """Nats, tokens and bytes of `pieces`. These add over ranks."""
    nats = document_nats(network, corpus, batches(pieces, network.device, batch_size)).sum().item()
    size = 0
    if codec.kind == "text" and len(pieces):
        counted = [corpus[piece[DOCUMENT]][piece[FIRST] : piece[STOP]] for piece in pieces]
        size = text_bytes(codec, np.concatenate(counted))
    return torch.tensor([nats, counted_tokens(pieces), size], dtype=torch.float64)


def likelihood_figures(sums: Tensor, codec: Codec) -> Figures:
    nats, tokens, size = sums.tolist()
    mean = nats / tokens
    figures = {"nats_per_token": mean, "bits_per_token": mean / math.log(2), "tokens": round(tokens)}
    if codec.kind == "text":
        perplexity = math.exp(mean) if mean < 700 else math.inf
        return figures | {"perplexity": perplexity, "bits_per_byte": nats / math.log(2) / max(size, 1)}
    figures[unit(codec)] = figures["bits_per_token"]
    if codec.domain.values == "pixels":
        figures["nats_per_image"] = mean * (codec.domain.length or 0)
    return figures


def reconstruction_sums(codec: VQCodec, rows: Sequence[np.ndarray]) -> Tensor:
    """Squared error, values, and then how often each code is used, over rows of pixels or samples."""
    sums = torch.zeros(2 + codec.domain.vocab, dtype=torch.float64)
    for first in range(0, len(rows), 256):
        originals = [torch.from_numpy(row.astype(np.int64)) for row in rows[first : first + 256]]
        codes = codec.compress(originals)
        copies = [copy[: len(original)] for copy, original in zip(codec.expand(codes), originals, strict=True)]
        join = torch.stack if codec.kind == "image" else lambda parts: torch.cat(parts)[None]
        error = codec.signal.to_signal(join(copies)) - codec.signal.to_signal(join(originals))
        sums[:2] += torch.tensor([error.double().square().sum(), error.numel()])
        sums[2:] += torch.cat(codes).bincount(minlength=codec.domain.vocab)
    return sums


def reconstruction_figures(sums: Tensor) -> Figures:
    mse = (sums[0] / sums[1] / 4).item()  # signals span -1..1, and the peak is 1
    shares = sums[2:] / sums[2:].sum()
    return {
        "mse": mse,
        "psnr": -10 * math.log10(mse) if mse else math.inf,
        "codes_used": (shares > 0).double().mean().item(),
        "code_perplexity": torch.special.entr(shares).sum().exp().item(),
    }


def describe(figures: Figures) -> str:
    """One line for a terminal."""
    if "nats_per_token" not in figures:
        return (
            f"PSNR {figures['psnr']:.2f} dB, {figures['codes_used']:.0%} of codes in use, "
            f"code perplexity {figures['code_perplexity']:.0f}"
        )
    name = next(name for name in figures if name.startswith("bits_per_") and name != "bits_per_token")
    parts = [f"{figures[name]:.4f} {name.replace('_per_', '/')}", f"{figures['nats_per_token']:.4f} nats/token"]
    if "perplexity" in figures:
        parts.append(f"perplexity {figures['perplexity']:.2f}")
    if "nats_per_image" in figures:
        parts.append(f"{figures['nats_per_image']:.2f} nats/image")
    line = f"{', '.join(parts)}, over {figures['tokens']:,} tokens"
    if figures.get("conditional"):
        line += f", conditional on the {' and the '.join(figures['conditioned_on'])}"
    return line + (f"; reconstruction {describe(figures['reconstruction'])}" if "reconstruction" in figures else "")
