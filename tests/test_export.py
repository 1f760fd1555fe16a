"""Exporting our models, with `transformers` as the oracle."""

from dataclasses import replace

import pytest
import torch
from huggingface_zoo import assert_same, load, load_theirs
from text_zoo import OWN, own, random_model

from armodels import Model, UserError, models
from armodels.inference.huggingface import exporting

GPT2 = {"positions": "learned", "norm": "layer", "activation": "gelu_tanh", "qk_norm": False}
OURS = {
    "default": ("qwen3", {}),
    "tied_grouped": ("qwen3", {"tie_embeddings": True, "kv_heads": 2, "head_width": 6, "attention_bias": True}),
    "yarn": ("qwen3", {"rope_scaling": {"kind": "yarn", "factor": 2}, "rope_theta": 50}),
    "llama3": ("llama", {"qk_norm": False, "rope_scaling": {"kind": "llama3", "factor": 2}}),
    "linear": ("llama", {"qk_norm": False, "feed_forward_bias": True, "rope_scaling": {"kind": "linear", "factor": 3}}),
    "gpt2": ("gpt2", {**GPT2, "attention_bias": True, "feed_forward_bias": True, "tie_embeddings": True}),
    "gpt2_unbiased": ("gpt2", {**GPT2, "activation": "gelu"}),
}


@pytest.mark.parametrize(("variant", "kind"), [("default", kind) for kind in OWN[:2]] + [(v, "bpe") for v in OURS])
def test_export_matches_and_imports_back(tmp_path, variant, kind):
    model_type, options = OURS[variant]
    model, text = random_model(own(kind), **options), "The <|endoftext|> café, 日本 ☃\n"
    model.export(tmp_path)
    network, tokenizer = load_theirs(tmp_path)
    assert network.config.model_type == model_type
    assert_same(model, network, tokenizer, text)
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text
    assert_same(load(tmp_path), network, tokenizer, text)


@pytest.mark.parametrize("packed", [True, False])
def test_export_stops_where_we_do(tmp_path, packed):
    model = random_model(own("chars", packed))
    drawn = model.sample(prompt="The", length=1, temperature=0).tokens[0, -1]
    with torch.no_grad():
        model.network.head.weight[model.codec.start] = 2 * model.network.head.weight[drawn]
    assert model.sample(prompt="The", length=8, temperature=0).reasons == ["end" if packed else "length"]
    model.export(tmp_path)
    assert_same(model, *load_theirs(tmp_path), "The")
    assert load(tmp_path).codec.ends == model.codec.ends


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"norm": "layer"}, "model.norm=layer"),
        ({"activation": "gelu"}, "model.activation=gelu"),
        ({"feed_forward_bias": True}, "model.feed_forward_bias=true"),
        ({**GPT2, "qk_norm": True}, "model.qk_norm=true"),
        ({**GPT2, "kv_heads": 2}, "model.kv_heads=2"),
        ({**GPT2, "head_width": 4}, "model.head_width=4"),
        ({"qk_norm": False, "heads": 3, "head_width": 8}, "model.width=32"),
        ({"rope_scaling": {"kind": "yarn", "factor": 3}}, "original_context"),
        ({"name": "lstm"}, "model=lstm"),
    ],
)
def test_export_is_refused_by_option(tmp_path, options, named):
    with pytest.raises(UserError, match=named):
        random_model(own("chars"), **options).export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_export_refuses_labels(tmp_path):
    network = models.build("transformer", {}, replace(own("chars").domain, labels=2))
    with pytest.raises(UserError, match="conditional"):
        Model(network, own("chars"), ["a", "b"]).export(tmp_path)


def test_export_neither_overwrites_nor_leaves_half_a_folder(tmp_path, monkeypatch):
    model, kept = random_model(own("chars")), tmp_path / "config.json"
    kept.write_text("mine")
    for target in (tmp_path, kept):
        with pytest.raises(UserError, match="already exists"):
            model.export(target)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(exporting, "save_file", full_disk)
    with pytest.raises(UserError, match="No space"):
        model.export(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "mine"
