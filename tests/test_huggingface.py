"""Importing Hugging Face models, with `transformers` as the oracle."""

import pytest
import torch
from huggingface_zoo import (
    STYLES,
    TEMPLATES,
    TEXT,
    THEIRS,
    YARN,
    assert_same,
    chat_ids,
    edit,
    load,
    load_theirs,
    save_theirs,
    their_tokenizer,
)
from safetensors.torch import load_file, save_file
from text_zoo import random_model
from tokenizers import Tokenizer

import armodels
from armodels import UserError
from armodels.codecs.chat import encode_chat
from armodels.codecs.vocabulary import own_codec
from armodels.inference.checkpoint import Checkpoint
from armodels.inference.huggingface import import_tokenizer


@pytest.mark.parametrize("variant", THEIRS)
def test_import_matches_and_exports_again(tmp_path, variant):
    network, tokenizer = save_theirs(tmp_path / "in", variant)
    model = load(tmp_path / "in")
    assert not model.network.training
    assert_same(model, network, tokenizer)
    model.export(tmp_path / "out")
    assert_same(model, *load_theirs(tmp_path / "out"))


@pytest.mark.parametrize("variant", ["linear", "yarn", "llama3"])
def test_older_rope_fields(tmp_path, variant):
    network, tokenizer = save_theirs(tmp_path, variant)
    rope = dict(network.config.rope_parameters)
    theta, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    edit(tmp_path / "config.json", "rope_parameters", rope_theta=theta, rope_scaling=rope)
    assert_same(load(tmp_path), network, tokenizer)


