"""config.json to our options, and back. Whatever has no exact counterpart is refused by name."""

import json
import re
from collections.abc import Mapping
from typing import Any

from armodels.core.errors import UserError
from armodels.inference.huggingface.layouts import ACTIVATION, GPT2, LAYOUTS, LLAMA, ROPE_FIELDS, Layout
from armodels.models.transformer import TransformerConfig

INERT = re.compile(
    r"""_.* | .*_version | .*_token_id | .*dropout | .*_pdrop | summary_.* | output_.* | unsloth.* | (torch_)?dtype
    | model_type | architectures | vocab_size | initializer_range | pretraining_tp | n_ctx | reorder_and_upcast_attn
    | use_cache | return_dict | gradient_checkpointing | chunk_size_feed_forward | tokenizer_class | id2label | label2id
    | task_specific_params | transformers\.js_config | is_llama_config | is_decoder | max_sequence_length
    | do_sample | temperature | top_[kp] | typical_p | (max|min)_length | .*_penalty | num_beam.* | .*_ngram_size
    | num_return_sequences""",
    re.VERBOSE,
)
"""Fields that don't change the distribution: bookkeeping, training settings and decoding defaults."""

NEUTRAL = {"scale_attn_weights": True, "is_causal": True, "partial_rotary_factor": 1, "truncate": True}
"""The one value that we implement of these fields. Any other unknown field must be null, false or empty."""


def read_config(contents: Mapping[str, Any]) -> tuple[Layout, TransformerConfig]:
    kind = contents.get("model_type")
    if not isinstance(kind, str) or kind not in LAYOUTS:
        raise _unsupported("model_type", kind, f" Supported: {', '.join(LAYOUTS)}.")
    layout, fields = LAYOUTS[kind], dict(contents)
    if (architectures := fields.get("architectures")) and architectures != [layout.architecture]:
        raise _unsupported("architectures", architectures, f" Supported: {layout.architecture}.")
    options = {option: fields.pop(name, default) for option, (name, default) in layout.options.items()}
    if str(options[ACTIVATION]) not in layout.activations:
        raise _unsupported(layout.options[ACTIVATION][0], options[ACTIVATION])
    options |= {**layout.fixed, ACTIVATION: layout.activations[options[ACTIVATION]]}
    if layout is not GPT2:
        options |= _take_rope(fields, options["context"])
    try:
        config = TransformerConfig.parse(options, "model.")
    except UserError as error:
        raise UserError(f"config.json doesn't describe a valid model: {error}") from None
    _take_window(fields, layout, config)
    _refuse_others({name: value for name, value in fields.items() if not INERT.fullmatch(name)})
    return layout, config


def _take_rope(fields: dict[str, Any], context: int) -> dict[str, Any]:
    """Our RoPE options, from the older fields or the newer, which are removed from `fields`."""
    older, newer = fields.pop("rope_scaling", None), fields.pop("rope_parameters", None)
    group = "rope_scaling" if older else "rope_parameters"
    if not isinstance(given := older or newer or {}, dict):
        raise _unsupported(group, given)
    rope = {name: value for name, value in given.items() if value is not None}
    options = {"rope_theta": rope.pop("rope_theta", fields.pop("rope_theta", 10_000.0))}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind != "default":
        if str(kind) not in ROPE_FIELDS:
            raise _unsupported(f"{group}.rope_type", kind, f" Supported: {', '.join(ROPE_FIELDS)}.")
        scaling = {option: rope.pop(name) for option, name in ROPE_FIELDS[kind].items() if name in rope}
        options["rope_scaling"] = {"kind": kind, "original_context": context, **scaling}
    _refuse_others(rope, f"{group}.")
    return options


def _take_window(fields: dict[str, Any], layout: Layout, config: TransformerConfig) -> None:
    """A sliding window is accepted only where it never hides a token."""
    window = {name: fields.pop(name, default) for name, default in layout.window.items()}
    if set(kinds := fields.pop("layer_types", None) or ()) - {"full_attention"}:
        raise _unsupported("layer_types", sorted(set(kinds)))
    used = window.get("use_sliding_window", True) and window.get("max_window_layers", 0) < config.layers
    if used and (size := window.get("sliding_window")) and size < config.context:
        raise _unsupported("sliding_window", size, " It is exact with max_position_embeddings no larger than that.")


def _refuse_others(fields: Mapping[str, Any], prefix: str = "") -> None:
    for name, value in fields.items():
        if value != NEUTRAL[name] if name in NEUTRAL else value:
            raise _unsupported(prefix + name, value)


def _unsupported(name: str, value: Any, advice: str = "") -> UserError:
    return UserError(f"config.json has {name}={json.dumps(value)[:80]}, which armodels doesn't implement.{advice}")


def write_config(config: TransformerConfig) -> tuple[Layout, dict[str, Any]]:
    """The architecture that computes exactly what `config` does, and its fields."""
    kind = "gpt2" if config.positions == "learned" else "qwen3" if config.qk_norm else "llama"
    layout = LAYOUTS[kind]
    values = config.model_dump()
    values |= {"kv_heads": config.key_heads, "head_width": config.head_size, "hidden": config.hidden_size}
    # A bias that we lack is written as zeros.
    needed = {name: value for name, value in layout.fixed.items() if not (name.endswith("_bias") and value)}
    if config.activation not in layout.activations.values():
        needed[ACTIVATION] = next(iter(layout.activations.values()))
    if layout is GPT2:
        needed |= {"kv_heads": config.heads, "head_width": config.width / config.heads}
    if wrong := [name for name, value in needed.items() if values[name] != value]:
        raise UserError(
            f"{_listed(values, wrong)} can't be exported: the nearest layout, {kind}, needs {_listed(needed, wrong)}."
        )
    if layout is LLAMA and config.width % config.heads:
        raise UserError(f"model.width={config.width} can't be exported: llama needs a multiple of model.heads.")
    values[ACTIVATION] = next(theirs for theirs, ours in layout.activations.items() if ours == config.activation)
    fields = {name: values[option] for option, (name, _) in layout.options.items()}
    if layout is GPT2:
        fields |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), config.dropout)
    else:  # the older form, which every version of transformers reads
        fields |= {"rope_theta": config.rope_theta, "rope_scaling": _scaling_fields(config)}
    return layout, {"model_type": kind, "architectures": [layout.architecture], **fields}


def _scaling_fields(config: TransformerConfig) -> dict[str, Any] | None:
    if (scaling := config.rope_scaling) is None:
        return None
    original = scaling.original(config.context)
    if scaling.kind != "linear" and original % 1:
        raise UserError(f"model.rope_scaling.original_context={original:g} can't be exported: it must be whole.")
    values = {**scaling.model_dump(), "original_context": int(original), "fast_turns": scaling.fast}
    fields = {name: values[option] for option, name in ROPE_FIELDS[scaling.kind].items() if values[option] is not None}
    return {"rope_type": scaling.kind, **fields}


def _listed(values: Mapping[str, Any], names: list[str]) -> str:
    shown = (f"{values[name]:g}" if isinstance(values[name], float) else str(values[name]).lower() for name in names)
    return ", ".join(f"model.{name}={value}" for name, value in zip(names, shown, strict=True))
