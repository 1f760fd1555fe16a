"""What only a real GPU can show: that captures succeed, and that the compiled kernels have no races."""

import gc
from dataclasses import replace

import pytest
import torch
from test_gpu_checks import CASES, CONTROLS, case_job, drawn, holds_to_the_step, job_for, network_named
from text_zoo import own, random_model
from zoo import ZOO

from armodels import UserError
from armodels.conformance.subject import probe_length
from armodels.sampling.fused_gpu import FusedGpuEngine
from armodels.sampling.graph import GraphEngine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("name", ZOO)
def test_graphs_match_the_eager_step(name):
    network, obstacles = network_named(name, "cuda"), []

    class Watched(GraphEngine):
        def advance(self, *arguments):
            tokens = super().advance(*arguments)
            obstacles.append(self.obstacle)
            return tokens

    for _ in range(2):
        holds_to_the_step(Watched, job_for(network, (1, 3), probe_length(network), {}))
    assert ZOO[name][0] == "ngram" or not any(obstacles), obstacles


@pytest.mark.parametrize("options", CONTROLS.values(), ids=CONTROLS)
def test_every_control_is_captured(options):
    job = job_for(network_named("audio_codes", "cuda"), (0, 2), 20, options)
    holds_to_the_step(GraphEngine, job)
    assert GraphEngine(job).stage.graphs.replays


@pytest.mark.parametrize("case", CASES)
def test_kernels_match_the_pytorch_step(case):
    holds_to_the_step(FusedGpuEngine, case_job(case, "cuda"))


@pytest.mark.parametrize("precision", [32, 16])
@pytest.mark.parametrize("name", ["odd_wavenet", "odd_transformer", "pixelcnn_binary"])
def test_a_long_run_of_many_rows_repeats_exactly(name, precision):
    network = network_named(name, "cuda")
    job = replace(job_for(network, (0,) * 37, network.domain.length or 150, CONTROLS["all"]), precision=precision)
    torch.testing.assert_close(drawn(FusedGpuEngine, job), drawn(FusedGpuEngine, job), atol=0, rtol=0)


def test_auto_is_fused_and_a_hook_falls_back_to_cached():
    model = random_model(own("chars", packed=False))
    model.network.cuda()
    assert model.sample(length=20).engine == "fused"
    model.network.embedding.register_forward_hook(lambda *_: None)
    assert model.sample(length=20).engine == "cached"


def test_running_out_of_memory_names_the_option():
    job = job_for(network_named("odd_transformer", "cuda"), (0,) * 20_000, 39, {})
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e8 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(UserError, match="batch_size"):
            GraphEngine(job)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_graph_outlives_the_others():
    kept, dropped = (job_for(network_named("transformer", "cuda"), (1, 3), 20, {}) for _ in range(2))
    expected = drawn(GraphEngine, kept)[0]
    drawn(GraphEngine, dropped)
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    assert drawn(GraphEngine, kept)[0].equal(expected)
