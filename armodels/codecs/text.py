"""Text as tokens, through the `tokenizers` library. Any text can be encoded, and none of it becomes a special token."""

import json
import re
from codecs import getincrementaldecoder
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from armodels.codecs.base import Codec, Decoder, Kind
from armodels.core.domain import Domain
from armodels.core.errors import UserError
from armodels.files.text import read_text

PIECE = 1 << 15  # characters tokenised at once: the library holds about 100 bytes a token, and runs pieces in parallel
WORD_END = re.compile(r"(?<=[^\W_])\W")
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class TextCodec(Codec):
    name = "text"
    tokenizer_json: str = field(repr=False)
    vocab: int
    """May exceed the tokenizer's size, where an imported model pads its embedding."""
    start: int | None = None
    """The network's start of sequence. None for an imported model, which gets only what its tokenizer adds."""
    ends: Sequence[int] = ()
    """Tokens that end a document, and so a sample. The first follows each document of a corpus."""
    opening: int | None = None
    """What an imported model is given in place of an empty prompt."""
    chat_template: str | None = field(default=None, repr=False)
    special_names: dict[str, str] = field(default_factory=dict)
    """bos_token, eos_token and the like, for the chat template."""

    @property
    def kind(self) -> Kind:
        return "text"

    @property
    def domain(self) -> Domain:
        return Domain(self.vocab, start=self.start, first_given=self.start is None)

    def describe(self) -> str:
        return f"text, {self.vocab:,} tokens in the vocabulary"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.tokenizer_json)
        tokenizer.encode_special_tokens = True  # despite its name: special tokens in the text stay text
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes. Special tokens have none."""
        decoder = json.loads(self.tokenizer_json)["decoder"] or {}
        steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        if not steps & {"ByteLevel", "ByteFallback"}:
            raise UserError("This tokenizer can't spell every text: it has neither byte-level BPE nor byte fallback.")
        alphabet = _byte_level_alphabet()
        pieces = [b""] * self.vocab
        for token, index in self.tokenizer.get_vocab(with_added_tokens=False).items():
            if "ByteLevel" in steps:
                pieces[index] = b"".join(alphabet.get(character) or character.encode() for character in token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                pieces[index] = bytes.fromhex(token[3:5])
            else:
                pieces[index] = (token.replace("▁", " ") if steps & {"Replace", "Metaspace"} else token).encode()
        for index, added in self.tokenizer.get_added_tokens_decoder().items():
            pieces[index] = b"" if added.special else added.content.encode()
        return pieces

    @cached_property
    def piece_sizes(self) -> np.ndarray:
        return np.array([len(piece) for piece in self.pieces])

    @cached_property
    def adds_space(self) -> bool:
        """SentencePiece-style tokenizers put a space before the text, which decoding takes off again."""
        return b"".join(self.pieces[token] for token in self._ids("a")) == b" a"

    @cached_property
    def prefix(self) -> list[int]:
        """What the tokenizer puts before a text."""
        encoding = self.tokenizer.encode("a")
        return encoding.ids[: encoding.sequence_ids.index(0)]

    @cached_property
    def _merges(self) -> bool:
        """Whether a token can span several characters."""
        return json.loads(self.tokenizer_json)["model"].get("merges") != []

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _split(self, text: str) -> Iterator[str]:
        """Pieces that tokenise as the whole does: each cut is tried on the text around it."""
        if self._by_code_point is not None:  # which may be cut anywhere
            yield from (text, "")
            return
        start = 0
        for target in range(PIECE, len(text) - 1200, PIECE):
            word = WORD_END.search(text, target, target + 1000)
            if word is None and self._merges:  # inside a word, tokens can depend on text any distance back
                continue
            at = word.start() if word else target
            left, right = text[at - 200 : at], text[at : at + 200]
            if self._ids(left) + self._ids(right) == self._ids(left + right):
                yield text[start:at]
                start = at
        yield text[start:]

    @cached_property
    def _by_code_point(self) -> np.ndarray | None:
        """For our character vocabularies, each code point's token or -1. A table is far faster than the library."""
        spec = json.loads(self.tokenizer_json)
        plain = not (self._merges or spec["normalizer"] or spec["pre_tokenizer"]) and self.start is not None
        if not plain or self.pieces[:256] != [bytes([byte]) for byte in range(256)]:
            return None
        table = np.full(0x110000, -1, np.int32)
        for token, index in spec["model"]["vocab"].items():
            if len(token) == 1:
                table[ord(token)] = index
        return table

    def _encode_pieces(self, pieces: Sequence[str]) -> Iterator[np.ndarray]:
        if (table := self._by_code_point) is not None:
            yield from (_looked_up(piece, table) for piece in pieces)
            return
        for first in range(0, len(pieces), 64):
            for encoding in self.tokenizer.encode_batch_fast(pieces[first : first + 64], add_special_tokens=False):
                yield np.array(encoding.ids, np.int64)

    def _encode(self, texts: Sequence[Any], suffix: Sequence[int]) -> list[Tensor]:
        rows = [list(self._split(text_of(text))) for text in texts]
        encoded = self._encode_pieces([piece for row in rows for piece in row])
        before, after = np.array(self.prefix, np.int64), np.array(suffix, np.int64)
        return [torch.from_numpy(np.concatenate([before, *islice(encoded, len(row)), after])) for row in rows]

    def _closing(self, training: bool) -> Sequence[int]:
        """An imported model is scored on what its tokenizer gives and no more, as `transformers` scores it."""
        return self.ends[:1] if training or self.start is not None else ()

    def encode_blocks(self, blocks: Iterable[str], training: bool) -> Iterator[np.ndarray]:
        """`encode_corpus` of one document that is too long to hold."""
        yield np.array(self.prefix, np.int64)
        rest = ""
        for block in blocks:
            *pieces, rest = self._split(rest + block)
            yield from self._encode_pieces(pieces)
        yield from self._encode_pieces([rest])
        yield np.array(self._closing(training), np.int64)

    def encode(self, value: Any) -> Tensor:
        return self._encode([value], ())[0]

    def encode_corpus(self, values: Sequence[Any], training: bool) -> list[Tensor]:
        return self._encode(values, self._closing(training))

    def decode(self, tokens: Tensor) -> str:
        return self.decoder().push(tokens, final=True)

    def decoder(self) -> "TextDecoder":
        return TextDecoder(self)


