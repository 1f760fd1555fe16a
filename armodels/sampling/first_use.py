"""Comparing kernels with the PyTorch step, before they give their first sample on hardware that no test has seen."""

from dataclasses import replace

import torch
from torch import Tensor

from armodels.core.distributions import Categorical
from armodels.core.errors import UserError
from armodels.sampling.controls import choose
from armodels.sampling.derived import derived
from armodels.sampling.engine import FREE, CachedEngine, Engine, Job
from armodels.sampling.noise import uniform

STEPS = 8
PROMPT = 20  # enough to be read by the same kernels as any longer one
TOLERANCE = {32: 1e-3, 16: 2e-2, 8: 2e-2}  # of the largest parameter; a broken kernel is off by about all of it
NUDGE = 1e-4  # a draw this close to a boundary may fall on either side of it


class KernelMismatch(UserError):
    def __init__(self, job: Job, what: str) -> None:
        super().__init__(
            f"On {job.network.device}, the fused kernels disagree with PyTorch: {what}. Nothing was sampled. "
            "Use engine=cached, and please report this with the GPU's name and Triton's version."
        )


def check_on_first_use(engine: type[Engine], job: Job) -> None:
    """Once for each shape of job, and again when the weights change or move."""
    start = min(job.start, PROMPT)
    passed: set[tuple] = derived(job.network, engine, set)
    shape = (job.precision, len(job.prompts), start, tuple(name for name, _ in job.controls.in_use))
    if shape not in passed:
        compare(engine, replace(job, prompts=[prompt[:start] for prompt in job.prompts]))
        passed.add(shape)


def compare(engine: type[Engine], job: Job) -> None:
    rows, steps = len(job.prompts), min(STEPS, job.length - job.start)
    noise = uniform(0, range(rows), job.start, job.start + steps)
    found, expected = torch.zeros(2, rows, steps, job.network.head.size)
    tokens = engine(job).advance(noise, torch.full((rows, steps), FREE), found)
    if (tokens >= job.network.domain.vocab).any():
        raise KernelMismatch(job, "a token is outside the vocabulary")
    CachedEngine(replace(job, length=job.start + steps)).advance(noise, tokens, expected)
    pair = torch.stack([found, expected])
    if job.network.head.family is Categorical:  # an offset means nothing, and GPT-2's would hide any error
        pair -= pair.mean(-1, keepdim=True)
    gap = (pair[0] - pair[1]).abs().max().item()
    # Guidance multiplies the errors of both its streams.
    allowed = TOLERANCE[job.precision] * max(1, pair[1].abs().max().item()) * max(1, job.controls.guidance**0.5)
    if not gap <= allowed:
        raise KernelMismatch(job, f"a distribution's parameters are off by {gap:.1e}")
    with job.on_device():
        _compare_draws(job, *(part.to(job.network.device) for part in (tokens, found, noise)))


def _compare_draws(job: Job, tokens: Tensor, params: Tensor, noise: Tensor) -> None:
    head, tally = job.network.head, job.new_tally()
    slack = 0 if head.family is Categorical else 1  # a mixture's value is rounded to a level
    for step, token in enumerate(tokens.unbind(1)):
        distribution = head.family(params[:, step], head.vocab)
        nudged = (noise[:, step], noise[:, step] * (1 - NUDGE), torch.add(noise[:, step], NUDGE).clamp(max=1))
        choices = torch.stack([choose(distribution, part, job.controls, tally) for part in nudged])
        if ((token < choices.amin(0) - slack) | (token > choices.amax(0) + slack)).any():
            raise KernelMismatch(job, "they draw another token from the same distribution")
        if tally is not None:
            tally.add(token, torch.ones_like(token))
