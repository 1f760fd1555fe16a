"""The GPU kernels without a GPU: run by Triton's interpreter through the real engine, and compiled for real targets.

Triton chooses between the two when it is imported, so each happens in a process of its own.
"""

import functools
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from test_gpu_checks import CASES, CONTROLS, case_job, drawn, holds_to_the_step, job_for, network_named
from text_zoo import own, random_model
from torch.utils._pytree import tree_leaves

from armodels import UserError, models
from armodels.core.domain import Domain
from armodels.kernels.gpu import feed
from armodels.sampling import choice, first_use, fused_gpu
from armodels.sampling.engine import CachedEngine
from armodels.sampling.fused_gpu import FusedGpuEngine, UncheckedEngine
from armodels.sampling.rehearsal import NoWaiting

pytestmark = [pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"), pytest.mark.xdist_group("triton")]

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
workers = {}


def prepare(interpret, cache):
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), TRITON_CACHE_DIR=cache)
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about infinities in lanes that are masked
    fused_gpu.device_refusal = lambda device: None
    if interpret:
        from test_triton_watch import watch_the_interpreter

        watch_the_interpreter()


def call(name, arguments):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        try:
            globals()[name].__wrapped__(**arguments | ({"monkeypatch": patch} if "monkeypatch" in arguments else {}))
        except pytest.fail.Exception as failure:  # which can't be pickled
            raise AssertionError(str(failure)) from None


def elsewhere(test, interpret):
    @functools.wraps(test)
    def forward(**arguments):
        sent = {name: None if name == "monkeypatch" else value for name, value in arguments.items()}
        workers[interpret].submit(call, test.__name__, sent).result()

    return forward


interpreted, compiled = (functools.partial(elsewhere, interpret=interpret) for interpret in (True, False))


@pytest.fixture(scope="module", autouse=True)
def processes(tmp_path_factory):
    for interpret in (True, False):
        arguments = (interpret, str(tmp_path_factory.mktemp("triton")))
        workers[interpret] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare, arguments)
    yield
    for worker in workers.values():
        worker.shutdown()


@pytest.mark.parametrize("case", CASES)
@interpreted
def test_kernels_match_the_pytorch_step(case):
    holds_to_the_step(UncheckedEngine, case_job(case, "cpu"))


@pytest.mark.parametrize(("name", "length"), [("audio_codes", 5), ("vocoder", 5), ("pixelcnn_column", 4)])
@interpreted
def test_a_runner_forgets_its_last_request(name, length, monkeypatch):
    from armodels.kernels.gpu import transformer

    monkeypatch.setattr(feed, "MOST_STEPS", 2)
    monkeypatch.setattr(transformer, "MOST_ITEMS", 2)
    network, runners = network_named(name, "cpu"), []

    def engine(job):
        running = UncheckedEngine(job)
        runners.append(running.runner)
        return running

    for prompt, penalty in ((0, -5), (3, 5)):
        job = job_for(network, (prompt,), length, {"presence_penalty": penalty})
        if job.condition.label is not None:
            job.condition.label.fill_(prompt % 2)
        holds_to_the_step(engine, job)
    assert runners[0] is runners[1]


@interpreted
def test_sample_checks_the_kernels_once_and_gives_the_cached_engines_tokens(monkeypatch):
    checks, compare = [], first_use.compare
    monkeypatch.setattr(first_use, "compare", lambda *arguments: checks.append(compare(*arguments)))
    monkeypatch.setattr(first_use, "STEPS", 3)
    monkeypatch.setattr(choice, "ENGINES", (FusedGpuEngine, CachedEngine))
    model = random_model(own("chars", packed=False), layers=1)
    for seed in range(2):
        options = {"prompt": "The", "length": 3, "seed": seed, "repetition_penalty": 1.5}
        samples = model.sample(**options)
        assert samples.engine == "fused" and samples.tokens.equal(model.sample(**options, engine="cached").tokens)
    assert len(checks) == 1


@pytest.mark.parametrize(("fault", "named"), [("weights", "parameters are off"), ("controls", "another token")])
@interpreted
def test_a_mismatch_on_first_use_is_an_error(fault, named, monkeypatch):
    from armodels.kernels.gpu import stack

    pack, rules_of = stack.pack, fused_gpu.rules_of
    if fault == "weights":
        monkeypatch.setattr(stack, "pack", lambda weight, *rest: pack(1.02 * weight, *rest))
    else:
        monkeypatch.setattr(fused_gpu, "rules_of", lambda job: rules_of(job)._replace(temperature=0.5))
    job = job_for(network_named("vocoder", "cpu"), (0, 0), 2, {})
    for _ in range(2):
        with pytest.raises(first_use.KernelMismatch, match=named):
            FusedGpuEngine(job)


@pytest.mark.parametrize(("name", "weight"), [("vocoder", "embedding"), ("transformer", "blocks.0.feed_forward.up")])
@interpreted
def test_overflow_at_16_bits_is_an_error_not_a_sample(name, weight):
    network = network_named(name, "cpu")
    network.get_submodule(weight).weight.data *= 1e4
    if name == "vocoder":
        network.embedding.bias.data *= 1e6
    job = job_for(network, (0,), 1, {}, 16)
    with pytest.raises(UserError, match="precision=32"):
        drawn(UncheckedEngine, job)
    drawn(UncheckedEngine, replace(job, precision=32))


