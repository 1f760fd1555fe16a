"""Tiny `transformers` models and tokenizers, and how ours are compared with them."""

import json

import torch
import transformers
from text_zoo import foreign
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import armodels
from armodels.conformance.subject import randomise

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


def chat_ids(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True).input_ids
