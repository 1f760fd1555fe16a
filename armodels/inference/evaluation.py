"""Scoring a model on a set of items: what `evaluate` reports, and a run's summary holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from armodels.codecs.base import Codec
from armodels.codecs.vq import VQCodec
from armodels.core.errors import UserError
from armodels.datasets.cache import encoded
from armodels.datasets.corpus import Corpus
from armodels.datasets.items import Item
from armodels.datasets.settings import MOVABLE, SourceSettings
from armodels.datasets.splits import check_readable, find_splits, fingerprints
from armodels.datasets.tree import find
from armodels.files.text import read_text
from armodels.inference import figures, scoring, statistics
from armodels.inference.figures import Figures
from armodels.inference.model import Model


@dataclass
class Evaluation:
    figures: Figures
    corpus: Corpus
    nats: np.ndarray | None = None
    """For each token of `corpus`. None for a VQ-VAE on its own."""
    signals: Corpus | None = None
    """For a VQ model, the pixels or samples."""
    errors: np.ndarray | None = None
    """And each document's mean squared error."""

    def ranking(self, model: Model) -> list[tuple[int, Figures]]:
        """Each document's number and scores, the worst first."""
        corpus, codec, rows = self.corpus, model.codec, []
        skip = int(codec.domain.first_given)
        for document, name in enumerate(corpus.names):
            row: Figures = {"file": name}
            if self.nats is not None:
                tokens = corpus[document][skip:]
                if not len(tokens):
                    continue
                nats = self.nats[corpus.offsets[document] : corpus.offsets[document + 1]].sum(dtype=np.float64)
                row |= figures.likelihood_figures(float(nats), len(tokens), figures.text_bytes(codec, tokens), codec)
            if self.errors is not None:
                row["psnr"] = figures.psnr(float(self.errors[document]))
            rows.append((document, row))
        unit = figures.unit(codec, model.generates)
        return sorted(rows, key=lambda pair: pair[1][unit], reverse=model.generates)


def evaluate(model: Model, given: dict[str, Any], test: bool = False, batch_size: int | None = None) -> Evaluation:
    """Score all of `given["path"]`, a named data set's held-out split, or the split that the run itself held out."""
    if given.get("name") == "mnist_binary":  # MNIST, for a codec that binarises
        if not getattr(model.codec, "binarize", None):
            raise UserError("data=mnist_binary needs a model of binary images. Use data=mnist.")
        given = given | {"name": "mnist"}
    kinds, split = [model.codec.kind], "test" if test else "validation"
    trained = {
        name: value for name, value in model.config.get("data", {}).items() if name in SourceSettings.model_fields
    }
    trained |= _present_location(model)
    own = "path" not in given and given.get("name") in (None, None if trained.get("path") else trained.get("name"))
    if own and not trained:
        raise UserError("This model has no data of its own. Pass data.path=FILE_OR_FOLDER.")
    if unsplit := given.keys() & {"val_path", "val_fraction"}:
        raise UserError(f"data.{min(unsplit)} is for training. To score other data, pass data.path.")
    kept = trained if own else {name: trained[name] for name in trained.keys() & {"root", "text_field"}}
    source = SourceSettings.parse(kept | given, "data.")
    if "path" in given and source.path is not None:
        if test:
            raise UserError("data.path is scored whole, so test=true doesn't apply. Give the test folder's path.")
        found, split = find(source.path, kinds, source, splits=False), "all"
        items = found.splits.get("train", [])
    else:
        found = find_splits(source, kinds)
        if split not in found.splits:
            raise UserError(f"{found.where} has no test set.")
        items, now = found.splits[split], fingerprints(found)
        # A split of changed data could hold what the model was trained on.
        if own and any(now[name] != model.config["fingerprints"].get(name, now[name]) for name in ("train", split)):
            raise UserError(f"{found.where} has changed since training, and so may its {split} split. Pass data.path.")
    evaluation = score(model, items, source, found.unreadable, batch_size)
    evaluation.figures = {"split": split, "data": found.where, **evaluation.figures}
    if evaluation.nats is not None:
        name, nats = statistics.baseline(evaluation.corpus, model.codec.domain)
        tokens, size = evaluation.figures["tokens"], evaluation.figures.get("bytes", 0)
        evaluation.figures["baseline"] = {"name": name, **figures.likelihood_figures(nats, tokens, size, model.codec)}
    return evaluation


