import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from zoo import ZOO, random_network

from armodels.core.condition import UNCONDITIONAL
from armodels.core.distributions import Categorical, LogisticMixture
from armodels.core.loss import Batch, token_nats
from armodels.core.masks import causal_attention
from armodels.core.windows import cut, window_start
from armodels.inference.sizing import cache_bytes
from armodels.sampling.noise import uniform


@given(st.integers(1, 60), st.integers(1, 12), st.data())
def test_windows_count_each_token_once(length, span, data):
    overlap = data.draw(st.integers(0, span - 1))
    windows = list(cut(length, span, overlap))
    assert [at for window in windows for at in range(window.first, window.stop)] == list(range(length))
    for start, first, stop in windows:
        assert stop - start <= span and first - start == (overlap if first else 0)
        assert {window_start(at, span, overlap) for at in range(first, stop)} == {start}


@pytest.mark.parametrize("name", ["transformer", "wavenet", "lstm"])
def test_padding_adds_nothing_to_the_loss(name):
    network, lengths = random_network(name, torch.float64), torch.tensor([20, 3, 11])
    tokens = torch.randint(10, (3, 20))
    nats = token_nats(network, Batch(tokens, torch.arange(20) < lengths[:, None], UNCONDITIONAL))
    rows = [row[None, :length] for row, length in zip(tokens, lengths, strict=True)]
    alone = sum(F.cross_entropy(network(row).params[0], row[0], reduction="sum") for row in rows)
    assert nats.sum().item() == pytest.approx(alone.item(), rel=1e-12)


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize(
    ("queries", "dtype"), [(9, torch.float32), (4, torch.float32), (1, torch.float32), (9, torch.bfloat16)]
)
def test_attention_matches_its_definition(kv_heads, queries, dtype):
    query = torch.randn(2, 4, queries, 8, dtype=dtype, requires_grad=True)
    key, value = torch.randn(2, 2, kv_heads, 9, 8, dtype=dtype)
    found = causal_attention(query, key, value).float()
    key, value = (part.float().repeat_interleave(4 // kv_heads, 1) for part in (key, value))
    for at in range(queries):
        seen = 9 - queries + at + 1
        weights = (query[:, :, at, None].float() @ key[:, :, :seen].mT / 8**0.5).softmax(-1)
        assert torch.allclose(
            found[:, :, at, None], weights @ value[:, :, :seen], atol=1e-5 if dtype == torch.float32 else 0.05
        )


@pytest.mark.parametrize("vocab", [2, 256, 65536])
def test_the_mixture_matches_scipy_and_sums_to_one(vocab):
    params = torch.tensor([0.3, -1.0, 0.5, -0.99, 0.2, 1.3, -5.0, -2.0, 0.0], dtype=torch.float64)
    edges = np.concatenate([[-np.inf], np.linspace(-1, 1, vocab)[:-1] + 1 / (vocab - 1), [np.inf]])
    masses = np.diff(scipy.stats.logistic.cdf(edges[:, None], params[3:6], params[6:].exp()), axis=0)
    found = LogisticMixture(params, vocab).log_probs().exp()
    assert np.allclose(found, masses @ params[:3].softmax(0).numpy(), atol=1e-12)
    assert found.sum().item() == pytest.approx(1, abs=1e-10)


@pytest.mark.parametrize("vocab", [256, 65536])
@pytest.mark.parametrize("scale", [1, 10, 100])
def test_the_mixture_stays_finite_and_normalised_under_bf16(vocab, scale):
    params = (torch.randn(8, 6) * scale).bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        scores = LogisticMixture(params, vocab).log_probs()
    scores[:, [0, 1, vocab // 2, vocab - 1]].sum().backward()
    assert scores.isfinite().all() and params.grad.isfinite().all()
    assert torch.allclose(scores.double().exp().sum(-1), torch.ones(8, dtype=torch.float64), atol=2e-3)


@pytest.mark.parametrize(
    "distribution",
    [
        Categorical(torch.tensor([0.0, 1, -1, 2, 0.5]), 5),
        LogisticMixture(torch.tensor([0.0, 1, -0.8, 0.5, -2, -1]), 12),
    ],
)
def test_draws_follow_the_distribution(distribution):
    noise = uniform(1, range(200), 0, 100).flatten(0, 1)
    draws = distribution.with_params(distribution.params.expand(len(noise), -1)).draw(noise)
    expected = distribution.log_probs().double().softmax(-1) * len(noise)
    assert scipy.stats.chisquare(draws.bincount(minlength=distribution.vocab), expected).pvalue > 0.01


@given(st.integers(0, 2**63 - 1), st.lists(st.integers(0, 20), min_size=1, max_size=4), st.integers(0, 30))
def test_noise_depends_only_on_seed_row_and_position(seed, rows, start):
    whole = uniform(seed, range(21), 0, 40)
    assert torch.equal(uniform(seed, rows, start, 40), whole[rows, start:])
    assert whole.min() > 0 and whole.max() < 1 and not torch.equal(whole, uniform(seed ^ 1, range(21), 0, 40))


@pytest.mark.parametrize("name", ZOO)
def test_the_stated_cache_size_is_what_is_allocated(name):
    network = random_network(name)
    cache = network.new_cache(1, 10_000)
    allocated = sum(part.untyped_storage().nbytes() for part in vars(cache).values() if isinstance(part, torch.Tensor))
    assert cache_bytes(network, 4) == allocated > 0
