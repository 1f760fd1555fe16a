"""One training process, started by `training.launch` with its settings on standard input."""

import json
import os
import sys
import threading

from armodels.cli.command import reporting_errors


def _die_with_parent() -> None:
    """The parent holds the run folder's lock, so a worker that outlived it could write beside a resumed run."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    with reporting_errors():
        values = json.loads(sys.stdin.readline())
        threading.Thread(target=_die_with_parent, daemon=True).start()
        from armodels.training.launch import work

        work(values)
