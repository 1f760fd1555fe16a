"""What Hugging Face calls each of our options and weights. Import and export both read these tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Layout:
    architecture: str
    options: Mapping[str, tuple[str, Any]]
    """Our option: its field in config.json, and the value that `transformers` assumes if the field is absent."""
    fixed: Mapping[str, Any]
    """Our options that the architecture leaves no choice about."""
    activations: Mapping[str, str]
    """Their name: ours. Export writes the first that fits."""
    trunk: str
    """The prefix of every weight but the head's. Older files leave it out."""
    modules: Mapping[str, tuple[str, ...]]
    """Our module: theirs, whose rows ours stacks in this order. {} is a layer's number."""
    transposed: bool = False
    """Whether the layers' matrices are stored (inputs, outputs)."""
    absent: tuple[str, ...] = ()
    """Endings of our weights that the architecture lacks. They load as zeros."""
    window: Mapping[str, Any] = field(default_factory=dict)
    """Defaults of the sliding-window fields."""


HEAD = "lm_head.weight"
ACTIVATION = "activation"

GPT2 = Layout(
    architecture="GPT2LMHeadModel",
    options={
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "hidden": ("n_inner", None),
        "context": ("n_positions", 1024),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        ACTIVATION: ("activation_function", "gelu_new"),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    fixed={
        "positions": "learned",
        "norm": "layer",
        "qk_norm": False,
        "attention_bias": True,
        "feed_forward_bias": True,
    },
    activations={"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu": "gelu"},
    trunk="transformer.",
    modules={
        "embedding": ("wte",),
        "positions": ("wpe",),
        "blocks.{}.attention_norm": ("h.{}.ln_1",),
        "blocks.{}.attention.query_key_value": ("h.{}.attn.c_attn",),
        "blocks.{}.attention.output": ("h.{}.attn.c_proj",),
        "blocks.{}.feed_forward_norm": ("h.{}.ln_2",),
        "blocks.{}.feed_forward.up": ("h.{}.mlp.c_fc",),
        "blocks.{}.feed_forward.down": ("h.{}.mlp.c_proj",),
        "norm": ("ln_f",),
    },
    transposed=True,
)

_SIZES = {
    "layers": ("num_hidden_layers", 32),
    "width": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_width": ("head_dim", None),
    "hidden": ("intermediate_size", 11008),
    "context": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    ACTIVATION: ("hidden_act", "silu"),
    "tie_embeddings": ("tie_word_embeddings", False),
}


def _sizes(**defaults: int) -> dict[str, tuple[str, Any]]:
    return {option: (name, defaults.get(option, default)) for option, (name, default) in _SIZES.items()}


LLAMA = Layout(
    architecture="LlamaForCausalLM",
    options={**_SIZES, "attention_bias": ("attention_bias", False), "feed_forward_bias": ("mlp_bias", False)},
    fixed={"positions": "rope", "norm": "rms", "qk_norm": False},
    activations={"silu": "swiglu", "swish": "swiglu"},
    trunk="model.",
    modules={
        "embedding": ("embed_tokens",),
        "blocks.{}.attention_norm": ("layers.{}.input_layernorm",),
        "blocks.{}.attention.query_key_value": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "blocks.{}.attention.query_norm": ("layers.{}.self_attn.q_norm",),
        "blocks.{}.attention.key_norm": ("layers.{}.self_attn.k_norm",),
        "blocks.{}.attention.output": ("layers.{}.self_attn.o_proj",),
        "blocks.{}.feed_forward_norm": ("layers.{}.post_attention_layernorm",),
        "blocks.{}.feed_forward.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "blocks.{}.feed_forward.down": ("layers.{}.mlp.down_proj",),
        "norm": ("norm",),
    },
)

MISTRAL = replace(
    LLAMA,
    architecture="MistralForCausalLM",
    options=_sizes(kv_heads=8, hidden=14336, context=131072),
    window={"sliding_window": 4096},
)

QWEN2 = replace(
    LLAMA,
    architecture="Qwen2ForCausalLM",
    options=_sizes(kv_heads=32, hidden=22016, context=32768),
    fixed={**LLAMA.fixed, "attention_bias": True},
    absent=("attention.output.bias",),
    window={"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28},
)

QWEN3 = replace(
    LLAMA,
    architecture="Qwen3ForCausalLM",
    options={**QWEN2.options, "head_width": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
    fixed={**LLAMA.fixed, "qk_norm": True, "feed_forward_bias": False},
    window=QWEN2.window,
)

LAYOUTS = {"gpt2": GPT2, "llama": LLAMA, "mistral": MISTRAL, "qwen2": QWEN2, "qwen3": QWEN3}

_STRETCH = {"factor": "factor", "original_context": "original_max_position_embeddings"}
ROPE_FIELDS = {
    "linear": {"factor": "factor"},
    "yarn": {**_STRETCH, "slow_turns": "beta_slow", "fast_turns": "beta_fast", "magnitude": "attention_factor"},
    "llama3": {**_STRETCH, "slow_turns": "low_freq_factor", "fast_turns": "high_freq_factor"},
}
"""For each kind of scaling, our option: their field."""
