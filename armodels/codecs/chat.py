"""A user's message inside the tokenizer's chat template. Only the template can write special tokens."""

import json
import re
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

import torch
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from torch import Tensor

from armodels.codecs.text import TextCodec, text_of
from armodels.core.errors import UserError

PRIVATE_USE = range(0xF0000, 0x10FFFE)


def encode_chat(codec: TextCodec, text: Any) -> Tensor:
    """(length,) tokens of a conversation of one message, up to where the reply begins."""
    if not codec.chat_template:
        raise UserError("chat=true needs a chat template, and this model was saved without one. Use a plain prompt.")
    text, mark = text_of(text), ""
    added = codec.tokenizer.get_added_tokens_decoder().values()
    if typed := [re.escape(token.content) for token in added if token.special and token.content in text]:
        # A mark inside each typed token hides it while special tokens are matched. The normaliser then removes it.
        used = set(text + codec.chat_template)
        mark = next(symbol for symbol in map(chr, PRIVATE_USE) if symbol not in used)
        text = re.sub(f"(?={'|'.join(typed)})(.)", rf"\1{mark}", text, flags=re.DOTALL)
    rendered = _render(codec.chat_template, text, codec.special_names)
    ids = _tokenizer(codec.tokenizer_json, mark).encode(rendered, add_special_tokens=False).ids
    if not ids:
        raise UserError("The chat template gives no text for this prompt.")
    return torch.tensor(ids)


@lru_cache(maxsize=2)
def _tokenizer(tokenizer_json: str, mark: str) -> Tokenizer:
    """One that reads special tokens, and then deletes `mark`."""
    spec = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
    if mark:
        steps = [{"type": "Replace", "pattern": {"String": mark}, "content": ""}, spec["normalizer"]]
        spec["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        for token in spec["added_tokens"]:
            token["normalized"] &= not token["special"]
    return Tokenizer.from_str(json.dumps(spec))


def _render(template: str, text: str, special_names: dict[str, str]) -> str:
    """With the settings, names and filters that templates written for `transformers` rely on."""
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation])
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    sandbox.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
    messages = [{"role": "user", "content": text}]
    try:
        return sandbox.from_string(template).render(
            special_names, messages=messages, tools=None, documents=None, add_generation_prompt=True
        )
    except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"The chat template failed: {error}") from None


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class Generation(Extension):
    """{% generation %} marks the assistant's words for trainers. It renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
