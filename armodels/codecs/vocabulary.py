"""Learning a text codec from training documents: characters, bytes or BPE."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from armodels.codecs.text import TextCodec, text_of

END = "<|endoftext|>"
MIN_COUNT = 5  # a rarer character is spelt in bytes, which also trains the bytes for characters never seen


def characters(documents: Iterable[str], limit: int) -> Tokenizer:
    """Token b is byte b; then come the commonest characters beyond ASCII, up to `limit` tokens in all."""
    counts: Counter[str] = Counter()
    for document in documents:
        if not document.isascii():
            counts.update(text_of(document))
    common = [symbol for symbol, count in counts.most_common() if count >= MIN_COUNT and not symbol.isascii()]
    spelling = [chr(byte) if byte < 128 else f"<0x{byte:02X}>" for byte in range(256)]
    tokens = spelling + sorted(common[: max(0, limit - len(spelling) - 1)])
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def byte_pairs(documents: Iterable[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 1, min_frequency=2, initial_alphabet=alphabet, show_progress=False)
    lines = (line for document in documents for line in text_of(document).splitlines(keepends=True))
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer


def own_codec(tokenizer: Tokenizer, packed: bool, ends: Sequence[int] = ()) -> TextCodec:
    """A codec for a network trained here. One token starts a sequence and, in a `packed` corpus, ends a document."""
    if not ends:
        tokenizer.add_special_tokens([END])
        ends = [tokenizer.get_vocab()[END]]
    tokenizer.post_processor = None  # the network supplies its own start
    vocab = max(tokenizer.get_vocab().values()) + 1
    return TextCodec(tokenizer.to_str(), vocab, start=ends[0], ends=list(ends[:1]) if packed else [])
