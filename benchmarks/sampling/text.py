"""The Transformer against llama.cpp and `transformers`."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch

import armodels
from armodels import Model
from armodels.codecs.text import TextCodec
from armodels.codecs.vocabulary import characters, own_codec
from armodels.models.transformer import Transformer
from benchmarks.sampling.measure import Contender, Row, among, busy_neighbour, race, random_model

LENGTH, BATCH, PROMPT = 120, 16, 512
LLAMA = {"qk_norm": False, "context": 1024}
SIZES = {
    "10M": ({**LLAMA, "layers": 6, "width": 384, "heads": 6}, 257),
    "124M": ({**LLAMA, "layers": 12, "width": 768, "heads": 12, "tie_embeddings": True}, 50257),
}


def llama_layout(size: str) -> Model:
    options, vocab = SIZES[size]
    return random_model("transformer", options, replace(own_codec(characters([], 257), packed=False), vocab=vocab))


def samplers(model: Model) -> dict[str, Contender]:
    narrow = Model(model.network, model.codec, precision=8)
    return {"ours 16": partial(model.sample, length=LENGTH), "ours 8": partial(narrow.sample, length=LENGTH)}


def against_llama(name: str, model: Model, target: float, rounds: int) -> Iterator[Row]:
    from benchmarks.sampling import llama

    with llama.contenders(cast(Transformer, model.network), LENGTH) as peers:
        rates = race(samplers(model) | peers, LENGTH, rounds)
    for bits in (16, 8):
        work, theirs = f"{name}, batch 1, {bits} bits", among(rates, f"llama {bits}")
        yield Row(work, "tokens/s", rates[f"ours {bits}"], "llama.cpp", theirs, target)


def llama_10m(_: Namespace) -> Iterator[Row]:
    yield from against_llama("Transformer 10M", llama_layout("10M"), 1.5, rounds=9)


def llama_124m(_: Namespace) -> Iterator[Row]:
    yield from against_llama("Transformer 124M", llama_layout("124M"), 1.15, rounds=3)


def gpt2(_: Namespace) -> Iterator[Row]:
    model = armodels.load("hf:openai-community/gpt2", device="cpu")
    endless = replace(cast(TextCodec, model.codec), ends=())  # so that every sample has the whole length
    yield from against_llama("GPT-2", Model(model.network, endless), 1.15, rounds=3)


def neighbour(_: Namespace) -> Iterator[Row]:
    from benchmarks.sampling import llama

    model = llama_layout("10M")
    network = cast(Transformer, model.network)
    ours = {"ours": partial(model.sample, length=4 * LENGTH)}  # long enough to span many of the scheduler's turns
    alone = race(ours, 4 * LENGTH)["ours"]
    with llama.contenders(network, 4 * LENGTH, threads=1) as peers, busy_neighbour():
        rates = race(ours | {name: run for name, run in peers.items() if name.startswith("llama 16")}, 4 * LENGTH)
    work = "Transformer 10M, batch 1, busy neighbour"
    yield Row(work, "tokens/s", rates["ours"], "our own, alone", {"": alone})
    yield Row(work, "tokens/s", rates["ours"], "llama.cpp, one thread", among(rates, "llama 16"))


def transformers_settings(model: Model) -> dict[str, Any]:
    """The same weights in `transformers`."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    settings = {}
    with TemporaryDirectory() as folder:
        model.export(folder)
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16), ("bf16, compiled", torch.bfloat16)):
            settings[name] = peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
            peer.generation_config.eos_token_id = None
            if "compiled" in name:
                peer.generation_config.cache_implementation = "static"
                peer.forward = torch.compile(peer.forward, dynamic=False)
    return settings


def against_transformers(size: str) -> Iterator[Row]:
    model = llama_layout(size)
    peers = transformers_settings(model)
    cases = [
        ("batch 1", "tokens/s", 1, 1, LENGTH, 20),
        (f"batch {BATCH}", "tokens/s", BATCH, 1, LENGTH, 3),
        (f"{PROMPT}-token prompt", "s", 1, PROMPT, 1, 1),
    ]
    for name, unit, rows, prompt, length, target in cases if size == "10M" else cases[1:]:
        contenders: dict[str, Contender] = {"ours": partial(model.sample, n=rows, prompt="a" * prompt, length=length)}
        inputs = torch.full((rows, prompt), ord("a"))
        for setting, peer in peers.items():
            options = {"attention_mask": torch.ones_like(inputs), "do_sample": True, "top_k": 0}
            contenders[f"peer {setting}"] = partial(peer.generate, inputs, max_new_tokens=length, **options)
        rates = race(contenders, rows * length, rounds=1 if size == "124M" and rows > 1 else 3)
        yield Row(f"Transformer {size}, {name}", unit, rates["ours"], "transformers", among(rates, "peer"), target)


def transformers_10m(_: Namespace) -> Iterator[Row]:
    yield from against_transformers("10M")


def transformers_124m(_: Namespace) -> Iterator[Row]:
    yield from against_transformers("124M")
