"""Print a model's size, and prove that it is causal, normalised, and sampled correctly by every engine.

    python -m armodels.check model=pixelcnn data=cifar10 size=base
    python -m armodels.check model=transformer model.layers=80 model.width=8192 model.heads=64 model.kv_heads=8
    python -m armodels.check checkpoint=runs/text
    python -m armodels.check network=my_model.py:MyNetwork data=digits out=pictures/

It takes the train command's options, reads no data, and exits non-zero if a probe fails. With out=FOLDER, it also
draws the receptive field.
"""

import argparse
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from armodels import conformance, models
from armodels.cli import configs, resolving
from armodels.cli.command import reporting_errors, split, wants_help
from armodels.codecs.base import Codec
from armodels.codecs.image import ImageCodec
from armodels.codecs.vq import VQCodec
from armodels.conformance import probes
from armodels.conformance.field import measure_field
from armodels.conformance.subject import Subject
from armodels.core.domain import Domain
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.core.weights import Uninitialised
from armodels.datasets.fitting import audio_codec
from armodels.datasets.named import NAMED
from armodels.inference import checkpoint
from armodels.inference.huggingface import import_tokenizer
from armodels.inference.model import load
from armodels.inference.sizing import describe_size
from armodels.training.preparation import read_tokenizer
from armodels.training.settings import Settings

NO_NETWORK = "A VQ-VAE isn't autoregressive, so there is nothing to probe. Check model=vq_transformer instead."


def assumed_domain(settings: Settings) -> Domain:
    """What the data would give, as far as the options tell."""
    data, options = settings.data, settings.model_options
    labels = 10 if settings.model.get("conditional") else 0
    if settings.init:
        start = checkpoint.read(settings.init)
        return replace(start.codec.domain, labels=labels and (len(start.labels) or labels))
    kind = NAMED[data.name][0] if data.name in NAMED and not data.path else settings.family.kinds[0]
    if kind not in settings.family.kinds:
        raise UserError(
            f"This model reads {' or '.join(settings.family.kinds)} data, but data={data.name} is {kind} data."
        )
    if kind == "text":
        vocab = data.vocab_size or (2048 if data.tokenizer == "bpe" else 257)
        if (data.tokenizer or "").startswith("hf:"):
            vocab = import_tokenizer(str(data.tokenizer).removeprefix("hf:")).vocab
        return Domain(vocab, start=vocab - 1)
    side, channels = (32, 3) if data.name == "cifar10" or data.path else (28, 1)
    codec: Codec = ImageCodec(*(data.image_size or (side, side)), data.channels or channels, data.binarize)
    if kind == "audio":
        codec = audio_codec([], data, settings.family.quantised)
    if settings.family.quantised:
        codec = (
            read_tokenizer(options.tokenizer).codec if options.tokenizer else VQCodec.untrained(codec, options.vqvae)
        )
    return replace(codec.domain, labels=labels)


def check(arguments: list[str], config_dir: str | None) -> bool:
    given = dict(map(split, arguments))
    out = given.pop("out", None)
    trained: Network | None = None
    if "checkpoint" in given:
        if extra := given.keys() - {"checkpoint", "network"}:
            raise UserError(f"{min(extra)}= doesn't apply to a checkpoint.")
        loaded = load(given["checkpoint"], "cpu", network=given.get("network"))
        network = trained = loaded.network if loaded.generates else None
    else:
        if "model" not in given and "recipe" not in given:
            given["model"] = resolving.default_model(given)
        settings = resolving.settings_of(
            configs.compose([f"{key}={value}" for key, value in given.items()], config_dir),
            resolving.chooses_data(list(given)),
        )
        family, network = settings.family, None
        if family.network is not None:
            domain = assumed_domain(settings)
            # A user's class needn't work on the meta device.
            with torch.device("meta" if family.network in models.NETWORKS else "cpu"), Uninitialised():
                network = models.build(family.network, family.network_options(settings.model_options), domain)
    if network is None:
        raise UserError(NO_NETWORK)
    print(f"{type(network).__name__}: {describe_size(network)}", flush=True)
    subject, changes = Subject(type(network), network.config, network.domain).affordable(network)
    if changes:
        print(f"Too large to probe in float64, so probing the same design at {changes}.", flush=True)
    results = conformance.check(subject)
    if trained is not None:
        own = trained
        results = chain(
            results, (conformance.run_probe(name, lambda: probes.trained_engines(own)) for name in ["own weights"])
        )
    passed = True
    for result in results:
        print(f"{'pass' if result.passed else 'FAIL'}  {result.name}: {result.detail}", flush=True)
        passed &= result.passed
    if out is not None:
        path = Path(out).expanduser() / "receptive_field.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        measure_field(subject).save(path)
        print(f"Wrote {path}")
    return passed


def main() -> None:
    with reporting_errors():
        if wants_help():
            print(__doc__)
            return
        parser = argparse.ArgumentParser(prog="armodels check", add_help=False)
        parser.add_argument("-cd", "--config-dir")
        flags, arguments = parser.parse_known_args()
        if not check(arguments, flags.config_dir):
            sys.exit(1)
