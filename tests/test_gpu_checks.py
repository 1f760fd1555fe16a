"""What the tests of graphs, of Triton's interpreter and of real GPUs share."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from zoo import ZOO, random_network

from armodels import models
from armodels.conformance.subject import random_condition, randomise
from armodels.core.domain import Domain
from armodels.sampling.controls import Controls
from armodels.sampling.engine import FREE, CachedEngine, Job
from armodels.sampling.noise import uniform
from armodels.sampling.precision import rounded

PENALTIES = {"repetition_penalty": 1.7, "frequency_penalty": 0.6, "presence_penalty": 0.5}
CONTROLS = {
    "greedy": {"temperature": 0, **PENALTIES},
    "top_k": {"top_k": 3, "temperature": 2.0},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.4, "temperature": 0.7},
    "all": {"guidance": 2.5, "top_k": 7, "top_p": 0.8, "min_p": 0.05, "temperature": 1.3, **PENALTIES},
}

# Widths that fill no tile, and that need several.
ODD = {
    "odd_wavenet": ("wavenet", {"layers": 2, "width": 70, "skip_width": 33}, Domain(300, "mu_law", labels=2)),
    "odd_transformer": (
        "transformer",
        {"layers": 1, "width": 150, "heads": 2, "kv_heads": 1, "head_width": 130, "hidden": 37, "context": 40},
        Domain(4200, labels=2),
    ),
}
# A network, its prompts' lengths, the length, the controls and the precision.
CASES = {
    "window_slides": ("transformer", (0,), 14, {}, 32),
    "grouped_query": ("grouped_query", (10, 11), 13, {}, 32),
    "multi_query": ("multi_query", (0, 1, 0), 3, CONTROLS["greedy"], 32),
    "gpt2": ("gpt2", (4,), 7, CONTROLS["min_p"], 32),
    "gpt2_batch": ("gpt2", (1, 2, 1), 3, {}, 16),
    "yarn": ("yarn", (2,), 5, {}, 8),
    "image_codes": ("image_codes", (0, 2), 4, CONTROLS["all"], 32),
    "odd_transformer": ("odd_transformer", (34,), 36, {}, 32),
    "wavenet": ("wavenet", (0, 3), 20, {}, 32),
    "long_prompt": ("vocoder", (17,), 22, {}, 32),
    "vocoder": ("vocoder", (0, 2) * 5, 8, {"guidance": 2, **CONTROLS["greedy"]}, 32),
    "top_k": ("vocoder", (0,) * 17, 2, CONTROLS["top_k"], 32),
    "top_p": ("vocoder", (0,) * 16, 2, CONTROLS["top_p"], 32),
    "mixture": ("wavenet_16_bit", (0, 0, 0), 6, {"temperature": 0.8}, 16),
    "odd_wavenet": ("odd_wavenet", (0, 0), 4, {}, 32),
    "odd_wavenet_16": ("odd_wavenet", (0, 0), 4, {}, 16),
    "wavenet_8": ("vocoder", (0,), 4, {}, 8),
    "pixelcnn": ("pixelcnn_binary", (20, 23), 36, CONTROLS["min_p"], 32),
    "colour": ("pixelcnn_colour", (0,), 20, {}, 32),
    "colour_mixture": ("pixelcnn_mixture", (40, 44), 50, {"guidance": 1.5}, 32),
    "one_column": ("pixelcnn_column", (0,), 5, {"temperature": 0}, 32),
}


class Tape(TorchDispatchMode):
    """Records operations with their arguments, to repeat them on the same tensors. Their shapes may not change."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, (args, kwargs or {}), result))
        return result

    def replay(self):
        self.replays += 1
        fresh = {}
        for func, arguments, results in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            for old, new in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    assert old.shape == new.shape
                    fresh[id(old)] = new


def job_for(network, prompt_lengths, length, options, precision=32):
    prompts = [torch.randint(network.domain.vocab, (size,)) for size in prompt_lengths]
    condition = random_condition(network.domain, len(prompts), length).to(network.device)
    return Job(network, prompts, length, condition, Controls(**options), precision)


def drawn(engine, job, given=None):
    """The tokens from `job.start` on, and their distributions' parameters. Chunks end at awkward places."""
    rows = len(job.prompts)
    forced = torch.full((rows, job.length), FREE)
    for row, prompt in zip(forced, job.prompts, strict=True):
        row[: len(prompt)] = prompt
    forced = forced[:, job.start :] if given is None else given
    noise, running = uniform(0, range(rows), job.start, job.length), engine(job)
    records = [torch.zeros(*part.shape, job.network.head.size) for part in forced.split(7, 1)]
    tokens = [running.advance(*parts) for parts in zip(noise.split(7, 1), forced.split(7, 1), records, strict=True)]
    return torch.cat(tokens, dim=1), torch.cat(records, dim=1)


def network_named(name, device):
    return (random_network(name) if name in ZOO else randomise(models.build(*ODD[name])).eval()).to(device)


def case_job(case, device):
    name, prompt_lengths, length, options, precision = CASES[case]
    return job_for(rounded(network_named(name, device), precision), prompt_lengths, length, options, precision)


def holds_to_the_step(engine, job):
    """`engine` gives the PyTorch step's distributions and, where it multiplies in fp32, draws the same tokens."""
    tokens, params = drawn(engine, job)
    expected = drawn(CachedEngine, replace(job, controls=Controls(guidance=job.controls.guidance)), tokens)[1]
    head = job.network.head
    if job.precision < 32 and head.size == head.vocab:
        assert 0 < (params - expected).abs().max() < 2e-2
        exact, found = (head.family(part.double(), head.vocab).log_probs() for part in (expected, params))
        assert (exact.exp() * (exact - found)).sum(-1).mean() < 1e-5
    else:
        torch.testing.assert_close(params, expected, atol=1e-4, rtol=0)
        rounding = head.vocab > 10_000  # a mixture's levels are as fine as its error
        assert (tokens - drawn(CachedEngine, job)[0]).abs().max() <= rounding


def test_the_comparison_notices_a_small_error():
    class Skewed(CachedEngine):
        def predict(self, token):
            distribution = super().predict(token)
            return distribution.with_params(distribution.params * 1.001)

    job = case_job("wavenet", "cpu")
    holds_to_the_step(CachedEngine, job)
    with pytest.raises(AssertionError):
        holds_to_the_step(Skewed, job)
