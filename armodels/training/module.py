"""The Lightning module that trains every network."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from armodels.core.loss import Batch
from armodels.datasets.batches import Batches
from armodels.inference.figures import Figures
from armodels.training import parallel
from armodels.training.objectives import Objective
from armodels.training.optimizer import MuonAdamW
from armodels.training.schedule import Schedule
from armodels.training.settings import Settings
from armodels.training.world import World


@dataclass
class Part:
    """One rank's rows for one forward pass."""

    batch: Batch
    index: int
    """Its place among all the parts of the step."""
    tokens: int
    """Counted in the whole step, over every rank and part. Dividing by this gives the full batch's gradient."""


class Learner(pl.LightningModule):
    """Holds the network, its running average and the step. Randomness is seeded by step, so it needs no saving."""

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        batches: Batches,
        schedule: Schedule,
        settings: Settings,
        world: World,
    ) -> None:
        super().__init__()
        self.network = network.train()
        self.average = copy.deepcopy(network).requires_grad_(False).eval()
        self.objective, self.batches, self.schedule = objective, batches, schedule
        self.settings, self.world = settings, world
        self.compiled = False
        self.parts = settings.trainer.accumulate_grad_batches
        self.step = 0
        self.saved_moments: dict[str, Tensor] = {}
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=world.device)
        self.token_sum = 0
        self.gradient_norm = torch.zeros(())

    def configure_model(self) -> None:
        if self.settings.checkpoint_activations:
            parallel.recompute(self.network)
        if self.compiled:
            parallel.compile_in_place(self.network)
        if self.device_mesh is not None:
            for network in (self.network, self.average):
                parallel.shard(network, self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> MuonAdamW:
        mixed = self.trainer.precision == "bf16-mixed"
        self.optimizer = MuonAdamW(self.network, self.settings.optim, torch.bfloat16 if mixed else torch.float32)
        named = dict(self.network.named_parameters())
        for key, value in self.saved_moments.items():
            name, _, moment = key.rpartition("/")
            value = value.to(self.world.device)
            self.optimizer.state[named[name]][moment] = (
                parallel.laid_out_like(value, named[name]) if value.ndim else value
            )
        self.saved_moments = {}
        self.live_weights: list[Tensor] = list(self.network.parameters())
        self.average_weights: list[Tensor] = list(self.average.parameters())
        return self.optimizer

    def train_dataloader(self) -> Iterator[Part]:
        world, step = self.world, self.step
        while True:
            batch = self.batches.at(step)
            tokens, ways = int(batch.counted.sum()), world.size * self.parts
            for index in range(world.rank, ways, world.size):
                rows = slice(self.batches.size * index // ways, self.batches.size * (index + 1) // ways)
                yield Part(batch.rows(rows), index, tokens)
            step += 1

    def transfer_batch_to_device(self, part: Part, device: torch.device, dataloader_idx: int) -> Part:
        return Part(part.batch.to(device), part.index, part.tokens)

    def training_step(self, part: Part) -> Tensor:
        generator = (
            torch.default_generator if self.device.type == "cpu" else torch.cuda.default_generators[self.device.index]
        )
        generator.manual_seed(
            int(np.random.SeedSequence([self.settings.seed, self.step, part.index]).generate_state(1)[0])
        )
        loss = self.objective.loss(self.network, part.batch)
        self.loss_sum += loss.detach()
        self.token_sum += part.tokens * (part.index < self.world.size)
        # Lightning averages over ranks and over parts, where a sum is wanted.
        return loss * (self.world.size * self.parts / part.tokens)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.optimizer.scale_rates(self.schedule.rate(self.step, self.settings.optim))
        limit = self.settings.trainer.gradient_clip_val or float("inf")
        self.gradient_norm = nn.utils.clip_grad_norm_(self.live_weights, limit, foreach=True)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        with torch.no_grad():
            self.objective.after_step(self.network)
            torch._foreach_lerp_(
                self.average_weights, self.live_weights, 1 / (1 + self.step * self.settings.optim.average)
            )
        self.step += 1

    def averaged(self) -> Any:
        """The averaged network. A codebook is an average already, so buffers are copied."""
        for ours, theirs in zip(self.average.buffers(), self.network.buffers(), strict=True):
            ours.copy_(theirs)
        return self.average.eval()

    def validate(self, tokens: int | None) -> Figures:
        return self.objective.validate(self.averaged(), tokens, self.world)

    def resumable_state(self) -> dict[str, Any]:
        """The live weights and the optimiser's moments, whole, on rank 0. Every rank must call this."""
        moments = {
            f"{name}/{moment}": value
            for name, weight in self.network.named_parameters()
            for moment, value in self.optimizer.state.get(weight, {}).items()
        }
        keep = self.world.leads
        return {
            "step": self.step,
            "weights": parallel.gathered(self.network.state_dict(), keep),
            "moments": parallel.gathered(moments, keep),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Call before fitting, on a learner made from the checkpoint's averaged network."""
        self.step, self.saved_moments = state["step"], state["moments"]
        self.network.load_state_dict(state["weights"])
