"""Our weights under Hugging Face's names, read and written through the same views."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from armodels.core.errors import UserError
from armodels.inference.huggingface.layouts import HEAD, Layout
from armodels.inference.huggingface.source import INDEX, WEIGHTS, Source
from armodels.models.transformer import Transformer

DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")  # buffers that older files store
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def views(network: Transformer, layout: Layout) -> dict[str, Tensor]:
    """Each of their weights, as a view of ours. A tied head is left out, as it is of their files."""
    config, named = network.config, {}
    for name, parameter in network.named_parameters():
        module, _, kind = name.rpartition(".")
        weight = parameter.detach()
        if module == "head":
            named[HEAD] = weight
        elif not name.endswith(layout.absent):
            layer = re.findall(r"\d+", module)
            theirs = layout.modules[re.sub(r"\d+", "{}", module)]
            parts = weight.chunk(len(theirs))
            if len(theirs) == 3:  # keys and values may have fewer heads than queries
                parts = weight.split([heads * config.head_size for heads in (config.heads, *[config.key_heads] * 2)])
            for their, part in zip(theirs, parts, strict=True):
                named[f"{layout.trunk}{their.format(*layer)}.{kind}"] = (
                    part.t() if layout.transposed and layer else part
                )
    return named


def write_weights(network: Transformer, layout: Layout) -> dict[str, Tensor]:
    named = views(network, layout)
    if layout.transposed:  # GPT-2's layers always have biases
        for name, weight in list(named.items()):
            if ".h." in name and weight.ndim == 2:
                named.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(weight.shape[1]))
    return {name: weight.to("cpu", torch.float32).contiguous() for name, weight in named.items()}


def read_weights(network: Transformer, layout: Layout, source: Source) -> None:
    """Fill every weight of `network`, one tensor at a time. Names are checked before any shard is downloaded."""
    targets, files = views(network, layout), _files(source)
    stored = {
        name if name == HEAD else layout.trunk + name.removeprefix(layout.trunk): name
        for name in files
        if not DERIVED.fullmatch(name)
    }
    if extra := [name for full, name in stored.items() if full not in targets and full != HEAD]:
        raise UserError(f"hf:{source.name} has the weight {extra[0]}, which armodels doesn't implement.")
    if missing := [name for name in targets if name not in stored]:
        raise UserError(f"hf:{source.name} lacks the weight {missing[0]}.")

    def read(name: str, like: Tensor) -> Tensor:
        with _opened(source, files[stored[name]]) as file:
            weight = file.get_tensor(stored[name])
        if weight.shape != like.shape or weight.dtype not in FLOATS:
            raise UserError(
                f"hf:{source.name} has {name} as {weight.dtype} of shape {tuple(weight.shape)}, "
                f"where config.json calls for floats of shape {tuple(like.shape)}."
            )
        return weight

    for name, target in targets.items():
        target.copy_(read(name, target))
    for name, weight in network.named_parameters():
        if name.endswith(layout.absent):
            weight.detach().zero_()
    embedding = network.embedding.weight
    if HEAD in stored and HEAD not in targets and not torch.equal(read(HEAD, embedding).float(), embedding):
        raise UserError(f"hf:{source.name} has tie_word_embeddings=true, but its {HEAD} differs from the embedding.")


def _files(source: Source) -> dict[str, str]:
    """The file that holds each weight."""
    if source.has(INDEX) and not source.has(WEIGHTS):
        if not isinstance(files := source.json(INDEX).get("weight_map"), dict):
            raise source.damaged(INDEX)
        return files
    with _opened(source, WEIGHTS) as file:
        return dict.fromkeys(file.keys(), WEIGHTS)


@contextmanager
def _opened(source: Source, name: str) -> Iterator[Any]:
    try:
        with safe_open(source.path(name), "pt") as file:
            yield file
    except SafetensorError:
        raise source.damaged(name) from None
