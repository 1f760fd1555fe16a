"""Score a model: the exact likelihood of its held-out split, of a named data set's, or of all of a path.

python -m armodels.evaluate checkpoint=runs/mnist test=true
python -m armodels.evaluate checkpoint=runs/text data.path=other/ out=report/
"""

import itertools
from pathlib import Path

from pydantic import Field

from armodels.cli.command import simple_command
from armodels.core.options import Options
from armodels.datasets.settings import SourceSettings
from armodels.inference import evaluation, figures
from armodels.inference.model import load


class EvaluationData(SourceSettings):
    batch_size: int | None = Field(None, ge=1)
    """Windows scored together. It doesn't change the figures."""


class EvaluateCommand(Options):
    checkpoint: str
    """A run folder, a checkpoint file, or hf:NAME_OR_FOLDER."""
    out: Path | None = None
    """The folder for report.json. An earlier report there is kept, under a numbered name."""
    test: bool = False
    """Score the test set instead of the validation split."""
    device: str = "auto"
    data: EvaluationData = Field(default_factory=EvaluationData)


def evaluate(options: EvaluateCommand) -> None:
    model = load(options.checkpoint, options.device)
    folder = options.out and options.out.expanduser()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    given = options.data.model_dump(exclude_unset=True, exclude={"batch_size"})
    report: figures.Figures = {"checkpoint": options.checkpoint} | evaluation.evaluate(
        model, given, options.test, options.data.batch_size
    )
    name = report["data"] if report["split"] == "all" else report["split"].capitalize()
    print(f"{name}: {figures.describe(report)}")
    if "windows" in report:
        print(
            "Windows of {length:,} tokens, each starting with the last {overlap:,} of the one before.".format(
                **report["windows"]
            )
        )
    if folder:
        path = folder / "report.json"
        if path.exists():
            path.rename(
                next(old for number in itertools.count(1) if not (old := folder / f"report-{number}.json").exists())
            )
        evaluation.write_json(path, report)
        print(f"Wrote {path}")


def main() -> None:
    simple_command(EvaluateCommand, __doc__, evaluate, {"data": "data.name", "batch_size": "data.batch_size"})
