"""The fused engine on an NVIDIA GPU: Triton kernels for the network, the controls and the draw."""

import math
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from armodels.core.distributions import DRAWS
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.kernels.gpu.graphs import Shelf
from armodels.models.transformer import Transformer
from armodels.models.wavenet import WaveNet
from armodels.sampling.derived import derived
from armodels.sampling.engine import Engine, Job
from armodels.sampling.first_use import check_on_first_use
from armodels.sampling.fused import kernel_refusal

if TYPE_CHECKING:
    from armodels.kernels.gpu.draw import Rules
    from armodels.kernels.gpu.runner import Runner

OLDEST_TRITON, OLDEST_GPU = (3, 6), (8, 0)


@cache
def device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"its Triton kernels run on an NVIDIA GPU, and the network is on {device}"
    if torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return "its GPU kernels need compute capability {}.{} or later".format(*OLDEST_GPU)
    try:
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
            return "its GPU kernels need Triton {}.{} or later".format(*OLDEST_TRITON)
        triton.runtime.driver.active.get_current_target()  # this builds Triton's own driver, with a C compiler
    except Exception as error:
        return f"Triton doesn't work here ({error})"
    return None


def runner_for(network: Network) -> "type[Runner]":
    from armodels.kernels.gpu import pixelcnn, transformer, wavenet

    if isinstance(network, Transformer):
        return transformer.TransformerRunner
    return wavenet.WaveNetRunner if isinstance(network, WaveNet) else pixelcnn.PixelCNNRunner


def rules_of(job: Job) -> "Rules":
    from armodels.kernels.gpu.draw import Rules

    controls, size = job.controls, job.network.head.size
    greedy = controls.temperature == 0  # the filters can't change its choice
    widest_gap = -math.log(controls.min_p) if controls.min_p else math.inf
    return Rules(
        guidance=controls.guidance,
        penalised=controls.penalised,
        repetition_penalty=controls.repetition_penalty,
        frequency_penalty=controls.frequency_penalty,
        presence_penalty=controls.presence_penalty,
        temperature=0 if greedy else max(controls.temperature, 1e-30),
        top_k=size if greedy else min(controls.top_k or size, size),
        top_p=1 if greedy else controls.top_p,
        widest_gap=0 if greedy else widest_gap,
    )


class UncheckedEngine(Engine):
    """The kernels, taken on trust. Like the PyTorch engines, it is given weights that are already rounded."""

    name = "fused"

    @classmethod
    def refusal(cls, network: Network) -> str | None:
        return kernel_refusal(network) or device_refusal(network.device) or runner_for(network).refusal(network)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        network, kind, rows = job.network, runner_for(job.network), len(job.prompts)
        self.position = job.start
        if network.domain.first_given and not job.start:
            raise ValueError("This network has no start token, so it needs a prompt.")
        if any(((prompt < 0) | (prompt >= network.domain.vocab)).any() for prompt in job.prompts if len(prompt)):
            raise ValueError("A prompt's token is outside the vocabulary.")
        with job.on_device():
            packing = partial(kind.pack, network, job.precision)
            weights, shelf = derived(network, ("triton", job.precision), lambda: (packing(), Shelf()))
            shape = (rows, 2 if job.controls.guided else 1, job.controls.penalised)
            key = (shape, kind.size_for(network, job.length))
            self.runner = shelf.lend(self, key, partial(kind, network, weights, *shape, job.length))
            self.run, chunk = partial(self.runner.run, network), self.runner.chunk
            chunk.rules.copy_(torch.tensor(rules_of(job), dtype=torch.float32))
            if (tally := job.new_tally()) is not None:
                chunk.seen.copy_(tally.seen)
                chunk.drawn.copy_(tally.drawn)
            unread = self.runner.begin(network, *job.network_inputs())[:rows].cpu()
            self.runner.feed.through(self.run, torch.full((*unread.shape, DRAWS), 0.5), unread, None)

    def advance(self, noise: Tensor, forced: Tensor, record: Tensor | None = None) -> Tensor:
        job = self.job
        self.position += forced.shape[1]
        # Kernels check no bounds.
        if self.position > job.length or (forced >= job.network.domain.vocab).any():
            raise ValueError("Forced tokens must stay within the job's length and the vocabulary.")
        if record is not None and (record.dtype, record.shape[2]) != (torch.float32, job.network.head.size):
            raise ValueError("The record must be float32, and of the head's size.")
        with job.on_device():
            tokens = self.runner.feed.through(self.run, noise, forced, record)
        if (tokens < 0).any():
            advice = " It may overflow 16 bits: use precision=32 or engine=cached." if job.precision < 32 else ""
            raise UserError(f"The network's output isn't finite.{advice}")
        return tokens


class FusedGpuEngine(UncheckedEngine):
    def __init__(self, job: Job) -> None:
        check_on_first_use(UncheckedEngine, job)
        super().__init__(job)
