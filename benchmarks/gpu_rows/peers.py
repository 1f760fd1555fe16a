"""The peers, with random weights of our sizes, in bf16 where they take it."""

import sys
import types
from argparse import Namespace
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from benchmarks.generative import gated_pixelcnn
from benchmarks.gpu_rows.shapes import GUIDANCE, LABELS, Figures, rate, shapes_for

VOCODER_SAMPLES = 200  # its cost for each is constant


def checkout(arguments: Namespace, name: str) -> Path:
    if (path := getattr(arguments, name)) is None:
        sys.exit(f"it needs --{name.replace('_', '-')} CHECKOUT")
    return path


@torch.no_grad()
def vocoder(arguments: Namespace) -> Figures:
    np.int = int  # it predates NumPy 1.24
    from wavenet_vocoder import WaveNet

    shapes = shapes_for(arguments)
    layers, width, skip_width = (shapes.wavenet[name] for name in ("layers", "width", "skip_width"))
    sizes = {"residual_channels": width, "gate_channels": 2 * width, "skip_out_channels": skip_width}
    peer = WaveNet(out_channels=256, layers=layers, stacks=3, kernel_size=2, dropout=0.0, **sizes)
    peer.eval().to(shapes.device).make_generation_fast_()
    yield "wavenet-vocoder: fp32", rate(partial(peer.incremental_forward, T=VOCODER_SAMPLES), VOCODER_SAMPLES, rounds=2)


@torch.no_grad()
def generative(arguments: Namespace) -> Figures:
    """Images a second, at the setting whose one pass is fastest."""
    shapes, kind = shapes_for(arguments), gated_pixelcnn(checkout(arguments, "pytorch_generative"))
    settings = []
    for layout in (torch.contiguous_format, torch.channels_last):
        peer = kind(n_gated=shapes.pixelcnn["layers"], gated_channels=shapes.pixelcnn["width"]).eval()
        peer.to(shapes.device, torch.bfloat16, memory_format=layout)
        blank = torch.full((shapes.batch, 1, shapes.side, shapes.side), -1, dtype=torch.bfloat16, device=shapes.device)
        settings.append((rate(partial(peer, blank), 1), layout, partial(peer.sample, conditioned_on=blank)))
    _, layout, sample = max(settings, key=lambda setting: setting[0])
    yield f"pytorch-generative: bf16, {layout}", rate(sample, shapes.batch, rounds=1, warm=False)


@torch.no_grad()
def llamagen(arguments: Namespace) -> Figures:
    """Images' codes a second."""
    sys.path.append(str(checkout(arguments, "llamagen")))
    gpt, generate = (import_module(f"autoregressive.models.{name}") for name in ("gpt", "generate"))
    shapes = shapes_for(arguments)
    options, length = shapes.transformers["124M"][0], shapes.code_side**2
    sizes = {"dim": options["width"], "n_layer": options["layers"], "n_head": options["heads"]}
    peer = gpt.Transformer(gpt.ModelArgs(vocab_size=shapes.codes, block_size=length, num_classes=LABELS, **sizes))
    peer.to(shapes.device, torch.bfloat16).eval()
    labels = torch.arange(8, device=shapes.device)
    yield "LlamaGen: bf16", rate(partial(generate.generate, peer, labels, length, cfg_scale=GUIDANCE), 8, rounds=1)


def gpt_fast(size: str, batched: bool, arguments: Namespace) -> Figures:
    """As its own `--compile` runs it."""
    sys.path.insert(0, str(checkout(arguments, "gpt_fast")))
    # Its tokenizers need packages that random weights don't.
    sys.modules["tokenizer"] = types.SimpleNamespace(get_tokenizer=None)
    model, generate, shapes = import_module("model"), import_module("generate"), shapes_for(arguments)
    (options, vocab), rows = shapes.transformers[size], shapes.batch if batched else 1
    sizes = {"dim": options["width"], "n_layer": options["layers"], "n_head": options["heads"]}
    with torch.device(shapes.device):
        config = model.ModelArgs(1024, vocab, intermediate_size=options["hidden"], **sizes)
        peer, prompt = model.Transformer(config).bfloat16().eval(), torch.zeros(1, dtype=torch.int)
    if not arguments.smoke:
        generate.decode_one_token = torch.compile(generate.decode_one_token, mode="reduce-overhead", fullgraph=True)
    work = partial(generate.generate, peer, prompt, shapes.tokens, rows, interactive=False, draft_model=None)
    yield f"gpt-fast {size}, batch {64 if batched else 1}: bf16", rate(work, rows * shapes.tokens)


def hugging_face(size: str, arguments: Namespace) -> Figures:
    """On a GPU, `generate` compiles its step when the cache is static."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shapes = shapes_for(arguments)
    options, vocab = shapes.transformers[size]
    config = LlamaConfig(
        vocab_size=vocab,
        hidden_size=options["width"],
        intermediate_size=options["hidden"],
        num_hidden_layers=options["layers"],
        num_attention_heads=options["heads"],
        eos_token_id=None,
    )
    with torch.device(shapes.device):
        peer, prompt = LlamaForCausalLM(config).bfloat16().eval(), torch.ones(1, 1, dtype=torch.long)
    work = partial(peer.generate, prompt, attention_mask=prompt, max_new_tokens=shapes.tokens, do_sample=True, top_k=0)
    yield f"transformers {size}: bf16, static", rate(partial(work, cache_implementation="static"), shapes.tokens)


gpt_fast_10m, gpt_fast_124m = partial(gpt_fast, "10M", False), partial(gpt_fast, "124M", False)
gpt_fast_batch = partial(gpt_fast, "124M", True)
hf_10m, hf_124m = partial(hugging_face, "10M"), partial(hugging_face, "124M")
