"""Run by torchrun for test_distributed.py: trains each case, and records what this rank saw."""

import json
import os
import sys
from pathlib import Path

import torch
from tiny import fit

import armodels
from armodels.training import launch, parallel
from armodels.training.module import Learner
from armodels.training.settings import TrainerSettings
from armodels.training.world import joined


def observed(model, data, out, changes):
    """Train, and give the last stage's first batch, its gradients at the first two steps, and its final weights."""
    seen = {}
    training_step, before_step = Learner.training_step, Learner.on_before_optimizer_step

    def note_batch(self, part):
        if self.step == 0:
            seen.update(tokens=part.batch.tokens.cpu(), gradients=[])
        return training_step(self, part)

    def note_gradients(self, optimizer):
        if self.step < 2:  # zero-initialised outputs hide most of the network from the very first step
            gradients = {name: weight.grad for name, weight in self.network.named_parameters()}
            seen["gradients"].append({name: part.clone() for name, part in parallel.gathered(gradients, True).items()})
        before_step(self, optimizer)

    def note_weights(self):
        seen["weights"] = parallel.gathered(self.network.state_dict(), True)

    Learner.training_step, Learner.on_before_optimizer_step, Learner.on_train_end = (
        note_batch,
        note_gradients,
        note_weights,
    )
    try:
        armodels.fit(resume=out, **changes) if model is None else fit(model, data, out, **changes)
    finally:
        Learner.training_step, Learner.on_before_optimizer_step = training_step, before_step
        del Learner.on_train_end
    return seen


if __name__ == "__main__":
    from contextlib import nullcontext

    data, root, cases = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    with joined(TrainerSettings(accelerator=sys.argv[4])) as world:
        launch.joined = lambda settings: nullcontext(world)  # one group for all the cases
        written = []
        sys.addaudithook(
            lambda event, details: (
                event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR) and written.append(str(details[0]))
            )
        )
        for name, (model, folder, changes) in cases.items():
            seen = observed(model, data, root / folder, changes)
            seen["written"] = [
                path for path in written if path.startswith(str(root / folder) + "/") or path.endswith("/tokens")
            ]
            torch.save(seen, root / f"{name}-{world.rank}.pt")
