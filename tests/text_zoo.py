"""Small text codecs of every kind, and random-weight models over them."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from armodels.codecs.text import TextCodec
from armodels.codecs.vocabulary import byte_pairs, characters, own_codec
from armodels.conformance.subject import randomise
from armodels.inference.model import Model
from armodels.models import build

CORPUS = [
    "The cat sat on the mat, and the other cat ate.\n\n  Then it's 1234 o'clock!\n",
    "Le café est fermé. Привет, мир. 日本語の文章。🙂 aaaaaaaa aaaa abababab\n",
] * 6
OWN = ("chars", "bytes", "bpe")
SPECIAL = ["<s>", "</s>", "<|user|>", "<|bot|>"]


@cache
def own(kind, packed=True):
    tokenizer = byte_pairs(CORPUS, 340) if kind == "bpe" else characters(CORPUS, 257 if kind == "bytes" else 1000)
    return own_codec(tokenizer, packed)


@cache
def foreign(style):
    """As other projects' tokenizers are: byte-level, or SentencePiece in its newer and its older conversion."""
    if style == "byte_level":
        tokenizer = byte_pairs(CORPUS, 340)
    else:
        learner = Tokenizer(models.BPE())
        learner.pre_tokenizer = pre_tokenizers.Metaspace()
        learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=120, show_progress=False))
        learnt = json.loads(learner.to_str())["model"]
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + list(learnt["vocab"])
        numbers = {token: number for number, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.BPE(numbers, list(map(tuple, learnt["merges"])), byte_fallback=True))
        if style == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    start, end = map(tokenizer.token_to_id, SPECIAL[:2])
    if style != "byte_level":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    return TextCodec(tokenizer.to_str(), tokenizer.get_vocab_size(), ends=[end], opening=start)


def random_model(codec, name="transformer", gain=1.0, **options):
    if name == "transformer":
        options = {"layers": 2, "width": 32, "heads": 4, "context": 64, **options}
    return Model(randomise(build(name, options, codec.domain), gain).eval(), codec, precision=32)