class TextDecoder(Decoder):
    """Holds back the bytes of an unfinished character, and drops those that can't be part of one."""

    def __init__(self, codec: TextCodec) -> None:
        self.pieces = codec.pieces
        self.strip = codec.adds_space
        self.utf8 = getincrementaldecoder("utf-8")(errors="ignore")

    def push(self, tokens: Tensor, final: bool = False) -> str:
        return self._text(b"".join([self.pieces[token] for token in tokens.tolist()]), final)

    def push_one(self, token: int) -> str:
        return self._text(self.pieces[token], False)

    def _text(self, data: bytes, final: bool) -> str:
        if self.strip and data:
            data, self.strip = data.removeprefix(b" "), False
        return self.utf8.decode(data, final)


def text_of(value: Any) -> str:
    """A string, or the text of a Path, that UTF-8 can hold."""
    text = read_text(value) if isinstance(value, Path) else value
    if not isinstance(text, str):
        raise UserError(f"This model reads text, not {type(value).__name__}.")
    if not text.isascii() and SURROGATE.search(text):
        raise UserError("The text holds half of a surrogate pair, or bytes that aren't UTF-8.")
    return text


def _looked_up(text: str, table: np.ndarray) -> np.ndarray:
    """The text's UTF-8 bytes, with each character of the vocabulary in place of its own."""
    tokens = np.frombuffer(text.encode(), np.uint8)
    if text.isascii():
        return tokens
    first = tokens & 0xC0 != 0x80
    own = table[np.frombuffer(text.encode("utf-32-le"), np.uint32)][first.cumsum() - 1]
    return np.where(own < 0, tokens, own)[first | (own < 0)]


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    others = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return {chr(256 + others.index(byte) if byte in others else byte): bytes([byte]) for byte in range(256)}
