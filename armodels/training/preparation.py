"""From settings to what a run trains: the data, its codec and the network."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tokenizers import Tokenizer

from armodels import codecs, models
from armodels.codecs.base import Codec
from armodels.codecs.text import TextCodec
from armodels.codecs.vocabulary import own_codec
from armodels.codecs.vq import VQCodec
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.datasets import fitting
from armodels.datasets.cache import Purpose, encoded
from armodels.datasets.corpus import Corpus
from armodels.datasets.items import Found
from armodels.datasets.splits import check_readable, find_splits
from armodels.inference import checkpoint
from armodels.inference.checkpoint import Checkpoint
from armodels.models.transformer import Transformer
from armodels.models.vqvae import VQVAEConfig
from armodels.training.folder import TOKENIZER, RunFolder
from armodels.training.settings import Settings
from armodels.training.world import World

PIXEL_SIDE, VQ_SIDE = 32, 64  # what larger images shrink to by default


@dataclass(frozen=True)
class Prepared:
    found: Found
    codec: Codec
    labels: list[str]
    network: Network | None
    train: Corpus
    validation: Corpus
    """Both are in the codec's tokens or, for a VQ-VAE, in its signal's."""


def find_data(settings: Settings) -> Found:
    """Everything that can be refused before a file is decoded is refused here."""
    found = find_splits(settings.data, settings.family.kinds)
    fitting.check_options(settings.data, found.kind)
    if settings.test and not found.splits.get("test"):
        raise UserError(f"test=true needs a test set, and {found.where} has none.")
    if settings.data.mels and settings.family.network != "wavenet":
        raise UserError("data.mels is for model=wavenet.")
    if settings.data.bits == 16 and settings.family.network == "ngram":
        raise UserError("An n-gram counts 8-bit audio only.")
    if settings.data.binarize and settings.family.quantised:
        raise UserError("data.binarize is for model=pixelcnn.")
    return found


def label_names(settings: Settings, found: Found) -> list[str]:
    if not settings.model.get("conditional"):
        return []
    items = [item for split in found.splits.values() for item in split]
    if stray := next((item for item in items if item.label is None), None):
        raise UserError(f"model.conditional=true needs labels, but {stray.name} isn't in a class's sub-folder.")
    return sorted(
        {str(item.label) for item in items},
        key=lambda name: (not name.isdecimal(), name.isdecimal() and int(name), name),
    )


def new_codec(settings: Settings, found: Found) -> Codec:
    """The codec of a run that starts from nothing. A VQ-VAE in it is untrained."""
    data, items, options = settings.data, found.splits["train"], settings.model_options
    vqvae = getattr(options, "vqvae", options)
    if found.kind == "text":
        if not (data.tokenizer or "").startswith("hf:"):
            return fitting.text_codec(items, data)
        from armodels.inference.huggingface import import_tokenizer

        imported = import_tokenizer(str(data.tokenizer).removeprefix("hf:"))
        return own_codec(Tokenizer.from_str(imported.tokenizer_json), fitting.is_packed(items), imported.ends)
    quantised = isinstance(vqvae, VQVAEConfig)
    if found.kind == "audio":
        signal = fitting.audio_codec(items, data, quantised)
    else:
        signal = fitting.image_codec(items, data, *((VQ_SIDE, vqvae.factor or 4) if quantised else (PIXEL_SIDE, 1)))
    if not quantised:
        return signal
    if vqvae.perceptual and found.kind == "audio":
        raise UserError("The perceptual loss is for images. Audio always has a spectral loss.")
    return VQCodec.untrained(signal, vqvae)


def trained_codec(saved: Checkpoint, settings: Settings, found: Found) -> Codec:
    codec = saved.codec
    if codec.kind != found.kind:
        raise UserError(f"The trained model is for {codec.kind} data, but {found.where} holds {found.kind} data.")
    fitting.check_matches(settings.data, codec)
    if isinstance(codec, TextCodec) and codec.start is not None and fitting.is_packed(found.splits["train"]):
        return replace(codec, ends=[codec.start])
    return codec


def read_tokenizer(path: Path) -> Checkpoint:
    saved = checkpoint.read(path)
    if not isinstance(saved.codec, VQCodec):
        raise UserError(f"model.tokenizer={path} holds no VQ-VAE.")
    return saved


def new_network(settings: Settings, codec: Codec, labels: list[str], start: Checkpoint | None) -> Network | None:
    family = settings.family
    if family.network is None:
        return None
    domain = replace(codec.domain, labels=len(labels))
    try:
        network = models.build(family.network, family.network_options(settings.model_options), domain)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        raise UserError(
            "This model is too large for this machine's memory. `armodels check` prints its size."
        ) from None
    if start is not None and start.network is not None:
        weights = start.network.state_dict()
        if labels != start.labels:  # other classes start afresh
            fresh = {name: weight for name, weight in network.state_dict().items() if name.startswith("labels.")}
            weights = {name: weight for name, weight in weights.items() if not name.startswith("labels.")} | fresh
        if isinstance(network, Transformer) and "positions.weight" in weights:  # a context can always be shortened
            weights["positions.weight"] = weights["positions.weight"][: network.context]
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise UserError(f"The model.* options change the shape of the weights in init={settings.init}.") from None
    return network


def prepare(settings: Settings, found: Found, world: World, resumed: Checkpoint | None, folder: RunFolder) -> Prepared:
    torch.manual_seed(settings.seed)
    if resumed is not None:
        codec, labels, network = resumed.codec, resumed.labels, resumed.network
    else:
        labels = label_names(settings, found)
        source = start = world.leader_first(lambda: checkpoint.read(str(settings.init))) if settings.init else None
        if start is None and "tokenizer" in settings.model:
            source = read_tokenizer(settings.model_options.tokenizer or folder.path / TOKENIZER)
        if source is None:
            codec = codecs.restore(world.once(lambda: new_codec(settings, found).state()))
        else:
            codec = trained_codec(source, settings, found)
        torch.manual_seed(settings.seed)  # only rank 0 has drawn a VQ-VAE's weights
        network = new_network(settings, codec, labels, start)
    if isinstance(codec, VQCodec):
        codec.autoencoder.to(world.device)
    stored = codec.signal if network is None and isinstance(codec, VQCodec) else codec
    purpose: Purpose = "mirrored" if settings.data.flip and isinstance(stored, VQCodec) else "training"

    def encode() -> tuple[Corpus, Corpus]:
        train, problems = encoded(found.splits["train"], stored, purpose, labels)
        validation, more = encoded(found.splits["validation"], stored, "scoring", labels)
        if settings.test:
            more += encoded(found.splits["test"], stored, "scoring", labels)[1]
        found.unreadable += problems + more
        check_readable(found.unreadable, settings.data)
        if not len(train.tokens) or len(validation.tokens) <= len(validation) * codec.domain.first_given:
            raise UserError(f"{found.where} is too small to split into training and validation data.")
        return train, validation

    return Prepared(found, codec, labels, network, *world.leader_first(encode))
