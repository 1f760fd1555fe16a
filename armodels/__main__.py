"""Autoregressive models of text, images and audio.

    armodels train model=transformer
    armodels sample checkpoint=RUN
    armodels evaluate checkpoint=RUN
    armodels check model=pixelcnn
    armodels export checkpoint=RUN out=FOLDER
    armodels dashboard entity=TEAM

Each command has its own --help.
"""

import sys
from importlib import import_module

from armodels.core.collector import starting_process

COMMANDS = {
    "train": "training",
    "sample": "sampling",
    "evaluate": "evaluating",
    "check": "checking",
    "export": "exporting",
    "dashboard": "dashboards",
}


def run(name: str) -> None:
    with starting_process():
        command = import_module(f"armodels.cli.{COMMANDS[name]}")
    command.main()


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print(__doc__)
    elif name in COMMANDS:
        run(name)
    else:
        sys.exit(f"Error: Unknown command '{name}'. Choose from: {', '.join(COMMANDS)}.")


if __name__ == "__main__":
    main()