@pytest.mark.parametrize("style", STYLES[1:])
def test_sharded_bfloat16_with_a_start_token(tmp_path, style):
    save_theirs(tmp_path, style=style, dtype=torch.bfloat16, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = load(tmp_path)
    assert model.network.dtype == torch.float32
    assert_same(model, *load_theirs(tmp_path))
    assert model.decode(model.encode(TEXT)) == TEXT


def test_older_gpt2_files(tmp_path):
    network, tokenizer = save_theirs(tmp_path, "gpt2")
    weights = {name.removeprefix("transformer."): weight.clone() for name, weight in network.state_dict().items()}
    save_file({**weights, "h.0.attn.bias": torch.ones(1, 1, 128, 128)}, tmp_path / "model.safetensors")
    assert_same(load(tmp_path), network, tokenizer)


def test_end_tokens_come_from_the_generation_config(tmp_path):
    save_theirs(tmp_path)
    drawn = load(tmp_path).sample(prompt=TEXT, length=1, temperature=0).tokens[0, -1].item()
    edit(tmp_path / "generation_config.json", eos_token_id=[3, drawn])
    model = load(tmp_path)
    assert model.codec.ends == [3, drawn]
    assert model.sample(prompt=TEXT, temperature=0).reasons == ["end"]
    assert_same(model, *load_theirs(tmp_path))


def test_import_is_quiet_leaves_the_random_state_and_fits_a_checkpoint(tmp_path, capfd):
    network, tokenizer = save_theirs(tmp_path, "llama3", template=TEMPLATES["plain"])
    capfd.readouterr()
    state = torch.get_rng_state()
    model = load(tmp_path)
    assert torch.equal(state, torch.get_rng_state()) and capfd.readouterr() == ("", "")
    Checkpoint(model.codec, model.network).save(tmp_path / "saved.ckpt")
    restored = armodels.load(tmp_path / "saved.ckpt", device="cpu", precision=32)
    assert restored.codec == model.codec
    assert_same(restored, network, tokenizer)


@pytest.mark.parametrize(
    ("variant", "fields", "named"),
    [
        ("multi_head", {"model_type": "gemma2"}, "gemma2"),
        ("multi_head", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("multi_head", {"hidden_act": "gelu"}, "hidden_act"),
        ("multi_head", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("multi_head", {"rope_scaling": {**YARN, "mscale": 0.7}}, "rope_scaling.mscale"),
        ("multi_head", {"rope_parameters": {**YARN, "truncate": False}}, "rope_parameters.truncate"),
        ("multi_head", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("multi_head", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("multi_head", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("multi_head", {"is_causal": False}, "is_causal"),
        ("multi_head", {"logit_softcapping": 30}, "logit_softcapping"),
        ("multi_head", {"num_key_value_heads": 3}, "kv_heads=3"),
        ("multi_head", {"vocab_size": 100}, "vocab_size=100"),
        ("mistral", {"sliding_window": 127}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_config_is_refused_by_name_before_the_weights_are_needed(tmp_path, variant, fields, named):
    save_theirs(tmp_path, variant)
    (tmp_path / "model.safetensors").unlink()
    edit(tmp_path / "config.json", **fields)
    with pytest.raises(UserError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("model.layers.0.self_attn.sinks", torch.ones(4)),
        ("model.norm.weight", None),
        ("model.norm.weight", torch.ones(1)),
        ("model.norm.weight", torch.ones(32, dtype=torch.int8)),
        ("lm_head.weight", "unlike the tied embedding"),
    ],
)
def test_weights_are_refused_by_name(tmp_path, name, weight):
    save_theirs(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights[name] = weights["model.embed_tokens.weight"] + 1 if isinstance(weight, str) else weight
    save_file({key: value.clone() for key, value in weights.items() if value is not None}, tmp_path / "edited")
    (tmp_path / "edited").replace(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=name):
        load(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_damaged_and_missing_files(tmp_path, file):
    save_theirs(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{file} is truncated"):
        load(tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(UserError, match=f"has no {file}"):
        load(tmp_path)


def test_missing_models(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, message in [(tmp_path / "absent", "no folder"), ("nobody/absent", "can't be downloaded"), ("", "needs")]:
        with pytest.raises(UserError, match=message) as error:
            load(name)
        assert "\n" not in str(error.value)


@pytest.mark.parametrize("style", STYLES)
def test_a_tokenizer_alone_serves_a_model_of_ours(tmp_path, style):
    tokenizer = their_tokenizer(style)
    tokenizer.save_pretrained(tmp_path / "in")
    imported = import_tokenizer(str(tmp_path / "in"))
    codec = own_codec(Tokenizer.from_str(imported.tokenizer_json), True, imported.ends)
    assert codec.ends == [codec.start] == [tokenizer.eos_token_id] and codec.vocab == len(tokenizer)
    assert codec.encode(TEXT).tolist() == tokenizer(TEXT, add_special_tokens=False).input_ids
    assert codec.decode(codec.encode(TEXT + "</s>")) == TEXT + "</s>"
    model = random_model(codec)
    model.export(tmp_path / "out")
    assert_same(model, *load_theirs(tmp_path / "out"), "The </s> café")


PASSAGE = (
    "In 1948, Claude Shannon asked how well one can guess the next letter of English text.\n\n"
    "  It's a naïve question — 日本語 works too 🙂 — and def f(x): return x ** 2 is text as well. "
) * 4 + "The answer is"


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained(tmp_path, name):
    model, (network, tokenizer) = load(name), load_theirs(name)
    gap = assert_same(model, network, tokenizer, PASSAGE, length=40, tolerance=1e-3)
    print(f"\n{name}: largest gap {gap:.1e} nats, over the whole vocabulary at {len(model.encode(PASSAGE)) - 1} places")
    prompt, chat = "The capital of France is", tokenizer.chat_template is not None
    ids = torch.tensor([chat_ids(tokenizer, prompt) if chat else tokenizer(prompt).input_ids])
    greedy = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, do_sample=False)
    expected = tokenizer.decode(greedy[0, ids.shape[1] if chat else 0 :], skip_special_tokens=True)
    assert model.sample(prompt=prompt, chat=chat, length=40, temperature=0).values == [expected]
    for text in (" Hi ", "\n\nHi\n\n", PASSAGE) if chat else ():
        assert encode_chat(model.codec, text).tolist() == chat_ids(tokenizer, text)
    model.export(tmp_path)
    assert_same(model, *load_theirs(tmp_path), PASSAGE, tolerance=1e-3)
