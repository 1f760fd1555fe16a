"""A text codec from Hugging Face's tokenizer files, and back."""

import json
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from armodels.codecs.text import TextCodec
from armodels.core.errors import UserError
from armodels.inference.huggingface.source import (
    CONFIG,
    GENERATION,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Source,
)

NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def read_codec(source: Source, vocab: int | None = None) -> TextCodec:
    """`vocab` is the number of rows in the model's embedding, if there is a model."""
    text = source.text(TOKENIZER)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception:  # the library raises nothing narrower
        raise source.damaged(TOKENIZER) from None
    settings = source.json(SPECIAL_TOKENS) | source.json(TOKENIZER_CONFIG)
    given = {name: settings[name] for name in NAMES if settings.get(name)}
    names = {name: token["content"] if isinstance(token, dict) else token for name, token in given.items()}
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    # As in transformers, a named token is special whatever tokenizer.json says.
    unmarked = [token for token in names.values() if token not in special and tokenizer.token_to_id(token) is not None]
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in unmarked])
    size = max(tokenizer.get_vocab().values(), default=0) + 1
    if vocab is not None and size > vocab:
        raise UserError(f"hf:{source.name} has {size:,} tokens in its tokenizer, but vocab_size={vocab}.")
    vocab = vocab or size

    def numbers(name: str) -> list[int]:
        ids = (source.json(file).get(f"{name}_id") for file in (GENERATION, CONFIG))
        found = next((value for value in ids if value is not None), tokenizer.token_to_id(names.get(name, "")))
        listed = found if isinstance(found, list) else [found]
        return [token for token in listed if isinstance(token, int) and 0 <= token < vocab]

    ends = numbers("eos_token")
    opening = next(iter(numbers("bos_token") + ends), None)
    codec = TextCodec(tokenizer.to_str(), vocab, None, ends, opening, _template(source, settings), names)
    codec.decoder()  # refuses a tokenizer that can't spell every text now, rather than at the first sample
    return codec


def _template(source: Source, settings: dict[str, Any]) -> str | None:
    if source.has(TEMPLATE):
        return source.text(TEMPLATE)
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def token_fields(codec: TextCodec) -> dict[str, Any]:
    """For config.json and generation_config.json. Null is written out, or `transformers` would assume its own."""
    ends = list(codec.ends)
    start = codec.opening if codec.start is None else codec.start
    return {"bos_token_id": start, "eos_token_id": ends[0] if len(ends) == 1 else ends or None}


def write_codec(codec: TextCodec, context: int) -> dict[str, str]:
    """The tokenizer's files, by name."""
    tokenizer = Tokenizer.from_str(codec.tokenizer.to_str())
    start = token_fields(codec)["bos_token_id"]
    names = {} if start is None else {"bos_token": tokenizer.id_to_token(start)}
    if codec.ends:
        names["eos_token"] = tokenizer.id_to_token(codec.ends[0])
    if codec.start is not None:  # our network supplies its own start; theirs needs the tokenizer to
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[names["bos_token"], "$A"],
            pair=[names["bos_token"], "$A", "$B"],
            special_tokens=[(names["bos_token"], codec.start)],
        )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # takes tokenizer.json as it is
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # Splitting would also break up a chat template's own tokens, so there only the messages are kept literal.
        "sanitize_control_tokens" if codec.chat_template else "split_special_tokens": True,
        **names,
        **codec.special_names,
    }
    files = {TOKENIZER: tokenizer.to_str(), TOKENIZER_CONFIG: json.dumps(settings, indent=2)}
    return files | ({TEMPLATE: codec.chat_template} if codec.chat_template else {})
