"""PixelCNN against its own full pass and pytorch-generative; the VQ Transformer against LlamaGen."""

import copy
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from armodels.codecs.image import ImageCodec
from armodels.codecs.vq import VQCodec
from armodels.models.vqvae import VQVAEConfig
from benchmarks.generative import gated_pixelcnn
from benchmarks.sampling.measure import Contender, Row, among, race, random_model

PIXELCNN = {"layers": 10, "width": 128, "skip_width": 128}
GUIDANCE = 2.0


def pixelcnn(_: Namespace) -> Iterator[Row]:
    for name, codec in (("28x28 grey", ImageCodec(28, 28, 1)), ("32x32 RGB", ImageCodec(32, 32, 3))):
        model = random_model("pixelcnn", PIXELCNN, codec)
        for batch in (1, 64):
            tokens = torch.randint(256, (batch, codec.rows * codec.columns * codec.channels))
            full_pass = torch.inference_mode()(partial(model.network, tokens))
            rates = race({"ours": partial(model.sample, n=batch), "fp32": full_pass}, 1, 5 if batch == 1 else 2)
            ours = rates.pop("ours")
            yield Row(f"PixelCNN 10 x 128, {name}, batch {batch}", "s", ours, "one full pass", rates, 0.5)


def generative_settings(checkout: Path) -> dict[str, tuple[Any, torch.dtype]]:
    peer = gated_pixelcnn(checkout)(n_gated=10, gated_channels=128).eval()
    peer(torch.zeros(1, 1, 28, 28))  # it learns its image size from its first input
    layouts = {"": torch.contiguous_format, ", channels last": torch.channels_last}
    return {
        f"{name}{suffix}": (copy.deepcopy(peer).to(dtype=dtype, memory_format=layout), dtype)
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        for suffix, layout in layouts.items()
    }


def generative(arguments: Namespace) -> Iterator[Row]:
    if arguments.pytorch_generative is None:
        raise FileNotFoundError("it needs --pytorch-generative CHECKOUT")
    settings = generative_settings(arguments.pytorch_generative)
    blanks = {name: torch.full((1, 1, 28, 28), -1, dtype=dtype) for name, (_, dtype) in settings.items()}
    with torch.inference_mode():  # an image is 784 passes, so one pass finds the fastest setting
        passes = race({name: partial(peer, blanks[name]) for name, (peer, _) in settings.items()}, 1)
    best = max(passes, key=passes.__getitem__)
    theirs = race({best: partial(settings[best][0].sample, conditioned_on=blanks[best])}, 1, rounds=1, warm=False)
    ours = race({"ours": random_model("pixelcnn", PIXELCNN, ImageCodec(28, 28, 1)).sample}, 1, rounds=5)["ours"]
    notes = {f"passes/s, {name}": rate for name, rate in passes.items()}
    yield Row("PixelCNN 10 x 128, 28x28 grey, batch 1", "s", ours, "pytorch-generative", theirs, 500, notes)


def llamagen_sampler(options: dict[str, int], codec: VQCodec, images: int, dtype: torch.dtype) -> Contender:
    """LlamaGen's Transformer and sampler. It gets our decoder, since its own is far larger."""
    gpt, generate = (import_module(f"autoregressive.models.{name}") for name in ("gpt", "generate"))
    sizes = {"dim": options["width"], "n_layer": options["layers"], "n_head": options["heads"]}
    domain = codec.domain
    peer = gpt.Transformer(gpt.ModelArgs(vocab_size=domain.vocab, block_size=domain.length, **sizes)).to(dtype).eval()

    def run() -> None:
        with warnings.catch_warnings(action="ignore"):
            codes = generate.generate(peer, torch.arange(images), domain.length, cfg_scale=GUIDANCE, top_k=0)
        codec.decode_rows(list(codes.long()))

    return run


def llamagen(arguments: Namespace) -> Iterator[Row]:
    if arguments.llamagen is None:
        raise FileNotFoundError("it needs --llamagen CHECKOUT")
    sys.path.append(str(arguments.llamagen))
    cases = (
        ("11M, 8 images of 64 codes", {"layers": 6, "width": 384, "heads": 6}, 32, 512, 8),
        ("111M, one image of 256 codes", {"layers": 12, "width": 768, "heads": 12}, 64, 16384, 1),
    )
    for name, options, side, codes, images in cases:
        codec = VQCodec.untrained(ImageCodec(side, side, 3), VQVAEConfig(codes=codes, layers=3, width=128))
        model = random_model("transformer", options, codec, labels=1000)
        contenders: dict[str, Contender] = {"ours": partial(model.sample, n=images, guidance=GUIDANCE)}
        contenders["ours"]()
        for setting, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            contenders[f"peer {setting}"] = llamagen_sampler(options, codec, images, dtype)
        rates = race(contenders, 1, rounds=2, warm=False)
        yield Row(f"Guided VQ Transformer, {name}", "s", rates["ours"], "LlamaGen", among(rates, "peer"), 4)