@interpreted
def test_tiles_shrink_until_the_device_takes_them(monkeypatch):
    import triton

    from armodels.kernels.gpu import gated

    run = gated.sample.run

    def cramped(*arguments, stages, **options):
        if stages > 1:
            raise triton.OutOfResources(stages, 1, "shared memory")
        run(*arguments, stages=stages, **options)

    monkeypatch.setattr(gated.sample, "run", cramped)
    holds_to_the_step(UncheckedEngine, job_for(network_named("vocoder", "cpu"), (0,), 3, {}))


@interpreted
def test_a_missing_barrier_is_noticed(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    monkeypatch.setattr(interpreter_builder, "create_barrier", lambda: None)
    with pytest.raises(Exception, match="no barrier"):
        drawn(UncheckedEngine, job_for(network_named("vocoder", "cpu"), (0,), 1, {}))


@pytest.mark.parametrize(("shortened", "named"), [(True, "outside"), (False, "another program")])
@interpreted
def test_a_stray_access_is_noticed(shortened, named):
    from armodels.kernels.gpu import blocks

    inputs, table, x = torch.zeros(2, 1, dtype=torch.long), torch.zeros(4), torch.zeros(7 if shortened else 8)
    with pytest.raises(Exception, match=named):
        blocks.embed[(2,)](inputs, table if shortened else x[4:], None, None, x, inputs, 1, 1, 4, 4, False)


@pytest.mark.parametrize("name", ["gpt2", "image_codes", "vocoder", "pixelcnn_mixture"])
@compiled
def test_every_tensor_is_on_the_networks_device_and_contiguous(name, monkeypatch):
    from triton.runtime.jit import JITFunction

    launched, network = [], network_named(name, "meta")
    monkeypatch.setattr(JITFunction, "run", lambda _, *arguments, **options: launched.extend(tree_leaves(arguments)))
    job, kind = job_for(network, (17, 17), 30, {}), fused_gpu.runner_for(network)
    with job.on_device():
        runner, inputs = kind(network, kind.pack(network, 16), 2, 1, True, job.length), job.network_inputs()
        with NoWaiting(network.device):
            runner.begin(network, *inputs)
            runner.run(network, 4, None)
    assert {(part.device.type, part.is_contiguous()) for part in launched if torch.is_tensor(part)} == {("meta", True)}


@interpreted
def test_auto_passes_over_shapes_that_have_no_kernel(monkeypatch):
    monkeypatch.setattr(choice, "ENGINES", (FusedGpuEngine, CachedEngine))
    wide = models.build("wavenet", {"layers": 1, "width": 257}, Domain(256, "mu_law"))
    for network, named in ((wide, "width up to 256"), (network_named("lstm", "cpu"), "no kernel")):
        assert choice.choose_engine("auto", network) is CachedEngine
        with pytest.raises(UserError, match=named):
            choice.choose_engine("fused", network)


def test_the_interpreter_stays_in_its_own_process():
    assert "TRITON_INTERPRET" not in os.environ
    assert "NVIDIA GPU" in FusedGpuEngine.refusal(network_named("wavenet", "cpu"))


LLAMA = {"layers": 1, "width": 768, "heads": 12, "context": 64}
GPT2 = {**LLAMA, "positions": "learned", "norm": "layer", "activation": "gelu_tanh", "qk_norm": False}
# A network, its streams, and the precision.
SHAPES = {
    "wavenet": ("wavenet", {"layers": 30, "width": 64, "skip_width": 256}, Domain(256, "mu_law"), 1, 16),
    "pixelcnn": ("pixelcnn", {"layers": 10, "width": 128}, Domain(256, "pixels", (2, 2, 1), labels=2), 64, 16),
    "widest": ("wavenet", {"layers": 2, "width": 256, "skip_width": 512}, Domain(256, "mu_law", labels=2), 2, 8),
    "colour": ("pixelcnn", {"layers": 2, "width": 128, "skip_width": 128}, Domain(256, "pixels", (2, 2, 3)), 1, 32),
    "gpt2": ("transformer", GPT2, Domain(5000), 1, 8),
    "llama": ("transformer", LLAMA, Domain(16384, labels=2), 64, 16),
}


def compile_for(capability, job, monkeypatch):
    """Every kernel that the engine launches for `job`, compiled from the very arguments of its launch."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    from armodels.kernels.gpu import linear, stack, transformer

    kernels, run = {}, jit.JITFunction.run

    def only_compile(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", only_compile)
    monkeypatch.setattr(stack, "shared_memory", lambda device: SHARED_MEMORY[capability])
    for module in (linear, transformer):
        monkeypatch.setattr(module, "overlaps", lambda device: capability >= 90)
    drawn(UncheckedEngine, job, torch.zeros(len(job.prompts), 1, dtype=torch.long))
    return list(kernels.values())


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("shape", SHAPES)
@compiled
def test_kernels_compile_within_shared_memory(shape, capability, monkeypatch):
    *network, streams, precision = SHAPES[shape]
    guided = bool(network[2].labels)
    job = job_for(
        models.build(*network), (0,) * (streams // (1 + guided)), 1, CONTROLS["all"] if guided else {}, precision
    )
    kernels = compile_for(capability, job, monkeypatch)
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_MEMORY[capability]
    code = "".join(kernel.asm["ptx"] for kernel in kernels)
    assert f".target sm_{capability}" in code and ".tf32" not in code
    assert all(kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"]) for kernel in kernels)
    assert ("mma.sync" in code or "wgmma" in code) == (precision < 32 and shape != "gpt2")  # its stream is a vector
