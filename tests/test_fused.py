"""The fused engine's distributions, against the network's full pass in float64."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import ZOO, random_network, subject

from armodels import UserError, models
from armodels.conformance.subject import random_condition, randomise
from armodels.core.domain import Domain
from armodels.kernels.cpu import attention, team, threads, transformer, wavenet
from armodels.models.wavenet import WaveNet
from armodels.sampling import loop
from armodels.sampling.choice import choose_engine
from armodels.sampling.controls import Controls, guide
from armodels.sampling.engine import FREE, CachedEngine, Job
from armodels.sampling.fused import FusedEngine
from armodels.sampling.noise import uniform
from armodels.sampling.precision import rounded

FUSED = [name for name, (network, _, _) in ZOO.items() if network in ("transformer", "pixelcnn", "wavenet")]
FAMILIES = ["gpt2", "pixelcnn_mixture", "vocoder"]
WIDTHS = st.sampled_from([1, 2, 7, 16, 31, 33, 64, 65, 130])  # around a vector's width, and a panel's


@pytest.fixture(autouse=True, scope="module")
def helpers_never_rest():
    """Or a busy machine would leave teams untested."""
    with mock.patch.multiple(team, REST_SECONDS=0, _resting_until={}):
        yield


def run(job, chunk=1000):
    """All the tokens, and the parameters from `job.start` on."""
    rows = len(job.prompts)
    tokens = torch.full((rows, job.length), FREE)
    for row, prompt in zip(tokens, job.prompts, strict=True):
        row[: len(prompt)] = prompt
    engine, record = FusedEngine(job), torch.zeros(rows, job.length, job.network.head.size)
    for start in range(job.start, job.length, chunk):
        stop = min(start + chunk, job.length)
        noise = uniform(0, range(rows), start, stop)
        tokens[:, start:stop] = engine.advance(noise, tokens[:, start:stop], record[:, start:stop])
    return tokens, record[:, job.start :]


def job_for(network, rows=3, length=40, precision=32):
    length = network.domain.length or length
    prompts = list(torch.ones(rows, int(network.domain.first_given), dtype=torch.long))
    return Job(network, prompts, length, random_condition(network.domain, rows, length), Controls(), precision)


@torch.no_grad()
def full_pass(job, tokens, precision):
    network = copy.deepcopy(rounded(job.network, precision)).double()
    if job.controls.guided:
        distribution = guide(network(tokens.repeat(2, 1), job.condition.guided()), job.controls.guidance)
    else:
        distribution = network(tokens, job.condition)
    return distribution.with_params(distribution.params[:, job.start :])


def assert_matches(job, chunk=1000):
    tokens, record = run(job, chunk)
    assert all(row[: len(prompt)].equal(prompt) for row, prompt in zip(tokens, job.prompts, strict=True))
    torch.testing.assert_close(record.double(), full_pass(job, tokens, job.precision).params, atol=1e-4, rtol=1e-5)


def check_any_request(data, name, options, domain):
    """Any batch, prompts, chunks, precision and threads, with calls so short that every boundary is crossed."""
    torch.manual_seed(0)
    network = randomise(models.build(name, options, domain)).eval()
    rows, first = data.draw(st.sampled_from([1, 2, 3, 5, 7, 13, 29])), int(domain.first_given)
    length = domain.length or data.draw(st.integers(first + 1, 150))
    start = data.draw(st.integers(first, length - 1))
    prompts = [torch.randint(domain.vocab, (min(start + row % 3, length),)) for row in range(rows)]
    controls = Controls(guidance=data.draw(st.sampled_from([1, 0, 2.5])) if domain.labels else 1)
    precision, work = data.draw(st.sampled_from([32, 16, 8])), data.draw(st.sampled_from([1, 1e6, 1e12]))
    with (
        mock.patch.object(threads, "available", return_value=data.draw(st.integers(1, 3))),
        mock.patch.multiple(transformer, CALL_WORK=work),
        mock.patch.multiple(team, SHARE_WORK=1),
        mock.patch.multiple(attention, LARGE=1 << 16),
        mock.patch.multiple(wavenet, CALL_WORK=work),
    ):
        job = Job(network, prompts, length, random_condition(domain, rows, length), controls, precision)
        assert_matches(job, data.draw(st.sampled_from([1, 5, 64, 1000])))


GATED = {"layers": st.integers(1, 6), "width": WIDTHS, "skip_width": WIDTHS, "mixtures": st.integers(1, 23)}
GATED |= {"head": st.sampled_from(["categorical", "mixture"])}
VOCABS, LABELS = st.sampled_from([2, 63, 65, 256]), st.sampled_from([0, 3])


@given(st.data(), st.fixed_dictionaries({**GATED, "cycle": st.integers(1, 6)}), VOCABS, LABELS, st.integers(0, 9))
def test_any_wavenet(data, options, vocab, labels, hop):
    check_any_request(data, "wavenet", options, Domain(vocab, "mu_law", labels=labels, mels=hop and 3, hop=hop or 1))


@given(
    st.data(),
    st.fixed_dictionaries({**GATED, "dilations": st.sampled_from([[1], [1, 2, 3, 7], [1, 2, 4, 5, 11]])}),
    st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 7, 14]), st.sampled_from([1, 3])),
    VOCABS,
    LABELS,
)
def test_any_pixelcnn(data, options, grid, vocab, labels):
    check_any_request(data, "pixelcnn", options, Domain(vocab, "pixels", grid, labels=labels))


@st.composite
def transformers(draw):
    flags = ("attention_bias", "feed_forward_bias", "qk_norm", "tie_embeddings")
    kv_heads, positions = draw(st.integers(1, 3)), draw(st.sampled_from(["rope", "learned"]))
    return {name: draw(st.booleans()) for name in flags} | {
        "layers": draw(st.integers(1, 3)),
        "width": draw(st.sampled_from([7, 16, 33, 64, 65, 130])),
        "hidden": draw(WIDTHS),
        "kv_heads": kv_heads,
        "heads": kv_heads * draw(st.sampled_from([1, 2, 7])),
        "head_width": draw(st.sampled_from([6, 34, 64, 66])) + (positions == "learned"),
        "context": draw(st.sampled_from([2, 3, 17, 64, 65, 131])),
        "positions": positions,
        "norm": draw(st.sampled_from(["rms", "layer"])),
        "activation": draw(st.sampled_from(["swiglu", "gelu", "gelu_tanh"])),
    }


@settings(max_examples=60)
@given(st.data(), transformers(), VOCABS, LABELS, st.sampled_from([{}, {"first_given": True}, {"grid": (5, 3, 1)}]))
def test_any_transformer(data, options, vocab, labels, kind):
    check_any_request(data, "transformer", options, Domain(vocab, labels=labels, **kind))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_row_is_the_same_to_the_last_bit_in_any_batch_on_any_threads(name, monkeypatch):
    job = job_for(random_network(name), rows=31, precision=16)
    alone = Job(job.network, job.prompts[:1], job.length, job.condition.map(lambda part: part[:1]), Controls(), 16)
    tokens, record = run(alone)
    monkeypatch.setattr(threads, "available", lambda: 3)
    monkeypatch.setattr(team, "SHARE_WORK", 1)
    together = run(job)
    assert together[0][:1].equal(tokens)
    if name != "vocoder":  # whose spectrogram goes through PyTorch's products
        assert together[1][:1].equal(record)


@pytest.mark.parametrize("name", ["wavenet", "pixelcnn"])
def test_a_team_shares_one_stream(name, monkeypatch):
    monkeypatch.setattr(threads, "available", lambda: 2)
    monkeypatch.setattr(team, "SHARE_WORK", 1)
    domain = Domain(256, "mu_law") if name == "wavenet" else Domain(256, "pixels", (6, 40, 3))
    network = randomise(models.build(name, {"layers": 8, "width": 40, "skip_width": 150}, domain)).eval()
    with mock.patch.object(threads, "pool", wraps=threads.pool) as pool:
        assert_matches(job_for(network, rows=1, length=2000))
    assert pool.called


def test_a_team_finishes_without_members_that_never_come(monkeypatch):
    monkeypatch.setattr(threads, "available", lambda: 4)
    monkeypatch.setattr(team, "SHARE_WORK", 1)
    monkeypatch.setattr(threads, "pool", pool := mock.Mock())
    assert_matches(job_for(random_network("grouped_query"), rows=5))
    assert pool().submit.called


@pytest.mark.parametrize("name", [name for name in FUSED if name != "wavenet_16_bit"])
def test_narrow_weights_stay_close_to_the_full_ones(name):
    network, divergences = random_network(name), {}
    for precision in (16, 8):
        job = job_for(network, precision=precision)
        tokens, record = run(job)
        full = full_pass(job, tokens, 32)
        exact, found = full.log_probs(), full.with_params(record.double()).log_probs()
        divergences[precision] = (exact.exp() * (exact - found)).sum(-1).mean().item()
    assert divergences[16] < 1e-6 and 100 * divergences[16] < divergences[8] < 1e-2


def draw(network, engine=FusedEngine, precision=16, rows=2, length=20, **options):
    job = job_for(network, rows, length)
    sampler = loop.Sampler(network, engine, Controls(), 0, precision, **options)
    pieces = [[] for _ in job.prompts]
    for row, tokens in sampler.run([loop.Row(*row, job.length) for row in enumerate(job.prompts)], job.condition):
        pieces[row.index] += tokens.tolist()
    return pieces


@pytest.mark.parametrize("name", ["gpt2", "pixelcnn", "wavenet"])
def test_engines_draw_the_same_tokens_from_rounded_weights(name):
    network = random_network(name)
    before = copy.deepcopy(network.state_dict())
    assert draw(network, precision=8, rows=8) == draw(network, CachedEngine, precision=8, rows=8)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)


def test_a_rounded_network_shares_what_it_does_not_round():
    network = random_network("gpt2")
    narrow = rounded(network, 8)
    assert narrow is rounded(network, 8) and narrow.embedding.weight is network.embedding.weight
    error = (narrow.head.weight - network.head.weight).abs().amax(1) / network.head.weight.abs().amax(1)
    assert error.min() > 0 and error.max() <= 0.5001 / 127


EDITS = {
    "one value": lambda layer: layer.weight[1, 2:3].add_(3),
    "through data": lambda layer: layer.weight.data.mul_(-2),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn_like(layer.weight))),
    "loaded": lambda layer: layer.load_state_dict({name: -part for name, part in layer.state_dict().items()}),
}


@pytest.mark.parametrize("edit", EDITS)
def test_weights_are_packed_once_and_again_when_they_change(edit):
    job = job_for(random_network("wavenet"), precision=16)
    with mock.patch.object(wavenet.WaveNetRunner, "pack", wraps=wavenet.WaveNetRunner.pack) as pack:
        assert_matches(job)
        assert_matches(job)
        assert pack.call_count == 1
        with torch.no_grad():
            EDITS[edit](job.network.stack.gates[0])
        assert_matches(job)


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_weights_do_not_keep_their_network_alive(name):
    network = random_network(name)
    assert_matches(job_for(network, precision=16))
    reference = weakref.ref(network)
    del network
    gc.collect()
    assert reference() is None


class Louder(WaveNet):
    def _trunk(self, *arguments):
        return 2 * super()._trunk(*arguments)


class Renamed(WaveNet):
    """Adds to the class, and changes nothing."""

    def greeting(self):
        return "hello"


def test_only_the_maths_that_a_kernel_knows_is_served():
    config, domain = subject("wavenet").config, subject("wavenet").domain
    hooked, wrapped = WaveNet(config, domain), WaveNet(config, domain)
    hooked.stack.skip.register_forward_hook(lambda module, inputs, output: -output)
    nn.utils.parametrizations.weight_norm(wrapped.stack.skip)
    pruned = random_network("gpt2")
    del pruned.blocks[-1]
    refused = {
        "blocks have been added or removed": pruned,
        "overrides _trunk": Louder(config, domain),
        "stack.skip has a hook": hooked,
        "stack.skip is a ParametrizedLinear": wrapped,
        "float64": WaveNet(config, domain).double(),
        "on meta": WaveNet(config, domain).to("meta"),
        "no kernel for this LSTM": random_network("lstm"),
    }
    for reason, network in refused.items():
        assert choose_engine("auto", network) is CachedEngine
        with pytest.raises(UserError, match=reason):
            choose_engine("fused", network)
    for network in (Renamed(config, domain), *map(random_network, FUSED)):
        assert choose_engine("auto", network) is FusedEngine


def test_what_would_index_out_of_bounds_is_refused():
    network = random_network("transformer")
    job = job_for(network, rows=1, length=4)
    for steps, rows, token in [(5, 1, FREE), (2, 2, FREE), (2, 1, network.domain.vocab)]:
        with pytest.raises(ValueError):
            FusedEngine(job).advance(uniform(0, range(rows), 0, steps), torch.full((rows, steps), token))
    with pytest.raises(ValueError, match="vocabulary"):
        FusedEngine(Job(network, [torch.tensor([99])], 4, job.condition, Controls()))


@pytest.mark.parametrize("name", ["gpt2", "pixelcnn", "wavenet"])
def test_rows_are_batched_to_fit_in_memory_or_refused(name, monkeypatch):
    network = random_network(name)
    expected, row = draw(network, rows=9), FusedEngine.row_bytes(network, network.domain.length or 20)
    monkeypatch.setattr(loop, "free_memory", lambda device: 8 * (row + 64 * network.head.size))
    with mock.patch.object(loop, "Job", wraps=Job) as jobs:
        assert draw(network, rows=9, batch_size=9) == expected
        assert [len(call.args[1]) for call in jobs.call_args_list] == [4, 4, 1]
        monkeypatch.setattr(loop, "free_memory", lambda device: row - 1)
        with pytest.raises(UserError, match="Lower length"):
            draw(network, rows=1)
        assert jobs.call_count == 3


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert loop.free_memory(torch.device("cpu")) > 1e6
    limit.write_text("1000000\n")
    assert loop.free_memory(torch.device("cpu")) < 1e6
