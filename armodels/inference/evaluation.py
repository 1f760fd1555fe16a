"""A model's report on a set of items: what `evaluate` prints, and a run's summary holds."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from armodels.codecs.vq import VQCodec
from armodels.core.errors import UserError
from armodels.datasets.cache import encoded, fingerprint
from armodels.datasets.items import Item, find
from armodels.datasets.pieces import scoring_pieces
from armodels.datasets.settings import SourceSettings
from armodels.datasets.splits import check_readable, find_splits
from armodels.files.atomic import replacing
from armodels.inference import figures
from armodels.inference.figures import Figures
from armodels.inference.model import Model


def evaluate(model: Model, given: dict[str, Any], test: bool = False, batch_size: int | None = None) -> Figures:
    """Score all of `given["path"]`, a named data set's held-out split, or the split that the run itself held out."""
    kinds, split = [model.codec.kind], "test" if test else "validation"
    trained = {
        name: value for name, value in model.config.get("data", {}).items() if name in SourceSettings.model_fields
    }
    elsewhere = bool(given.keys() & {"name", "path", "val_path"})
    if elsewhere:
        trained = {name: trained[name] for name in trained.keys() & {"root", "text_field"}}
    elif not trained:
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
    check_readable(found.unreadable, source)
    return {"split": split, "data": found.where, **report(model, items, source, batch_size)}


def report(model: Model, items: Sequence[Item], source: SourceSettings, batch_size: int | None = None) -> Figures:
    codec, result = model.codec, {}
    if model.generates:
        network = model.network
        labelled = bool(model.labels) and any(item.label is not None for item in items)
        if labelled and (stray := next((item for item in items if item.label not in model.labels), None)):
            raise UserError(f"{stray.name} isn't under one of this model's labels: {', '.join(model.labels)}.")
        corpus, problems = encoded(items, codec, "scoring", model.labels if labelled else ())
        check_readable(problems, source)
        pieces = scoring_pieces(corpus, network)
        if not len(pieces):
            raise UserError("There is nothing to score: the data is empty.")
        result = figures.likelihood_figures(figures.likelihood_sums(network, codec, corpus, pieces, batch_size), codec)
        given = ["label"] * labelled + ["spectrogram"] * bool(codec.domain.mels)
        result |= {"documents": len(corpus), "conditional": bool(given), "conditioned_on": given}
        if hasattr(network, "context") and codec.domain.grid is None:
            result["windows"] = dict(zip(("length", "overlap"), network.windows(0) or (), strict=True))
    if isinstance(codec, VQCodec):
        corpus, problems = encoded(items, codec.signal, "scoring")
        check_readable(problems, source)
        if not len(corpus):
            raise UserError("There is nothing to score: the data is empty.")
        quality = figures.reconstruction_figures(
            figures.reconstruction_sums(codec, [corpus[at] for at in range(len(corpus))])
        )
        result |= {"reconstruction": quality} if model.generates else quality | {"documents": len(corpus)}
    return result


def write_json(path: Path, contents: Figures) -> None:
    with replacing(path) as file:
        file.write(json.dumps(_finite(contents), indent=2, ensure_ascii=False).encode(errors="replace") + b"\n")


def _finite(value: Any) -> Any:
    """JSON has no infinity, which an unsmoothed n-gram's loss can be. It is written as the string "inf"."""
    if isinstance(value, dict):
        return {name: _finite(part) for name, part in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
