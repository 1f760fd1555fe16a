"""Chat templates, with `transformers` as the oracle."""

import json
from dataclasses import replace

import pytest
from huggingface_zoo import (
    STYLES,
    TEMPLATES,
    TEXT,
    chat_ids,
    edit,
    load,
    save_theirs,
    their_tokenizer,
)
from text_zoo import SPECIAL, foreign, random_model
from transformers import AutoTokenizer

from armodels import UserError
from armodels.codecs.chat import encode_chat


def chat_codec(style, template):
    return replace(foreign(style), chat_template=template, special_names={"bos_token": "<s>", "eos_token": "</s>"})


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
