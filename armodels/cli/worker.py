"""One training process, started by `training.launch` with its settings on standard input."""

import json
import os
import sys
import threading

from armodels.cli.command import reporting_errors
from armodels.core.collector import starting_process


def _die_with_parent() -> None:
    """The parent holds the run folder's lock, so a worker that outlived it could write beside a resumed run."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    with reporting_errors():
        values = json.loads(sys.stdin.readline())
        threading.Thread(target=_die_with_parent, daemon=True).start()
        with starting_process():
            from armodels import models
            from armodels.training.folder import RunFolder
            from armodels.training.run import run
            from armodels.training.settings import Settings
            from armodels.training.world import joined

        settings = Settings.parse(values)
        assert settings.out is not None
        if settings.network:
            models.trust(settings.network)
        with joined(settings.trainer) as world:
            run(settings, RunFolder(settings.out), world)
