"""The fused engine's draws, against the PyTorch controls and against the distributions themselves."""

import pytest
import torch
from scipy.stats import chisquare
from zoo import random_network

from armodels import models
from armodels.conformance.subject import random_condition, randomise
from armodels.core.condition import UNCONDITIONAL
from armodels.core.domain import Domain
from armodels.sampling.controls import Controls, choose
from armodels.sampling.engine import FREE, Job
from armodels.sampling.fused import FusedEngine
from armodels.sampling.noise import uniform

NOTHING = torch.zeros(0, dtype=torch.long)
PENALTIES = {"repetition_penalty": 1.7, "frequency_penalty": 0.4, "presence_penalty": -0.3}
CONTROLS = [
    {},
    {"temperature": 0},
    {"temperature": 1e-40},
    {"temperature": 3},
    {"top_k": 1},
    {"top_k": 7},
    {"top_p": 0.8},
    {"top_p": 1e-9},
    {"min_p": 0.1},
    {"min_p": 1},
    PENALTIES,
    {**PENALTIES, "temperature": 0},
    {**PENALTIES, "temperature": 1.3, "top_k": 300, "top_p": 0.9, "min_p": 0.01},
]


def fixed(logits):
    """A network that always predicts `logits`."""
    options = {"layers": 1, "width": 1, "skip_width": 1, "head": "categorical"}
    network = models.build("wavenet", options, Domain(len(logits), "mu_law")).eval()
    network.head.output[0].bias.data.copy_(logits)
    return network


def draws(network, noise, **controls):
    job = Job(network, [NOTHING], len(noise), UNCONDITIONAL, Controls(**controls))
    return FusedEngine(job).advance(noise[None], torch.full((1, len(noise)), FREE))[0]


def disagreements(network, controls, rows=8, steps=50):
    """Where PyTorch, from the same parameters, noise and past, would have drawn another token."""
    vocab = network.domain.vocab
    prompts = [torch.randint(vocab, (2 + row,)) for row in range(rows)]
    job = Job(network, prompts, 2 + steps, random_condition(network.domain, rows, 2 + steps), controls)
    forced, record = torch.full((rows, steps), FREE), torch.zeros(rows, steps, network.head.size)
    for row, prompt in zip(forced, prompts, strict=True):
        row[: len(prompt) - 2] = prompt[2:]
    noise, tally, gaps = uniform(0, range(rows), 0, steps), job.new_tally(), []
    tokens = FusedEngine(job).advance(noise, forced, record)
    for step, free in enumerate((forced == FREE).T):
        expected = choose(network.head.family(record[:, step], vocab), noise[:, step], controls, tally)
        gaps.append((tokens[:, step] - torch.where(free, expected, forced[:, step])).abs())
        if tally is not None:
            tally.add(tokens[:, step], free)
    return torch.cat(gaps)


@pytest.mark.parametrize("vocab", [5, 64, 1001])
@pytest.mark.parametrize("controls", CONTROLS, ids=str)
def test_controls_draw_what_pytorch_draws(controls, vocab):
    assert disagreements(fixed(2 * torch.randn(vocab)), Controls(**controls)).count_nonzero() <= 1  # a rounding tie


@pytest.mark.parametrize("controls", [{"guidance": 3, **PENALTIES, "top_p": 0.9}, {"guidance": 0, "top_k": 3}], ids=str)
def test_controls_follow_guidance(controls):
    assert not disagreements(random_network("audio_codes"), Controls(**controls)).any()


@pytest.mark.parametrize("temperature", [0, 0.5, 1, 4])
def test_a_mixture_draws_what_pytorch_draws(temperature):
    gaps = disagreements(random_network("wavenet_16_bit"), Controls(temperature=temperature, guidance=1.5))
    assert gaps.max() <= 1 and gaps.float().mean() < 0.02  # 16-bit levels are near the end of fp32's precision


@pytest.mark.parametrize("controls", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.3}], ids=str)
def test_tied_tokens_stand_together(controls):
    tokens = draws(fixed(torch.tensor([1.0, -1, 2, 1, 1])), uniform(0, [0], 0, 300)[0], **controls)
    assert set(tokens.tolist()) == {0, 2, 3, 4}


def test_the_most_extreme_noise_never_draws_a_removed_token():
    logits = torch.randn(1000)
    logits[[70, 500, 900]] += 20
    noise = torch.tensor([[2.0**-24] * 2, [1 - 2.0**-24] * 2])
    assert draws(fixed(logits), noise, top_k=3).tolist() == [70, 900]


@pytest.mark.parametrize("name", ["transformer", "wavenet", "wavenet_16_bit"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_diverged_network_still_draws_from_the_vocabulary(name, value):
    network = random_network(name)
    for weight in network.head.parameters():
        weight.data.view(-1)[::3] = value
    for controls in ({}, {"temperature": 0}, {"top_k": 2, "top_p": 0.5}):
        tokens = draws(network, uniform(0, [0], 0, 10)[0], **controls)
        assert ((tokens >= 0) & (tokens < network.domain.vocab)).all()


@pytest.mark.parametrize(
    ("name", "options", "domain"),
    [
        ("transformer", {"layers": 2, "width": 16, "context": 3}, Domain(3)),
        ("wavenet", {"layers": 2, "width": 8, "skip_width": 8}, Domain(3, "mu_law")),
        ("wavenet", {"layers": 2, "width": 8, "skip_width": 8, "head": "mixture"}, Domain(3, "linear")),
        ("pixelcnn", {"layers": 2, "width": 8, "skip_width": 8}, Domain(3, "pixels", (2, 2, 1))),
        ("pixelcnn", {"layers": 2, "width": 8, "skip_width": 8}, Domain(2, "pixels", (2, 1, 3))),
    ],
)
def test_whole_sequences_come_as_often_as_the_fp32_likelihood_says(name, options, domain):
    rows, length, network = 20_000, domain.length or 4, randomise(models.build(name, options, domain)).eval()
    job = Job(network, [NOTHING] * rows, length, UNCONDITIONAL, Controls(), precision=16)
    tokens = FusedEngine(job).advance(uniform(0, range(rows), 0, length), torch.full((rows, length), FREE))
    places = domain.vocab ** torch.arange(length)
    sequences = torch.arange(domain.vocab**length)[:, None] // places % domain.vocab
    expected = rows * network.log_prob(sequences).detach().double().sum(1).softmax(0)
    found = (tokens @ places).bincount(minlength=len(sequences)).double()
    bins = torch.where(expected < 5, expected.argmax(), torch.arange(len(sequences)))  # the test needs 5 in a bin
    expected, found = (bins.bincount(counts)[bins.unique()] for counts in (expected, found))
    assert len(expected) > 20 and chisquare(found, expected).pvalue > 1e-3
