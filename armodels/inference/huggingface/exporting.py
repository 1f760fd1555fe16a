"""Writing a folder that `transformers` loads."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from safetensors.torch import save_file

from armodels.codecs.base import Codec
from armodels.codecs.text import TextCodec
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.inference.huggingface.config import write_config
from armodels.inference.huggingface.source import CONFIG, GENERATION, WEIGHTS
from armodels.inference.huggingface.tokenizer import token_fields, write_codec
from armodels.inference.huggingface.weights import write_weights
from armodels.models import network_name
from armodels.models.transformer import Transformer


def export_model(network: Network, codec: Codec, folder: Path) -> None:
    """Write `folder`, which must be new or empty. It appears whole, or not at all."""
    if not isinstance(network, Transformer) or not isinstance(codec, TextCodec):
        raise UserError(
            f"Only a Transformer of text can be exported, and this is model={network_name(network)} of {codec.kind}."
        )
    if network.domain.labels:
        raise UserError("model.conditional=true can't be exported: transformers has no input for a label.")
    layout, fields = write_config(network.config)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and is not an empty folder. Choose another.")
    tokens = token_fields(codec)
    files = {
        CONFIG: json.dumps({**fields, "vocab_size": codec.vocab, "torch_dtype": "float32", **tokens}, indent=2),
        GENERATION: json.dumps(tokens, indent=2),
        **write_codec(codec, network.context),
    }
    target = folder.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", f".{target.name}.", target.parent) as scratch:
            partial = Path(scratch) / "model"  # the scratch folder itself is private to its owner
            partial.mkdir()
            for name, text in files.items():
                (partial / name).write_text(text, encoding="utf-8", newline="")
            save_file(write_weights(network, layout), partial / WEIGHTS, {"format": "pt"})
            shutil.copymode(partial / CONFIG, partial / WEIGHTS)  # and so is the file that safetensors writes
            partial.replace(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder} can't be written: {getattr(error, 'strerror', None) or error}.") from None
