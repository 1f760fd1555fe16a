"""Our own rates, through `model.sample` at the default 16 bits."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import Mock

import torch

from armodels import Model
from armodels.codecs.base import Codec
from armodels.codecs.vocabulary import characters, own_codec
from benchmarks.gpu_rows.shapes import GUIDANCE, LABELS, REAL, SMOKE, Figures, Shapes, rate, shapes_for
from benchmarks.sampling.measure import random_model

ENGINES = ("fused", "cached")
LLAMA = {"qk_norm": False, "context": 1024}


def placed(shapes: Shapes, name: str, options: dict[str, Any], codec: Codec, labels: int = 0) -> Model:
    model = random_model(name, options, codec, labels)
    model.network.to(shapes.device)
    return model


def text_model(shapes: Shapes, size: str = "124M") -> Model:
    options, vocab = shapes.transformers[size]
    codec = replace(own_codec(characters([], 257), packed=False), vocab=vocab)
    return placed(shapes, "transformer", options | LLAMA | {"tie_embeddings": size == "124M"}, codec)


def audio_model(shapes: Shapes) -> Model:
    try:
        import_module("soundfile")
    except (ImportError, OSError):  # the codec imports it for reading files, and none is read here
        sys.modules["soundfile"] = Mock()
    from armodels.codecs.audio import AudioCodec

    return placed(shapes, "wavenet", shapes.wavenet, AudioCodec(16_000))


def image_model(shapes: Shapes) -> Model:
    from armodels.codecs.image import ImageCodec

    return placed(shapes, "pixelcnn", shapes.pixelcnn, ImageCodec(shapes.side, shapes.side, 1))


MODELS = {"Transformer": text_model, "WaveNet": audio_model, "PixelCNN": image_model}


def sampling_rate(model: Model, amount: float, **options: Any) -> float:
    """A model must not stop early, or it would be credited with tokens that it never drew."""

    def work() -> None:
        assert set(model.sample(**options).reasons) == {"length"}

    return rate(work, amount)


def wavenet(arguments: Namespace) -> Figures:
    shapes = shapes_for(arguments)
    model = audio_model(shapes)
    for engine in ENGINES:
        length = shapes.samples // (2 if engine == "fused" else 40)
        for name, streams in (("1 stream", 1), ("each of 1,024 streams", shapes.streams)):
            yield f"WaveNet, {name}, {engine}", sampling_rate(model, length, n=streams, length=length, engine=engine)


def pixelcnn(arguments: Namespace) -> Figures:
    """Images a second."""
    shapes = shapes_for(arguments)
    model = image_model(shapes)
    for engine in ENGINES:
        yield f"PixelCNN, 64 images, {engine}", sampling_rate(model, shapes.batch, n=shapes.batch, engine=engine)


def transformer(arguments: Namespace) -> Figures:
    shapes = shapes_for(arguments)
    for size in shapes.transformers:
        model = text_model(shapes, size)
        for engine in ENGINES:
            for name, rows in (("1", 1), ("64", shapes.batch))[: 2 if size == "124M" else 1]:
                found = sampling_rate(model, rows * shapes.tokens, n=rows, length=shapes.tokens, engine=engine)
                yield f"Transformer {size}, batch {name}, {engine}", found


def codes(arguments: Namespace) -> Figures:
    """Images a second. Ours are also decoded, by a small VQ-VAE, and LlamaGen's are not."""
    from armodels.codecs.image import ImageCodec
    from armodels.codecs.vq import VQCodec
    from armodels.models.vqvae import VQVAEConfig

    shapes = shapes_for(arguments)
    side = 4 * shapes.code_side
    codec = VQCodec.untrained(ImageCodec(side, side, 3), VQVAEConfig(codes=shapes.codes, factor=4))
    codec.autoencoder.to(shapes.device)
    model = placed(shapes, "transformer", shapes.transformers["124M"][0], codec, LABELS)
    for engine in ENGINES:
        yield (
            f"VQ Transformer, 8 guided images, {engine}",
            sampling_rate(model, 8, n=8, guidance=GUIDANCE, engine=engine),
        )


def training_step(arguments: Namespace) -> Figures:
    """Eager, under bf16, with fused AdamW."""
    shapes = shapes_for(arguments)
    sizes = {
        "Transformer": (16, 4 * shapes.tokens),
        "WaveNet": (8, shapes.samples // 2),
        "PixelCNN": (64, shapes.side**2),
    }
    for name, (rows, length) in sizes.items():
        network = MODELS[name](shapes).network.train()
        optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
        tokens = torch.randint(network.domain.vocab, (rows, length), device=shapes.device)
        yield f"Training step, {name}", rate(partial(_descend, network, optimizer, tokens), tokens.numel(), rounds=5)


def _descend(network: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = -network.log_prob(tokens).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def first_call(arguments: Namespace) -> Figures:
    """Seconds for a new process's first `sample`, with Triton's disk cache empty and then full."""
    command = [sys.executable, "-m", __name__, "smoke" if arguments.smoke else "real"]
    for name in MODELS:
        with TemporaryDirectory() as cache:
            for state in ("compiling", "compiled on disk"):
                printed = subprocess.check_output(
                    [*command, name], env=os.environ | {"TRITON_CACHE_DIR": cache}, cwd=Path(__file__).parents[2]
                )
                yield f"First call, {name}, {state}", float(printed)


if __name__ == "__main__":
    first = MODELS[sys.argv[2]](SMOKE if sys.argv[1] == "smoke" else REAL)
    began = time.perf_counter()
    first.sample(length=8, engine="fused")
    print(time.perf_counter() - began)
