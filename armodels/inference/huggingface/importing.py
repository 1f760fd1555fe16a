"""Loading a Hugging Face model or tokenizer."""

from armodels.codecs.text import TextCodec
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.core.weights import Uninitialised
from armodels.inference.huggingface.config import read_config
from armodels.inference.huggingface.source import CONFIG, Source
from armodels.inference.huggingface.tokenizer import read_codec
from armodels.inference.huggingface.weights import read_weights
from armodels.models.transformer import Transformer


def import_model(name_or_folder: str) -> tuple[TextCodec, Network]:
    """The codec, and the network in fp32 and eval mode. The config and tokenizer are checked before any weight."""
    source = Source.open(name_or_folder)
    contents = source.json(CONFIG, required=True)
    layout, config = read_config(contents)
    if not isinstance(vocab := contents.get("vocab_size"), int):
        raise UserError(f"hf:{source.name} has no vocab_size in its {CONFIG}.")
    codec = read_codec(source, vocab)
    with Uninitialised():
        network = Transformer(config, codec.domain)
    read_weights(network, layout, source)
    return codec, network.eval()


def import_tokenizer(name_or_folder: str) -> TextCodec:
    """The tokenizer alone, from a model of any architecture."""
    return read_codec(Source.open(name_or_folder))
