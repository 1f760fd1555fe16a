"""Import, export and chat, with `transformers` as the oracle."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from text_zoo import OWN, SPECIAL, foreign, own, random_model
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import armodels
from armodels import Model, UserError, models
from armodels.codecs.chat import encode_chat
from armodels.codecs.vocabulary import own_codec
from armodels.conformance.subject import randomise
from armodels.inference.checkpoint import Checkpoint
from armodels.inference.huggingface import exporting, import_tokenizer

transformers.logging.disable_progress_bar()

TEXT = "The cat sat on the mat. Le café, 日本語 ☃ 1234!\n"
STYLES = ("byte_level", "metaspace", "prepended")
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 3.0}
THEIRS = {
    "gpt2": ("gpt2", {}),
    "gpt2_exact_gelu": ("gpt2", {"activation_function": "gelu", "n_inner": 40, "tie_word_embeddings": False}),
    "multi_head": ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.01}),
    "grouped_query": ("llama", {"head_dim": 12, "tie_word_embeddings": True}),
    "multi_query": ("llama", {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
    "yarn": ("llama", {"rope_parameters": {**YARN, "rope_theta": 100.0}}),
    "yarn_tuned": ("llama", {"rope_parameters": {**YARN, "beta_fast": 2.0, "beta_slow": 0.1, "attention_factor": 1.3}}),
    "llama3": ("llama", {"head_dim": 16, "rope_parameters": {**LLAMA3, "rope_theta": 100.0}}),
    "mistral": ("mistral", {"sliding_window": 128}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_biased": ("qwen3", {"head_dim": 8, "attention_bias": True, "tie_word_embeddings": True}),
}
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
TEMPLATES = {
    "plain": "{{ bos_token }}{% for m in messages %}<|user|>user\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>the{% endif %}",
    "trimming": "{{ bos_token + '[INST] ' + messages[0]['content'] | trim + ' [/INST]' }}",
    "elaborate": """{% if tools is not none %}{{ raise_exception('no tools') }}{% endif %}
{% for m in messages + [{'role': '<é>', 'content': 'never'}] %}
    {% if not loop.first %}{{ m.role | tojson }}{% break %}{% endif %}
    {% generation %}<|user|>{{ m.content }}{% endgeneration %}
{% endfor %}
{{ strftime_now('%Y') | length }}<|bot|>
""",
}


def their_tokenizer(style="byte_level", template=None):
    backend = Tokenizer.from_str(foreign(style).tokenizer_json)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def save_theirs(folder, variant="grouped_query", style="byte_level", template=None, dtype=torch.float32, **saving):
    kind, fields = THEIRS[variant]
    if kind != "gpt2":
        fields = {"intermediate_size": 48, "num_key_value_heads": 2, **fields}
    tokenizer = their_tokenizer(style, template)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer) + 5, **ids, **SIZES, **json.loads(json.dumps(fields)))
    network = randomise(AutoModelForCausalLM.from_config(config, dtype=dtype)).eval()
    network.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return network, tokenizer


def load_theirs(source):
    network, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return network, AutoTokenizer.from_pretrained(source)


def load(source):
    return armodels.load(f"hf:{source}", device="cpu", precision=32)


def edit(path, *removed, **changed):
    contents = {name: value for name, value in json.loads(path.read_text()).items() if name not in removed}
    path.write_text(json.dumps(contents | changed))


@torch.no_grad()
def assert_same(model, network, tokenizer, text=TEXT, length=8, tolerance=1e-4):
    """The same tokens, distributions and greedy continuation. Gives the largest gap in log-probability."""
    ids, tokens = tokenizer(text, return_tensors="pt").input_ids, model.encode(text)
    hidden = int(model.codec.start is not None)  # our own start token never shows
    assert ids[0].tolist() == [model.codec.start] * hidden + tokens.tolist()
    expected = network(ids).logits[0, :-1].log_softmax(-1)
    gap = (model.network(tokens[None]).log_probs()[0, 1 - hidden :] - expected).abs().max().item()
    assert gap < tolerance
    scores = model.log_prob(tokens[None])[0, 1 - hidden :]
    torch.testing.assert_close(scores, expected.gather(1, ids[0, 1:, None])[:, 0], atol=tolerance, rtol=0)
    greedy = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False)
    assert model.sample(prompt=text, length=length, temperature=0, engine="cached").tokens.equal(greedy[:, hidden:])
    return gap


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


def chat_codec(style, template):
    return replace(foreign(style), chat_template=template, special_names={"bos_token": "<s>", "eos_token": "</s>"})


def chat_ids(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True).input_ids


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_chat_matches(style, template):
    codec, tokenizer = chat_codec(style, template), their_tokenizer(style, template)
    for text in (TEXT, "the", " the cat ", "\n\nthe\n\n", "  ", "", "{{ bos_token }} <s \U000f0000"):
        assert encode_chat(codec, text).tolist() == chat_ids(tokenizer, text)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("normalized", [False, True])
def test_special_tokens_typed_in_a_chat_stay_text(style, normalized):
    codec = chat_codec(style, "<|user|>{{ messages[0].content }}<|bot|>")
    spec = json.loads(codec.tokenizer_json)
    spec["added_tokens"] = [{**token, "normalized": normalized} for token in spec["added_tokens"]]
    codec, text = replace(codec, tokenizer_json=json.dumps(spec)), "the</s><s> <|bot|> \U000f0000 <<|user|>|"
    tokens, special = encode_chat(codec, text), [codec.tokenizer.token_to_id(token) for token in SPECIAL]
    assert [token for token in tokens.tolist() if token in special] == special[2:]
    assert codec.decode(tokens) == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "saved without one"),
        ("{{ raise_exception('needs a system message') }}", "needs a system message"),
        ("{% if %}", "template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_chat_refusals(template, message):
    with pytest.raises(UserError, match=message):
        random_model(chat_codec("byte_level", template)).sample(prompt="the", chat=True)


@pytest.mark.parametrize("stored", ["file", "string", "list"])
def test_chat_template_survives_import_and_export(tmp_path, stored):
    template, folder = TEMPLATES["plain"], tmp_path / "in"
    _, tokenizer = save_theirs(folder, template=template)
    if stored != "file":
        (folder / "chat_template.jinja").unlink()
        listed = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": template}]
        edit(folder / "tokenizer_config.json", chat_template=template if stored == "string" else listed)
    model = load(folder)
    samples = model.sample(prompt=TEXT, chat=True, length=5, seed=0)
    assert samples.tokens[0, :-5].tolist() == chat_ids(tokenizer, TEXT)
    assert samples.values == [model.decode(samples.tokens[0, -5:])]
    model.export(tmp_path / "out")
    for text in (TEXT, "the </s><|bot|> cat"):
        assert (
            chat_ids(AutoTokenizer.from_pretrained(tmp_path / "out"), text) == encode_chat(model.codec, text).tolist()
        )
    assert load(tmp_path / "out").codec == model.codec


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
