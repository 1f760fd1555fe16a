"""The processes of a run, and the few things that they agree on outside the backward pass."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from armodels.core.errors import UserError
from armodels.training.settings import TrainerSettings

PATIENCE = timedelta(days=1)  # the others wait while rank 0 encodes data; a dead rank is noticed at once regardless


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    group: Any = None
    """A gloo group, so that agreeing on a flag never waits for a GPU."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def once[T](self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`, and every rank gets its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def leader_first[T](self, work: Callable[[], T]) -> T:
        """Every rank does `work`, the others after rank 0 has filled the caches."""
        done: list[T] = []
        self.once(lambda: done.append(work()))
        return done[0] if done else work()

    def sum(self, values: Tensor) -> Tensor:
        values = values.cpu()
        if self.size > 1:
            dist.all_reduce(values, group=self.group)
        return values


def find_accelerator(settings: TrainerSettings) -> str:
    if settings.accelerator == "cpu" or (settings.accelerator == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise UserError(f"trainer.accelerator={settings.accelerator}, but PyTorch finds no GPU.")
    return "cuda"


def local_devices(settings: TrainerSettings) -> int:
    gpus = torch.cuda.device_count() if find_accelerator(settings) == "cuda" else None
    devices = (gpus or 1) if settings.devices == "auto" else settings.devices
    if gpus is not None and devices > gpus:
        raise UserError(f"trainer.devices={devices}, but this machine has {gpus} GPUs.")
    return devices


def launched() -> bool:
    """Whether torchrun, srun or armodels itself started this process as one of several."""
    if "LOCAL_WORLD_SIZE" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        _adopt_slurm()
    return "LOCAL_WORLD_SIZE" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def _adopt_slurm() -> None:
    """Restate SLURM's variables as torchrun's, so that there is one way to join."""
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    slurm = SLURMEnvironment(auto_requeue=False)
    values = {
        "MASTER_ADDR": slurm.main_address,
        "MASTER_PORT": slurm.main_port,
        "RANK": slurm.global_rank(),
        "LOCAL_RANK": slurm.local_rank(),
        "GROUP_RANK": slurm.node_rank(),
        "WORLD_SIZE": slurm.world_size(),
        "LOCAL_WORLD_SIZE": slurm.world_size() // int(os.environ["SLURM_NNODES"]),
    }
    os.environ.update({name: str(value) for name, value in values.items()})


@contextmanager
def joined(settings: TrainerSettings) -> Iterator[World]:
    kind = find_accelerator(settings)
    several = launched()
    size, local_size = (int(os.environ[name]) if several else 1 for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if settings.num_nodes not in (None, size // local_size):
        raise UserError(f"trainer.num_nodes={settings.num_nodes} needs that many nodes started by torchrun or srun.")
    device = (
        torch.device("cpu") if kind == "cpu" else torch.device(kind, int(os.environ["LOCAL_RANK"]) if several else 0)
    )
    if not several:
        yield World(device)
        return
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    try:
        yield World(device, dist.get_rank(), size, local_size, dist.new_group(backend="gloo", timeout=PATIENCE))
    finally:
        dist.destroy_process_group()
