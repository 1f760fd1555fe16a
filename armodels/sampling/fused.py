"""The fused engine on a CPU: the network, the controls and the draw in one compiled loop over time."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from armodels.core.distributions import DRAWS, LogisticMixture
from armodels.core.network import Network
from armodels.models.pixelcnn import PixelCNN
from armodels.models.transformer import Transformer
from armodels.models.wavenet import WaveNet
from armodels.sampling.derived import derived, is_hooked
from armodels.sampling.engine import Engine, Job

if TYPE_CHECKING:
    from armodels.kernels.cpu.draw import Rules
    from armodels.kernels.cpu.runner import Runner

SERVED = (Transformer, WaveNet, PixelCNN)
TORCH_LAYERS = {nn.Linear, nn.Conv2d, nn.Embedding, nn.RMSNorm, nn.LayerNorm, nn.ReLU, nn.Dropout}
CONTAINERS = {nn.ModuleList, nn.Sequential}
HARMLESS = {"Config", "describe_reach", "extra_repr"}  # a subclass may replace these


def altered(network: Network, kind: type[Network]) -> str | None:
    """How `network` departs from the maths of `kind`, which is all that its kernel knows."""
    subclasses = [parent for parent in type(network).__mro__ if parent not in kind.__mro__]
    for name in (name for subclass in subclasses for name in vars(subclass)):
        if hasattr(kind, name) and name not in HARMLESS and not name.startswith("__"):
            return f"{type(network).__name__} overrides {name}"
    if isinstance(network, Transformer) and len(network.blocks) != network.config.layers:
        return "blocks have been added or removed"
    for name, module in network.named_modules():
        layer = type(module)
        ours = layer.__module__.startswith(("armodels.core.", "armodels.models."))
        if name and not (ours or layer in TORCH_LAYERS or layer in CONTAINERS):
            return f"{name} is a {layer.__name__}"
        if is_hooked(module):
            return f"{name or 'the network'} has a hook"
    return None


def kernel_refusal(network: Network) -> str | None:
    """Why no device's kernels can serve `network`."""
    kind = next((kind for kind in SERVED if isinstance(network, kind)), None)
    if kind is None or (kind is not Transformer and network.domain.first_given):
        return f"there is no kernel for this {type(network).__name__}"
    if network.dtype != torch.float32:
        return f"its kernels take float32 weights, not {network.dtype}"
    return altered(network, kind)


def runner_for(network: Network) -> "type[Runner]":
    if isinstance(network, Transformer):
        from armodels.kernels.cpu.transformer import TransformerRunner

        return TransformerRunner
    if isinstance(network, WaveNet):
        from armodels.kernels.cpu.wavenet import WaveNetRunner

        return WaveNetRunner
    from armodels.kernels.cpu.pixelcnn import PixelCNNRunner

    return PixelCNNRunner


def rules_of(job: Job) -> "Rules":
    from armodels.kernels.cpu.draw import Rules

    head, controls = job.network.head, job.controls
    numbers: dict[str, Any] = {
        name: np.float32(getattr(controls, name)) for name, kind in Rules.__annotations__.items() if kind is float
    }
    if controls.temperature > 0:
        numbers["temperature"] = np.float32(max(controls.temperature, 1e-30))
    top_k = min(controls.top_k or head.size, head.size)
    return Rules(head.vocab, head.size, head.family is LogisticMixture, controls.guided, top_k=top_k, **numbers)


class FusedEngine(Engine):
    """It rounds the weights to `job.precision` as it packs them, so it needs no rounded copy of the network."""

    name = "fused"

    @classmethod
    def refusal(cls, network: Network) -> str | None:
        if network.device.type != "cpu":
            return f"its kernels run on a CPU, and the network is on {network.device}"
        return kernel_refusal(network)

    @staticmethod
    def row_bytes(network: Network, length: int) -> int:
        return runner_for(network).row_bytes(network, length)

    def __init__(self, job: Job) -> None:
        from armodels.kernels.cpu import threads

        super().__init__(job)
        network, runner, rows = job.network, runner_for(job.network), len(job.prompts)
        weights = derived(network, ("packed", job.precision), lambda: runner.pack(network, job.precision))
        self.rules = rules_of(job)
        self.threads = 1 if runner.shares_rows else threads.available()
        tally = job.new_tally()
        self.seen = np.empty((rows, 0), np.bool_) if tally is None else tally.seen.numpy()
        self.drawn = np.empty((rows, 0), np.float32) if tally is None else tally.drawn.numpy()

        # Groups are of equal size, and each thread gets as many. A guided row stays with its unconditional twin.
        prefix, condition = job.network_inputs()
        self.position = job.start
        if ((prefix < 0) | (prefix >= self.rules.vocab)).any():
            raise ValueError("A prompt's token is outside the vocabulary.")
        if network.domain.first_given and not job.start:
            raise ValueError("This network has no start token, so it needs a prompt.")
        twins = torch.arange(len(prefix)).view(-1, rows)
        size = max(1, runner.group_size(weights) // len(twins))
        count = min(rows, -(-rows // (size * self.threads)) * self.threads)
        self.groups, team = [], threads.available() // min(count, self.threads)
        for first, last in pairwise(rows * group // count for group in range(count + 1)):
            chosen = twins[:, first:last].flatten()
            theirs = condition.map(lambda part, chosen=chosen: part[chosen])  # type: ignore[misc]
            self.groups.append(
                (slice(first, last), runner(network, weights, prefix[chosen].long(), theirs, job.length, team))
            )

    def advance(self, noise: Tensor, forced: Tensor, record: Tensor | None = None) -> Tensor:
        from armodels.kernels.cpu import threads
        from armodels.kernels.cpu.draw import Chunk

        tokens = np.array(forced.numpy(), np.int64, order="C")
        self.position += tokens.shape[1]
        # Kernels check no bounds.
        if noise.shape != (*tokens.shape, DRAWS) or len(tokens) != len(self.seen) or self.position > self.job.length:
            raise ValueError("The noise and the forced tokens must have the job's rows, and stay within its length.")
        if tokens.max(initial=0) >= self.rules.vocab:
            raise ValueError("A forced token is outside the vocabulary.")
        params = np.empty((*tokens.shape, 0 if record is None else self.rules.size), np.float32)
        uniforms = np.ascontiguousarray(noise.numpy(), np.float32)
        tasks = [
            runner.calls(
                Chunk(tokens[rows], uniforms[rows], params[rows], self.seen[rows], self.drawn[rows], self.rules)
            )
            for rows, runner in self.groups
        ]
        threads.exhaust(tasks, self.threads)
        if record is not None:
            record.copy_(torch.from_numpy(params))
        return torch.from_numpy(tokens)
