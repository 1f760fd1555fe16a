"""Write a text Transformer as a folder that Hugging Face `transformers` loads.

python -m armodels.export checkpoint=runs/text out=exported/
"""

from pathlib import Path

from armodels.cli.command import simple_command
from armodels.core.options import Options
from armodels.inference.model import load


class ExportCommand(Options):
    checkpoint: str
    """A run folder, a checkpoint file, or hf:NAME_OR_FOLDER."""
    out: Path
    """A new or empty folder."""


def export(options: ExportCommand) -> None:
    load(options.checkpoint, "cpu").export(options.out)
    print(f"Wrote {options.out}")


def main() -> None:
    simple_command(ExportCommand, __doc__, export)
