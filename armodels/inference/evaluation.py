"""Scoring a model on a set of items: what `evaluate` reports, and a run's summary holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armodels.codecs.base import Codec
from armodels.codecs.vq import VQCodec
from armodels.core.errors import UserError
from armodels.datasets.cache import encoded, fingerprint
from armodels.datasets.corpus import Corpus
from armodels.datasets.items import Item
from armodels.datasets.settings import SourceSettings
from armodels.datasets.splits import check_readable, find_splits
from armodels.datasets.tree import find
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
    kinds, split = [model.codec.kind], "test" if test else "validation"
    elsewhere = bool(given.keys() & {"name", "path", "val_path"})
    kept = {"root", "text_field"} if given.keys() & {"name", "path"} else SourceSettings.model_fields.keys()
    trained = {name: value for name, value in model.config.get("data", {}).items() if name in kept}
    if not elsewhere and not trained:
        raise UserError("This model has no data of its own. Pass data.path=FILE_OR_FOLDER.")
    source = SourceSettings.parse(trained | given, "data.")
    if "path" in given and source.path is not None:
        if test:
            raise UserError("data.path is scored whole, so test=true doesn't apply. Give the test folder's path.")
        found, split = find(source.path, kinds, source, splits=False), "all"
        items = found.splits.get("train", [])
    else:
        found = find_splits(source, kinds)
        if split not in found.splits:
            raise UserError(f"{found.where} has no test set.")
        items = found.splits[split]
        # A split of changed data could hold what the model was trained on.
        if not elsewhere and fingerprint(items) != model.config["fingerprints"].get(split, fingerprint(items)):
            raise UserError(f"{found.where} has changed since training, and so has its {split} split. Pass data.path.")
    evaluation = score(model, items, source, found.unreadable, batch_size)
    evaluation.figures = {"split": split, "data": found.where, **evaluation.figures}
    if evaluation.nats is not None:
        name, nats = statistics.baseline(evaluation.corpus, model.codec.domain)
        tokens, size = evaluation.figures["tokens"], evaluation.figures.get("bytes", 0)
        evaluation.figures["baseline"] = {"name": name, **figures.likelihood_figures(nats, tokens, size, model.codec)}
    return evaluation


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
        labelled = bool(model.labels) and any(item.label is not None for item in items)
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
    error, units = statistics.standard_error(nats, corpus, skip)
    given = ["label"] * (corpus.labels is not None) + ["spectrogram"] * bool(codec.domain.mels)
    result |= {"standard_error": error, "standard_error_over": units, "documents": len(corpus)}
    result |= {"conditional": bool(given), "conditioned_on": given}
    if hasattr(network, "context") and codec.domain.grid is None:
        result["windows"] = dict(zip(("length", "overlap"), network.windows(0) or (), strict=True))
    return Evaluation(result, corpus, nats)
