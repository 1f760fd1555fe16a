"""llama.cpp on a model of the same shape, timed over bare decode calls: it isn't charged for drawing tokens."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import llama_cpp
import numpy as np

from armodels.models.transformer import Transformer
from benchmarks.sampling.measure import CORES, Contender

FORMATS = {16: ("F16", "BF16"), 8: ("Q8_0",)}


def shapes(network: Transformer) -> dict[str, tuple[int, ...]]:
    """The tensors of GPT-2's layout if `network` has learned positions, or else of Llama's."""
    config, vocab = network.config, network.domain.vocab
    width, hidden, gpt2 = config.width, config.hidden_size, config.positions == "learned"
    block = {"attn_norm": (width,), "attn_output": (width, width), "ffn_norm": (width,)}
    block |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    if gpt2:
        block["attn_qkv"] = (3 * width, width)
    else:
        block |= dict.fromkeys(("attn_q", "attn_k", "attn_v"), (width, width)) | {"ffn_gate": (hidden, width)}
    layers = {f"blk.{layer}.{name}": shape for layer in range(config.layers) for name, shape in block.items()}
    layers["output_norm"] = (width,)
    tables = {"token_embd": (vocab, width)} | ({} if config.tie_embeddings else {"output": (vocab, width)})
    if gpt2:
        tables["position_embd"] = (config.context, width)
    biases = {f"{name}.bias": shape[:1] for name, shape in layers.items() if gpt2}
    return {f"{name}.weight": shape for name, shape in (tables | layers).items()} | biases


def write(network: Transformer, kind: str, path: Path) -> None:
    config, random = network.config, np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "gpt2" if config.positions == "learned" else "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.hidden_size)
    writer.add_head_count(config.heads)
    writer.add_layer_norm_eps(config.norm_eps)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_vocab_size(network.domain.vocab)
    writer.add_tokenizer_model("none")
    for name, shape in shapes(network).items():
        stored = gguf.GGMLQuantizationType[kind if len(shape) == 2 and "position" not in name else "F32"]
        some = random.standard_normal((64, shape[-1]), np.float32) * shape[-1] ** -0.5
        rows = gguf.quantize(some, stored)[np.arange(shape[0]) % 64 if len(shape) == 2 else 0]
        writer.add_tensor(name, rows, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def decoder(path: Path, length: int, threads: int, flash: bool) -> Iterator[Contender]:
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = length, threads, threads
    settings.flash_attn_type = int(flash)
    context = llama_cpp.llama_init_from_model(model, settings)
    token = (llama_cpp.llama_token * 1)(1)
    batch = llama_cpp.llama_batch_get_one(token, 1)

    def run() -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        for _ in range(length):
            if llama_cpp.llama_decode(context, batch):
                raise RuntimeError("llama.cpp failed to decode.")

    try:
        yield run
    finally:
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, data: ctypes.c_void_p) -> None:
    pass


@contextmanager
def contenders(network: Transformer, length: int, threads: int = CORES) -> Iterator[dict[str, Contender]]:
    """Every setting, named "llama BITS SETTING"."""
    llama_cpp.llama_log_set(_silence, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        found = {}
        for bits, kind in ((bits, kind) for bits, kinds in FORMATS.items() for kind in kinds):
            write(network, kind, path := Path(folder, kind))
            for flash in (False, True):
                name = f"llama {bits} {kind.lower()}{', flash attention' * flash}"
                found[name] = stack.enter_context(decoder(path, length, threads, flash))
        yield found