def _present_location(model: Model) -> dict[str, Any]:
    """Resuming records in the run folder where data has moved to, and leaves an earlier best checkpoint as it was."""
    path = model.path and model.path.parent.parent / "config.yaml"
    if path is None or not path.is_file():
        return {}
    with suppress(yaml.YAMLError, TypeError, KeyError):
        data = yaml.safe_load(read_text(path))["data"]
        return {name: data[name] for name in MOVABLE}
    return {}


def score(
    model: Model,
    items: Sequence[Item],
    source: SourceSettings,
    unreadable: Sequence[str] = (),
    batch_size: int | None = None,
) -> Evaluation:
    codec, left_out = model.codec, dict.fromkeys(unreadable)

    def corpus_of(codec: Codec, labels: Sequence[str] = ()) -> Corpus:
        corpus, problems = encoded(items, codec, "scoring", labels)
        left_out.update(dict.fromkeys(problems))
        check_readable(list(left_out), source)
        if corpus.lengths.max(initial=0) <= codec.domain.first_given:
            raise UserError("There is nothing to score: the data is empty.")
        return corpus

    signals = corpus_of(codec.signal) if isinstance(codec, VQCodec) else None
    if model.generates:
        labelled = any(item.label in model.labels for item in items)
        if not labelled:
            model.require_unconditional("Scoring data without labels")
        if labelled and (stray := next((item for item in items if item.label not in model.labels), None)):
            raise UserError(f"{stray.name} isn't under one of this model's labels: {', '.join(model.labels)}.")
        evaluation = _likelihood(model, corpus_of(codec, model.labels if labelled else ()), batch_size)
    else:
        assert signals is not None
        evaluation = Evaluation({"documents": len(signals)}, signals)
    if isinstance(codec, VQCodec) and signals is not None:
        errors, sums = figures.reconstruction_sums(codec, [signals[document] for document in range(len(signals))])
        quality = figures.reconstruction_figures(sums)
        evaluation.figures |= {"reconstruction": quality} if model.generates else quality
        evaluation.signals, evaluation.errors = signals, errors
    if left_out:
        evaluation.figures["left_out"] = list(left_out)
    return evaluation


def _likelihood(model: Model, corpus: Corpus, batch_size: int | None) -> Evaluation:
    network, codec = model.network, model.codec
    skip = int(codec.domain.first_given)
    nats = scoring.corpus_nats(network, corpus, batch_size)
    firsts = corpus.tokens[corpus.offsets[:-1][corpus.lengths > 0]] if skip else corpus.tokens[:0]
    size = figures.text_bytes(codec, corpus.tokens) - figures.text_bytes(codec, firsts)
    result = figures.likelihood_figures(float(nats.sum(dtype=np.float64)), len(nats) - len(firsts), size, codec)
    error, units = statistics.standard_error(nats, corpus, skip, codec.kind == "image")
    given = ["label"] * (corpus.labels is not None) + ["spectrogram"] * bool(codec.domain.mels)
    result |= {"standard_error": error, "standard_error_over": units, "documents": len(corpus)}
    result |= {"conditional": bool(given), "conditioned_on": given}
    if model.labels and corpus.labels is None:
        result["without_labels"] = True
    if hasattr(network, "context") and codec.domain.grid is None:
        result["windows"] = dict(zip(("length", "overlap"), network.windows(0) or (), strict=True))
    return Evaluation(result, corpus, nats)
