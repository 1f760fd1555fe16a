"""That the GPU's engines give the full pass's distributions, with random weights and after training under bf16."""

import copy
from argparse import Namespace
from functools import partial
from tempfile import TemporaryDirectory

import torch

import armodels
from armodels.conformance.subject import random_condition
from armodels.core.network import Network
from armodels.sampling.choice import choose_engine
from armodels.sampling.controls import Controls
from armodels.sampling.engine import FREE, Job
from armodels.sampling.noise import uniform
from armodels.sampling.precision import rounded
from benchmarks.gpu_rows import ours
from benchmarks.gpu_rows.shapes import Figures, shapes_for

LARGEST_GAP, MEAN_KL = 1e-4, 1e-3  # in a probability at 32 bits; in nats a token at 16
SETTINGS = (("fused", 32), ("fused", 16), ("fused", 8), ("cached", 32))


@torch.no_grad()
def agreement(name: str, network: Network, rows: int, length: int) -> Figures:
    """On rows that each engine draws itself, against the full pass in float64. Fails once every figure is given."""
    length, exact, failed = network.domain.length or length, copy.deepcopy(network).double(), []
    condition = random_condition(network.domain, rows, length).to(network.device)
    for engine, bits in SETTINGS:
        job = Job(
            rounded(network, bits), [torch.zeros(0, dtype=torch.long)] * rows, length, condition, Controls(), bits
        )
        record, running = torch.zeros(rows, length, network.head.size), choose_engine(engine, network)(job)
        tokens = running.advance(uniform(0, range(rows), 0, length), torch.full((rows, length), FREE), record)
        full = exact(tokens.to(network.device), condition)
        expected, found = full.log_probs(), full.with_params(record.to(full.params)).log_probs()
        if bits == 32:
            kind, limit, error = "largest gap", LARGEST_GAP, (expected.exp() - found.exp()).abs().max()
        else:
            kind, limit, error = "mean KL", MEAN_KL, (expected.exp() * (expected - found)).sum(-1).mean()
        work = f"{name}, {rows} x {length}, {engine} at {bits} bits"
        yield f"{work}, {kind}", error.item()
        if obstacle := getattr(running, "obstacle", None):
            failed.append(f"{work} had no graph: {obstacle}")
        if bits > 8 and not error < limit:
            failed.append(f"{work} is off")
    if failed:
        raise AssertionError("; ".join(failed))


def parity(arguments: Namespace) -> Figures:
    shapes, failures = shapes_for(arguments), []
    # One row and many take different Transformer kernels. The clip is long enough for every ring to wrap around.
    cases = [("Transformer", 1, shapes.tokens), ("Transformer", 17, 6), ("WaveNet", 17, shapes.samples // 14)]
    for name, rows, length in [*cases, ("PixelCNN", 17, 0)]:
        try:
            yield from agreement(name, ours.MODELS[name](shapes).network, rows, length)
        except Exception as failure:  # the other networks are still worth checking
            failures.append(f"{name}: {failure!r}")
    if failures:
        raise AssertionError("; ".join(failures))


def trained(name: str, arguments: Namespace) -> Figures:
    """The default model and data, for a few steps."""
    shapes = shapes_for(arguments)
    options = {"max_steps": 2 if arguments.smoke else 100, "precision": "bf16-mixed", "devices": 1}
    with TemporaryDirectory() as folder:
        model = armodels.fit(
            name, out=f"{folder}/run", accelerator=shapes.device, compile=False, wandb__mode="disabled", **options
        )
    samples = model.sample(n=2, length=None if model.network.domain.length else shapes.tokens, seed=0)
    assert samples.log_probs.isfinite().all(), "a sample has no likelihood"
    yield f"Trained {name}, engine", samples.engine
    yield from agreement(f"Trained {name}", model.network, 3, 4 * shapes.tokens)


transformer, pixelcnn, wavenet, vq_transformer = (
    partial(trained, name) for name in ("transformer", "pixelcnn", "wavenet", "vq_transformer")
)
