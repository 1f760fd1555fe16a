"""The files of an evaluation: report.json, scores.csv and report.html."""

import csv
import itertools
import json
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from armodels.files.atomic import replacing
from armodels.files.embedding import audio_tag, image_tag
from armodels.inference import figures
from armodels.inference.evaluation import Evaluation
from armodels.inference.figures import Figures
from armodels.inference.media import Media, add_reconstructions, make_media
from armodels.inference.model import Model
from armodels.inference.surprise import show_surprise

FILES = ("report.json", "scores.csv", "report.html")
MOST, LEAST = 6, 2  # documents shown from each end of the ranking


def write_report(folder: Path, model: Model, evaluation: Evaluation) -> None:
    """An earlier report in `folder` is kept, under numbered names."""
    paths = [folder / name for name in FILES]
    numbered = ([path.with_stem(f"{path.stem}-{number}") for path in paths] for number in itertools.count(1))
    for path, kept in zip(paths, next(names for names in numbered if not any(map(Path.exists, names))), strict=True):
        if path.exists():
            path.rename(kept)
    write_json(paths[0], evaluation.figures)
    rows = evaluation.ranking(model)
    # Names are absolute paths, so a spreadsheet never takes one for a formula.
    with paths[1].open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, list(rows[0][1]))
        writer.writeheader()
        writer.writerows(row for _, row in rows)
    paths[2].write_text(_page(model, evaluation, rows), encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, contents: Figures) -> None:
    with replacing(path) as file:
        file.write(json.dumps(_finite(contents), indent=2).encode() + b"\n")


def _finite(value: Any) -> Any:
    """JSON has no infinity, which an unsmoothed n-gram's loss can be. It is written as the string "inf"."""
    if isinstance(value, dict):
        return {name: _finite(part) for name, part in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _page(model: Model, evaluation: Evaluation, rows: list[tuple[int, Figures]]) -> str:
    corpus, nats, codec = evaluation.corpus, evaluation.nats, model.codec
    unit, sections, samples, copies = figures.unit(codec, model.generates), [], "", Media()
    if nats is not None:
        scores: np.ndarray = nats

        def shown(document: int, row: Figures) -> tuple[str, str, str]:
            own = scores[corpus.offsets[document] : corpus.offsets[document + 1]]
            return row["file"], f"{row[unit]:.3f} {unit.replace('_', ' ')}", show_surprise(codec, corpus[document], own)

        ends = {
            "Most surprising" if len(rows) > 1 else "Surprise": rows[:MOST],
            "Least surprising": rows[MOST:][-LEAST:],
        }
        sections = [(title, [shown(*row) for row in chosen]) for title, chosen in ends.items() if chosen]
        made = make_media(model, corpus, seed=0).samples
        samples = "" if made is None else made._repr_html_()
    if evaluation.signals is not None:
        add_reconstructions(copies, codec, evaluation.signals)
    reconstructions = [image_tag(picture, "Originals and reconstructions") for picture in copies.pictures.values()]
    reconstructions += [audio_tag(clip, codec.sample_rate) for clip in copies.clips.values()]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        figures=evaluation.figures,
        about=model.describe(),
        table=figures.table(evaluation.figures),
        kind=codec.kind,
        sections=sections,
        reconstructions="".join(reconstructions),
        samples=samples,
    )
