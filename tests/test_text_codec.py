"""Text codecs: any text goes in and comes back, whole or streamed."""

import random

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from text_zoo import CORPUS, OWN, foreign, own
from tokenizers import Tokenizer, models

from armodels import UserError, codecs
from armodels.codecs.text import PIECE, TextCodec
from armodels.codecs.vocabulary import END, MIN_COUNT, byte_pairs, characters, own_codec

TRICKY = [
    END,
    "<0xC3>",
    "<0x41>",
    "Ġ",
    "▁",
    "\r\n",
    "\0",
    " ",
    "é",
    "e\u0301",
    "日本語",
    "🙂",
    "\ufffd",
    "\ufeff",
    "مرحبا",
]
TEXTS = st.lists(st.text() | st.sampled_from(TRICKY)).map("".join)
each_kind = pytest.mark.parametrize("kind", OWN)


@each_kind
@given(text=TEXTS)
@example(text="".join(TRICKY))
@example(text="".join(map(chr, range(0x300))))
def test_round_trip_with_special_tokens_as_text(kind, text):
    codec = own(kind)
    tokens = codec.encode(text)
    assert tokens.dtype == torch.long and codec.start not in tokens.tolist()
    assert codec.decode(tokens) == text


@pytest.mark.parametrize("style", ["byte_level", "metaspace", "prepended"])
@given(text=TEXTS)
def test_other_tokenizers_round_trip(style, text):
    codec, text = foreign(style), "<s></s>" + text.replace("▁", "")  # SentencePiece reads ▁ as a space
    tokens = codec.encode(text)
    assert not {codec.opening, *codec.ends} & set(tokens[len(codec.prefix) :].tolist())
    assert codec.decode(tokens) == text


@each_kind
@given(text=TEXTS, size=st.integers(1, 4))
def test_streaming_gives_each_character_whole_and_at_once(kind, text, size):
    codec = own(kind)
    decoder, shown, arrived = codec.decoder(), "", 0
    for chunk in codec.encode(text).split(size):
        shown += decoder.push(chunk)
        arrived += sum(len(codec.pieces[token]) for token in chunk.tolist())
        assert shown == text.encode()[:arrived].decode(errors="ignore")
    assert shown == text


@given(data=st.binary())
@example(data=b"a\xffb\xe6\x97c\xed\xa0\x80\xc3")
def test_invalid_bytes_are_dropped(data):
    assert own("bytes").decode(torch.tensor(list(data), dtype=torch.long)) == data.decode(errors="ignore")


def test_common_characters_are_tokens_and_rare_ones_bytes():
    codec = own_codec(characters(["é" * MIN_COUNT + "ü" * (MIN_COUNT - 1)], 1000), packed=False)
    assert codec.vocab == 258
    assert codec.encode("aéü☃").tolist() == [ord("a"), 256, *"ü☃".encode()]
    assert own("bytes").encode("aé").tolist() == list("aé".encode())


def test_vocabularies_keep_to_their_limits():
    assert own_codec(characters(CORPUS, 260), False).vocab == 260
    assert own_codec(byte_pairs(CORPUS, 300), False).vocab == 300
    assert len(own("bpe").encode(CORPUS[0])) < len(CORPUS[0]) / 1.5


def long_text(shape):
    words = random.Random(0).choices([*" ".join(CORPUS).split(" "), "\n", "   ", END], k=PIECE // 2)
    return {"words": " ".join(words), "unspaced": "".join(words), "one_word": "b" + "a" * 2 * PIECE}[shape]


@pytest.mark.parametrize("shape", ["words", "unspaced", "one_word"])
@pytest.mark.parametrize("kind", ["chars", "bpe", "metaspace", "prepended"])
def test_a_long_text_tokenises_as_the_whole(kind, shape):
    codec, text = own(kind) if kind in OWN else foreign(kind), long_text(shape)
    assert len(text) > 2 * PIECE
    assert codec.encode(text).tolist() == codec.tokenizer.encode(text).ids


@each_kind
def test_only_packed_documents_get_an_end_token(kind):
    documents = ["the cat", "", END, *map(str, range(70))]
    for packed in (True, False):
        codec = own(kind, packed)
        expected = [codec.encode(document).tolist() + [codec.start] * packed for document in documents]
        assert [row.tolist() for row in codec.encode_corpus(documents, training=True)] == expected


@each_kind
def test_a_restored_codec_reads_files_alike(kind, tmp_path):
    (tmp_path / "a.txt").write_text(CORPUS[1] + END, encoding="utf-8")
    assert codecs.restore(own(kind).state()).encode(tmp_path / "a.txt").equal(own(kind).encode(CORPUS[1] + END))


@pytest.mark.parametrize(
    "use", [own("chars").encode, lambda text: characters([text], 300), lambda text: byte_pairs([text], 300)]
)
def test_half_a_surrogate_pair_is_refused(use):
    with pytest.raises(UserError, match="surrogate"):
        use("\ud83d" * MIN_COUNT)


def test_other_values_and_lossy_tokenizers_are_refused():
    with pytest.raises(UserError, match="not int"):
        own("chars").encode(123)
    words = Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))
    with pytest.raises(UserError, match="can't spell"):
        TextCodec(words.to_str(), 2).decoder()
