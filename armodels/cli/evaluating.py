"""Score a model: the exact likelihood of its held-out split, of a named data set's, or of all of a path.

python -m armodels.evaluate checkpoint=runs/mnist test=true
python -m armodels.evaluate checkpoint=runs/text data.path=other/ out=report/
"""

from pathlib import Path

from pydantic import Field

from armodels.cli.command import simple_command
from armodels.cli.opening import Opening
from armodels.datasets.settings import SourceSettings
from armodels.inference import evaluation, figures
from armodels.inference.model import load
from armodels.inference.reporting import write_report


class EvaluationData(SourceSettings):
    batch_size: int | None = Field(None, ge=1)
    """Windows scored together. It doesn't change the figures."""


class EvaluateCommand(Opening):
    out: Path = Path("report")
    """The folder for the report. An earlier one there is kept, under numbered names."""
    test: bool = False
    """Score the test set instead of the validation split."""
    data: EvaluationData = Field(default_factory=EvaluationData)


def evaluate(options: EvaluateCommand) -> None:
    model = load(options.checkpoint, options.device, network=options.network)
    folder = options.out.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    given = options.data.model_dump(exclude_unset=True, exclude={"batch_size"})
    result = evaluation.evaluate(model, given, options.test, options.data.batch_size)
    report = result.figures = {"checkpoint": options.checkpoint} | result.figures
    print(report["data"] + ("" if report["split"] == "all" else f", {report['split']} split"))
    for name, value in figures.table(report):
        print(f"  {name:9} {value}", flush=True)
    write_report(folder, model, result)
    print(f"Wrote report.html, report.json and scores.csv in {folder}")


def main() -> None:
    simple_command(EvaluateCommand, __doc__, evaluate, {"data": "data.name", "batch_size": "data.batch_size"})
