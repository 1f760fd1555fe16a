"""The graph engine, on a CPU. A tape of operations stands in for a CUDA graph: like one, it never runs Python again."""

import gc
import weakref
from contextlib import nullcontext
from dataclasses import dataclass, field

import pytest
import torch
from test_gpu_checks import CONTROLS, Tape, drawn, job_for
from torch import nn
from zoo import TEXT, ZOO, random_network

from armodels import UserError
from armodels.conformance.probes import engine_gap
from armodels.conformance.subject import probe_length, randomise
from armodels.core.condition import UNCONDITIONAL
from armodels.core.float32 import full_float32
from armodels.core.heads import LinearHead
from armodels.core.network import Cache, SequenceNetwork, put, take
from armodels.kernels.gpu import feed, graphs
from armodels.sampling import controls
from armodels.sampling.engine import CachedEngine
from armodels.sampling.graph import GraphEngine
from armodels.sampling.rehearsal import NotReplayable, NoWaiting, no_waiting, static_step


@pytest.fixture(autouse=True)
def tapes(monkeypatch):
    made = []

    def capture(work, device):
        with Tape() as tape, NoWaiting(device):
            work()
        made.append(tape)
        return tape.replay

    monkeypatch.setattr(graphs, "capture", capture)
    return made


@pytest.mark.parametrize("name", ZOO)
def test_replayed_steps_match_the_full_pass(name, tapes):
    network = random_network(name, torch.float64)
    length, first = probe_length(network), int(network.domain.first_given)
    row = torch.randint(network.domain.vocab, (length,))
    for starts in ((first, first + 3), (length // 2, length // 2 + 1)):
        assert engine_gap(GraphEngine, network, [row[:start] for start in starts], length).max() < 1e-9
    if ZOO[name][0] == "ngram":  # its shapes depend on the tokens
        assert not tapes
    else:  # the second run needed no new graph, and most steps were replays
        assert len(tapes) == len({network.phase(position) for position in range(1, length)} - {None})
        assert sum(tape.replays for tape in tapes) > length * 0.8


@pytest.mark.parametrize("options", CONTROLS.values(), ids=CONTROLS)
def test_every_control_is_inside_the_graph(options, tapes, monkeypatch):
    monkeypatch.setattr(feed, "MOST_STEPS", 3)
    job = job_for(random_network("pixelcnn_binary" if "guidance" in options else "transformer"), (2, 0, 5), 20, options)
    assert drawn(GraphEngine, job)[0].equal(drawn(CachedEngine, job)[0])
    assert sum(tape.replays for tape in tapes) > 10


def test_top_p_over_a_large_vocabulary_does_not_wait(tapes):
    network = random_network("wavenet")
    network.head.output[0] = nn.Linear(12, 2 * controls.SHORTLIST)
    network.head.vocab = network.head.size = 2 * controls.SHORTLIST
    network.levels = nn.Embedding(network.head.vocab + 1, network.levels.width)
    job = job_for(network, (0,), 8, {"top_p": 0.9})
    assert drawn(GraphEngine, job)[0].equal(drawn(CachedEngine, job)[0]) and tapes[0].replays


def test_a_reused_graph_takes_the_new_labels_prompts_and_tally(tapes):
    network = random_network("vocoder")
    for _ in range(2):
        job = job_for(network, (3, 4), 20, {"guidance": 2, "frequency_penalty": 3})
        job.condition.label.random_(2)
        assert drawn(GraphEngine, job)[0].equal(drawn(CachedEngine, job)[0])
    assert len(tapes) == 1


def test_other_controls_or_weights_get_a_new_graph(tapes):
    network = random_network("lstm")
    for options in ({}, {"temperature": 0.3}, {"temperature": 0.3}):
        job = job_for(network, (0,), 12, options)
        assert drawn(GraphEngine, job)[0].equal(drawn(CachedEngine, job)[0])
        if len(tapes) == 2:
            network.head.weight = nn.Parameter(-network.head.weight.detach())
    assert len(tapes) == 3


def test_two_live_engines_share_nothing():
    job = job_for(random_network("transformer"), (0,), 12, {})
    drawn(GraphEngine, job)
    first, second = GraphEngine(job), GraphEngine(job)
    assert first.stage is not second.stage and first.stage.graphs.replays


def test_kept_graphs_let_the_network_go():
    network = random_network("wavenet")
    drawn(GraphEngine, job_for(network, (0,), 4, {}))
    alive, network = weakref.ref(network), None
    gc.collect()
    assert alive() is None


@dataclass(kw_only=True)
class OwnCache(Cache):
    state: torch.Tensor
    count: int = 0
    seen: list = field(default_factory=list)


class Own(SequenceNetwork):
    """A user's network: `update` is how it carries its state from one input to the next."""

    def __init__(self, update):
        super().__init__(None, TEXT)
        self.update, self.embedding, self.head = update, nn.Embedding(11, 4), LinearHead(4, 11)

    def new_cache(self, batch, length, condition=UNCONDITIONAL):
        return OwnCache(condition=condition, state=torch.zeros(batch, 3, 4))

    def read_next(self, inputs, cache):
        self.update(cache, self.embedding(inputs))
        return cache.state.sum(1)


def in_place(cache, x):
    put(cache.state, cache.position % 3, x + take(cache.state, (cache.position + 1) % 3) / 2)


def adds_to_its_position(cache, x):
    later = cache.position
    later += 5
    cache.state.add_(x * (later // 9 - cache.position // 9))


def branches(cache, x):
    cache.state.add_(x if cache.position < 6 else -x)


def indexes(cache, x):
    cache.state[:, cache.position % 3] = x[:, 0]


def rebinds(cache, x):
    cache.state = cache.state / 2 + x


def counts(cache, x):
    cache.count += 1
    cache.state.add_(x / cache.count)


def grows(cache, x):
    cache.seen.append(x)
    cache.state.copy_(sum(cache.seen))


def masks(cache, x):
    cache.state.add_(x)
    cache.state[cache.state > 1] *= 0.5


def needs_an_int(cache, x):
    cache.state.add_(x * cache.position.bit_length())


def tells_them_apart(cache, x):
    cache.state.add_(x if isinstance(cache.position, int) else -x)


@pytest.mark.parametrize(
    ("update", "obstacle"),
    [
        (in_place, None),
        (adds_to_its_position, None),
        (branches, "waits"),
        (indexes, "waits"),
        (masks, "waits"),
        (rebinds, "replaces"),
        (counts, "replaces"),
        (grows, "replaces"),
        (needs_an_int, "fails"),
        (tells_them_apart, "another result"),
    ],
)
def test_a_users_step_is_replayed_if_it_can_be_and_is_right_either_way(update, obstacle, tapes):
    job = job_for(randomise(Own(update)).eval(), (0, 0), 16, {})
    for _ in range(2):
        engine = GraphEngine(job)
        torch.testing.assert_close(drawn(lambda _, engine=engine: engine, job), drawn(CachedEngine, job))
        assert engine.obstacle is None if obstacle is None else obstacle in engine.obstacle
        del engine
    assert len(tapes) == (obstacle is None)


def test_a_capture_that_cuda_refuses_leaves_the_sample_right(monkeypatch):
    def refuse(work, device):
        work()
        raise graphs.CaptureError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs, "capture", refuse)
    job = job_for(random_network("wavenet"), (1, 2), 12, {})
    torch.testing.assert_close(drawn(GraphEngine, job), drawn(CachedEngine, job))


def test_a_hook_sees_every_step():
    network, calls = random_network("rnn"), []
    job = job_for(network, (0,), 9, {})
    drawn(GraphEngine, job)
    network.embedding.register_forward_hook(lambda *_: calls.append(1))
    drawn(GraphEngine, job)
    assert len(calls) == 9


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name][0] != "ngram"])
def test_a_step_stays_on_the_networks_device(name, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which the meta device lacks
    network = random_network(name).to("meta")
    job = job_for(network, (2,), 6, {})
    with job.on_device():
        engine = CachedEngine(job)
        engine.predict(None)
        token, clock = engine.prefix[:, 0], engine.prefix.new_zeros(())
        for phase in {network.phase(position) for position in range(1, 20)} - {None}:
            with no_waiting(network.device):
                assert static_step(network, token, engine.cache, clock, phase).params.is_meta


def test_work_on_another_device_is_refused():
    with pytest.raises(NotReplayable, match="another device"), no_waiting(torch.device("meta")):
        torch.arange(3)


@pytest.mark.parametrize(("prompts", "named"), [((0, 0, 0), "batch_size below 3"), ((0,), "length")])
@pytest.mark.parametrize("engine", [GraphEngine, CachedEngine])
def test_running_out_of_memory_names_the_option(engine, prompts, named):
    def exhaust(cache, x):
        raise torch.OutOfMemoryError

    with pytest.raises(UserError, match=named):
        drawn(engine, job_for(Own(exhaust), prompts, 4, {}))


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_tf32_is_off_only_while_sampling_or_scoring():
    with full_float32(torch.device("cuda")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
