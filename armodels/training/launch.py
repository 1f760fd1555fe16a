"""Starting a run: claiming its folder, then training in this process or in one new process for each device."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from armodels import models
from armodels.core.collector import collector_paused
from armodels.core.errors import UserError
from armodels.training.folder import TOKENIZER, RunFolder, fresh_folder
from armodels.training.settings import Settings
from armodels.training.world import joined, launched, local_devices

GRACE_SECONDS = 20.0
WORKER = "armodels.cli.worker"


class WorkersFailed(UserError):
    """The workers have already said why."""

    def __init__(self, status: int) -> None:
        super().__init__(f"Training stopped with exit status {status}.")
        self.status = status


def launch(settings: Settings, resumed: RunFolder | None = None, apart: bool = False) -> Path:
    """Train, and give the run folder. With `apart`, a crash or a kill of the run leaves this process standing."""
    devices = 1 if launched() else local_devices(settings.trainer)
    with ExitStack() as stack:
        if devices > 1 or apart:
            if settings.model["name"].startswith(models.OUTSIDE) and not settings.network:
                raise UserError("Other processes must import your class, so name it as network=FILE.py:Class.")
            folder = _claim(settings, resumed, stack)
            _supervise(settings, folder, devices)
        else:
            world = stack.enter_context(joined(settings.trainer))
            folder = world.once(lambda: _claim(settings, resumed, stack))
            with collector_paused():
                from armodels.training.run import run  # Lightning is slow to import, and bad options needn't wait

            run(settings.model_copy(update={"out": folder.path}), folder, world)
    return folder.path


def _claim(settings: Settings, resumed: RunFolder | None, stack: ExitStack) -> RunFolder:
    folder = resumed or RunFolder(fresh_folder(settings.out, settings.model["name"]))
    stack.enter_context(folder.held())
    if resumed is None:
        folder.write_settings(settings.model_copy(update={"out": folder.path}))

        def tidy(kind: type[BaseException] | None, *_: object) -> None:
            """A run refused before its first step gives its folder back, so the corrected command can use it."""
            started = any(folder.path.glob("**/metrics.csv")) or any(folder.path.glob("**/*.ckpt"))
            if kind is not None and issubclass(kind, Exception) and not started:
                for made in ("wandb", TOKENIZER):
                    shutil.rmtree(folder.path / made, ignore_errors=True)
                for made in ("config.yaml", ".lock"):
                    (folder.path / made).unlink(missing_ok=True)
                with suppress(OSError):
                    folder.path.rmdir()

        stack.push(tidy)
    return folder


def _supervise(settings: Settings, folder: RunFolder, devices: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"OMP_NUM_THREADS": max(1, torch.get_num_threads() // devices), "GROUP_RANK": 0}
    shared |= {"WORLD_SIZE": devices, "LOCAL_WORLD_SIZE": devices, "MASTER_PORT": port}
    values = json.dumps(settings.model_dump(mode="json") | {"out": str(folder.path)})
    workers = []
    for rank in range(devices):
        variables = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        environment = os.environ | variables | {"MASTER_ADDR": "127.0.0.1"}
        # The pipe stays open for as long as this process lives, which is how a worker knows that it was killed.
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", WORKER], env=environment, stdin=subprocess.PIPE, text=True
        )
        print(values, file=worker.stdin, flush=True)
        workers.append(worker)

    received = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, forward))
        for worker in workers:
            stack.enter_context(worker)
            stack.callback(worker.kill)
        while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
            time.sleep(0.05)
        with suppress(subprocess.TimeoutExpired):  # rank 0 may still be saying what went wrong
            statuses.insert(0, workers[0].wait(GRACE_SECONDS))
    if received:
        raise WorkersFailed(128 + received[0])
    if status := next(filter(None, statuses), 0):
        if status < 0:
            raise UserError(
                f"A training process was killed by signal {-status}. If memory ran out, lower data.batch_size."
            )
        raise WorkersFailed(status)
