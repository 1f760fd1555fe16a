"""Decoding controls, against `transformers`' logits processors or their formulas."""

import math

import pytest
import torch
import transformers

from armodels import UserError
from armodels.core.distributions import DRAWS, Categorical
from armodels.core.heads import ValueHead
from armodels.sampling.controls import FILTERS, PENALTIES, SHORTLIST, Controls, Tally, choose, guide, penalise, truncate

CPU = torch.device("cpu")
ORACLES = {  # in the documented order
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def tally_of(prompts, drawn, vocab):
    tally = Tally.of(list(prompts), vocab, CPU)
    for column in drawn.T:
        tally.add(column, torch.ones(len(column), dtype=torch.bool))
    return tally


def drawn_shares(logits, controls, prompt=(), drawn=(), points=20_000):
    """How often `choose` gives each token, over an even grid of noise."""
    prompts, drawn = (torch.tensor(part, dtype=torch.long).expand(points, -1) for part in (prompt, drawn))
    tally = tally_of(prompts, drawn, len(logits)) if controls.penalised else None
    noise = ((torch.arange(points) + 0.5) / points)[:, None].expand(-1, DRAWS)
    tokens = choose(Categorical(logits.expand(points, -1), len(logits)), noise, controls, tally)
    return tokens.bincount(minlength=len(logits)) / points


@pytest.mark.parametrize("vocab", [65, 8 * SHORTLIST])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3},
        {"temperature": 4.0},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 100_000},
        {"top_p": 1e-6},
        {"top_p": 0.5},
        {"top_p": 0.95},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"temperature": 2.0, "top_p": 0.6},
        {"temperature": 0.5, "min_p": 0.05},
        {"top_k": 10, "top_p": 0.7},
        {"top_p": 0.8, "min_p": 0.1},
        {"repetition_penalty": 1.5, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_controls_match_transformers(options, vocab):
    logits, past, controls = (
        2 * torch.randn(8, vocab, dtype=torch.float64),
        torch.randint(vocab, (8, 30)),
        Controls(**options),
    )
    expected = logits
    for name, oracle in ORACLES.items():
        if name in options:
            expected = oracle(options[name])(past, expected)
    actual = truncate(penalise(logits, controls, tally_of(past[:, :20], past[:, 20:], vocab)), controls)
    assert actual.isinf().equal(expected.isinf())
    torch.testing.assert_close(actual.softmax(-1), expected.softmax(-1))


def test_frequency_and_presence_count_only_drawn_tokens():
    tally = tally_of(torch.tensor([[0, 0, 1]]), torch.tensor([[1, 2, 2, 2]]), 4)
    tally.add(torch.tensor([0]), torch.tensor([False]))  # a prompt token, fed while other rows draw
    controls = Controls(frequency_penalty=0.5, presence_penalty=0.25)
    assert penalise(torch.zeros(1, 4), controls, tally).tolist() == [[0, -0.75, -1.75, 0]]


def test_draws_follow_the_documented_order():
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    logits = torch.tensor([4.0, 3.0, -0.5, 1.0, 0.0, -3.0])
    shares = drawn_shares(logits, Controls(**penalties, temperature=2, top_k=4), prompt=[0, 2], drawn=[1, 1])
    expected = torch.tensor([4 / 2, 3 / 2 - 2 * 0.5 - 0.25, -math.inf, 1, 0, -math.inf]) / 2
    torch.testing.assert_close(shares, expected.softmax(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-6])
def test_no_temperature_is_greedy_after_the_penalties(temperature):
    logits = torch.tensor([1.0, 300.0, 200.0, -math.inf])
    assert drawn_shares(logits, Controls(temperature=temperature, top_p=0.9), points=8).tolist() == [0, 1, 0, 0]
    penalised = Controls(temperature=temperature, repetition_penalty=2)
    assert drawn_shares(logits, penalised, prompt=[1], points=8).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 1}])
def test_tied_tokens_stand_together(options):
    assert drawn_shares(torch.tensor([0.0, 2, 1, 2]), Controls(**options), points=8).tolist() == [0, 0.5, 0, 0.5]


def test_the_most_extreme_noise_never_draws_a_removed_token():
    logits, controls = torch.randn(500, 300), Controls(top_k=5)
    for extreme in (2.0**-24, 1 - 2.0**-24):
        tokens = choose(Categorical(logits, 300), torch.full((500, DRAWS), extreme), controls, None)
        assert (logits.topk(5).indices == tokens[:, None]).any(1).all()


@pytest.mark.parametrize("guidance", [0, 1, 3])
def test_guidance_is_a_product_of_powers(guidance):
    logits = torch.randn(6, 9)
    conditional, unconditional = logits.softmax(-1).chunk(2)
    expected = conditional**guidance * unconditional ** (1 - guidance)
    actual = guide(Categorical(logits, 9), guidance).log_probs().exp()
    torch.testing.assert_close(actual, expected / expected.sum(-1, keepdim=True))


OUT_OF_RANGE = {
    "temperature": [-0.1, math.nan, math.inf, "warm"],
    "top_k": [0, -1, 2.5],
    "top_p": [0, 1.1],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, -1],
    "frequency_penalty": [math.nan, 101],
    "presence_penalty": [-math.inf, -101],
    "guidance": [-1],
}


@pytest.mark.parametrize("name", Controls.model_fields)
def test_values_out_of_range_are_refused_by_name(name):
    for value in OUT_OF_RANGE[name]:
        with pytest.raises(UserError, match=f"^{name}="):
            Controls.parse({name: value})


@pytest.mark.parametrize("name", FILTERS + PENALTIES)
def test_a_mixture_head_refuses_what_needs_logits(name):
    controls = Controls.parse({name: 2 if name == "top_k" else 0.5})
    controls.check_applies_to(ValueHead(4, 256, 1, "categorical", 2))
    with pytest.raises(UserError, match=name):
        controls.check_applies_to(ValueHead(4, 256, 1, "mixture", 2))
