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
from armodels.inference.scoring import batches, total_nats

Figures = dict[str, Any]


def unit(codec: Codec, generates: bool = True) -> str:
    """The name of the figure that people quote for this kind of model."""
    if not generates:
        return "psnr"
    if isinstance(codec, VQCodec):
        return "bits_per_code"  # of the codes, which is no likelihood of the pixels or samples
    return {"text": "bits_per_byte", "image": "bits_per_dim", "audio": "bits_per_sample"}[codec.kind]


def text_bytes(codec: Codec, tokens: np.ndarray) -> int:
    sizes = getattr(codec, "piece_sizes", None)
    blocks = (tokens[first : first + (1 << 22)] for first in range(0, len(tokens), 1 << 22))
    return 0 if sizes is None else sum(int(sizes[block].sum()) for block in blocks)


def likelihood_sums(
    network: Network, codec: Codec, corpus: Corpus, pieces: np.ndarray, batch_size: int | None = None
) -> Tensor:
    """Nats, tokens and bytes of `pieces`. These add over ranks."""
    nats = total_nats(network, corpus, batches(pieces, network.device, batch_size))
    size = 0
    if codec.kind == "text" and len(pieces):
        counted = [corpus[piece[DOCUMENT]][piece[FIRST] : piece[STOP]] for piece in pieces]
        size = text_bytes(codec, np.concatenate(counted))
    return torch.tensor([nats, counted_tokens(pieces), size], dtype=torch.float64)


def likelihood_figures(nats: float, tokens: float, size: float, codec: Codec) -> Figures:
    """`size` is the bytes of text that the tokens stand for."""
    mean = nats / tokens
    figures = {"nats_per_token": mean, "bits_per_token": mean / math.log(2), "tokens": round(tokens)}
    if codec.kind == "text":
        perplexity = math.exp(mean) if mean < 700 else math.inf
        return figures | {
            "perplexity": perplexity,
            "bits_per_byte": nats / math.log(2) / max(size, 1),
            "bytes": round(size),
        }
    figures[unit(codec)] = figures["bits_per_token"]
    if codec.domain.values == "pixels":
        figures["nats_per_image"] = mean * (codec.domain.length or 0)
    return figures


def reconstruction_sums(codec: VQCodec, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, Tensor]:
    """Each row's mean squared error; and sums that add over ranks: squared error, values, and each code's uses."""
    squares, uses = [], torch.zeros(codec.domain.vocab, dtype=torch.float64)
    for first in range(0, len(rows), 256):
        originals = [torch.from_numpy(row.astype(np.int64)) for row in rows[first : first + 256]]
        codes = codec.compress(originals)
        for original, copy in zip(originals, codec.expand(codes), strict=True):
            ours, theirs = codec.signal.to_signal(torch.stack([copy[: len(original)], original]))
            squares.append((ours - theirs).double().square().sum().item() / 4)  # signals span 2, and the peak is 1
        uses += torch.cat(codes).bincount(minlength=codec.domain.vocab)
    sizes = np.array([len(row) for row in rows])
    totals = torch.tensor([sum(squares), sizes.sum()], dtype=torch.float64)
    return np.array(squares) / np.maximum(sizes, 1), torch.cat([totals, uses])


def psnr(mse: float) -> float:
    return -10 * math.log10(mse) if mse else math.inf


def reconstruction_figures(sums: Tensor) -> Figures:
    mse = (sums[0] / sums[1]).item()
    shares = sums[2:] / sums[2:].sum()
    return {
        "mse": mse,
        "psnr": psnr(mse),
        "codes_used": (shares > 0).double().mean().item(),
        "code_perplexity": torch.special.entr(shares).sum().exp().item(),
    }


def _likelihood_line(figures: Figures) -> str:
    name = next(name for name in figures if name.startswith("bits_per_") and name != "bits_per_token")
    error = "" if figures.get("standard_error") is None else f" ± {figures['standard_error']:.4f}"
    parts = [f"{figures[name]:.4f} {name.replace('_per_', '/')}", f"{figures['nats_per_token']:.4f}{error} nats/token"]
    if "perplexity" in figures:
        parts.append(f"perplexity {figures['perplexity']:.2f}")
    if "nats_per_image" in figures:
        parts.append(f"{figures['nats_per_image']:.2f} nats/image")
    return ", ".join(parts)


def _reconstruction_line(figures: Figures) -> str:
    return (
        f"PSNR {figures['psnr']:.2f} dB, {figures['codes_used']:.0%} of codes in use, "
        f"code perplexity {figures['code_perplexity']:.0f}"
    )


def describe(figures: Figures) -> str:
    """The headline, for a terminal."""
    if "nats_per_token" not in figures:
        return _reconstruction_line(figures)
    line = _likelihood_line(figures)
    line += ", without labels" * figures.get("without_labels", False)
    if figures["conditional"]:
        line += f", conditional on the {' and the '.join(figures['conditioned_on'])}"
    return line + (f"; {_reconstruction_line(figures['reconstruction'])}" if "reconstruction" in figures else "")


def table(figures: Figures) -> list[tuple[str, str]]:
    """The headline and how it was arrived at."""
    rows = [("Held out" if figures["split"] != "all" else "Score", describe(figures))]
    if "baseline" in figures:
        rows.append(("Baseline", f"{_likelihood_line(figures['baseline'])}, by an {figures['baseline']['name']}"))
    tokens = f"{figures['tokens']:,} tokens, each once, in " if "tokens" in figures else ""
    rows.append(("Counted", f"{tokens}{figures['documents']:,} document{'s' * (figures['documents'] != 1)}"))
    if figures.get("standard_error") is not None:
        rows.append(("±", f"one standard error, over {figures['standard_error_over']}"))
    if "windows" in figures:
        windows = "{length:,} tokens, each starting with the last {overlap:,} of the one before"
        rows.append(("Windows", windows.format(**figures["windows"])))
    return rows + [("Left out", problem) for problem in figures.get("left_out", ())]
