import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
import tiny
import torch

import armodels
from armodels import UserError
from armodels.training.folder import RunFolder
from armodels.training.module import Learner
from armodels.training.objectives import Likelihood

RANDOM = {
    "transformer": {"model__dropout": 0.2},
    "pixelcnn": {"model__conditional": True, "data__flip": True, "data__binarize": "dynamic", "model__dropout": 0.1},
    "wavenet": {"trainer__accumulate_grad_batches": 2},
    "vqvae": {},
    "vq_transformer": {"trainer__precision": "bf16-mixed"},
}


@contextmanager
def at_step(step, act):
    """Call `act` with the learner, once, when it reaches `step`."""
    original, pending = Learner.optimizer_step, [act]

    def spy(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        if self.step == step and pending:
            pending.pop()(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "optimizer_step", spy)
        yield


def interrupt(learner):
    signal.raise_signal(signal.SIGINT)


def assert_same_run(first, second):
    for column in ("train/loss", "val/loss", "lr"):
        assert tiny.metrics(first, column) == tiny.metrics(second, column)
    ours, theirs = (torch.load(run / "checkpoints/last.ckpt") for run in (first, second))
    for part in ("weights", "moments"):
        torch.testing.assert_close(ours["training"][part], theirs["training"][part], rtol=0, atol=0)
    averages = [(saved["network"] or saved["codec"])["weights"] for saved in (ours, theirs)]
    torch.testing.assert_close(*averages, rtol=0, atol=0)


@pytest.mark.parametrize("model", RANDOM)
def test_a_resumed_run_is_the_unbroken_run_bit_for_bit(model, data, tmp_path, cli):
    changes = {"trainer__max_steps": 24, "trainer__log_every_n_steps": 3, **RANDOM[model]}
    tiny.fit(model, data, tmp_path / "whole", **changes)
    with at_step(5, interrupt):
        status, _, error = cli("train", *tiny.arguments(model, data, tmp_path / "broken", **changes))
    assert status == 130 and f"resume={tmp_path}/broken\n" in error
    with at_step(17, interrupt):
        assert cli("train", f"resume={tmp_path}/broken")[0] == 130
    assert cli("train", f"resume={tmp_path}/broken")[0] == 0
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_larger_limit_extends_a_finished_run(data, tmp_path):
    tiny.fit("transformer", data, tmp_path, trainer__max_steps=20, trainer__log_every_n_steps=1)
    before = tiny.summary(tmp_path)["nats_per_token"]
    with pytest.raises(UserError, match="already taken 20 steps"):
        armodels.fit(resume=tmp_path, max_steps=10)
    armodels.fit(resume=tmp_path, max_steps=120)
    rates = tiny.metrics(tmp_path, "lr")
    assert list(rates) == list(range(1, 121)) and rates[21] < rates[30] == max(rates.values()) > 50 * rates[120]
    assert tiny.summary(tmp_path)["nats_per_token"] < before


def test_resuming_on_changed_data_or_into_a_live_run_is_refused(data, tmp_path):
    shutil.copytree(data / "text", tmp_path / "text")
    run = tmp_path / "run"
    tiny.fit("transformer", tmp_path, run)
    with RunFolder(run).held(), pytest.raises(UserError, match="live run"):
        armodels.fit(resume=run, max_steps=9)
    (tmp_path / "text").rename(tmp_path / "moved")
    assert armodels.fit(resume=run, data=tmp_path / "moved").evaluate()["tokens"] == tiny.summary(run)["tokens"]
    armodels.fit(resume=run, max_steps=9)
    (tmp_path / "moved/story.txt").write_text(tiny.prose(200, seed=1), encoding="utf-8")
    with pytest.raises(UserError, match="has changed"):
        armodels.fit(resume=run, max_steps=12)
    assert tiny.summary(run)["steps"] == 9


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda root: (root / "run/checkpoints/last.ckpt").unlink(), "no last.ckpt"),
        (lambda root: (root / "images/light").rename(root / "images/pale"), "has changed"),
        (
            lambda root: (path := root / "run/config.yaml").write_text(
                path.read_text().replace("layers: 3", "layers: 4")
            ),
            "began with",
        ),
    ],
)
def test_a_resume_that_would_not_continue_the_run_is_refused(damage, cause, data, tmp_path):
    shutil.copytree(data / "images", tmp_path / "images")
    tiny.fit("pixelcnn", tmp_path, tmp_path / "run", model__conditional=True)
    best = (tmp_path / "run/checkpoints/best.ckpt").read_bytes()
    damage(tmp_path)
    with pytest.raises(UserError, match=cause):
        armodels.fit(resume=tmp_path / "run", max_steps=8)
    assert (tmp_path / "run/checkpoints/best.ckpt").read_bytes() == best


def test_a_signal_at_a_stages_last_step_stops_the_run(data, tmp_path):
    with at_step(6, interrupt), pytest.raises(KeyboardInterrupt):
        tiny.fit("vq_transformer", data, tmp_path)
    assert not (tmp_path / "metrics.csv").exists() and armodels.fit(resume=tmp_path).generates


def saved_step(run):
    armodels.load(run).sample(length=2, engine="cached")
    return torch.load(run / "checkpoints/last.ckpt")["training"]["step"]


def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoints(data, tmp_path):
    def poison(learner):
        learner.objective.loss = lambda *arguments: Likelihood.loss(None, *arguments) * torch.nan

    with at_step(5, poison), pytest.raises(UserError, match="stopped being finite by step 6"):
        tiny.fit("transformer", data, tmp_path, trainer__max_steps=20, trainer__val_check_interval=2)
    assert saved_step(tmp_path) == 4


def test_a_full_disk_spares_the_checkpoints(data, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(learner):  # the system now fails any write past 4 kB, in the middle of a checkpoint
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    try:
        with at_step(5, fill), pytest.raises(UserError, match=f"Couldn't save .*{os.strerror(errno.EFBIG)}"):
            tiny.fit("transformer", data, tmp_path, trainer__max_steps=20, trainer__val_check_interval=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_step(tmp_path) == 4
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


KILLER = """
import gc, os, signal, sys, time
from pathlib import Path
import torch._dynamo, armodels, armodels.training.run  # once, so that each fork starts at once
from armodels.training.supervisor import Supervisor

gc.freeze()  # or each fork would copy every page as it collects
run = Path(sys.argv[1])
for delay in sys.argv[2:]:
    started, start = os.pipe()
    if (child := os.fork()) == 0:
        Supervisor.on_train_batch_start = lambda *_: os.write(start, b".")
        armodels.fit(resume=run)
        os._exit(0)
    os.close(start)
    os.read(started, 1)
    time.sleep(float(delay))
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    for name in ("best", "last"):
        armodels.load(run / "checkpoints" / f"{name}.ckpt")
"""


def test_twenty_kills_lose_nothing(data, tmp_path):
    # Saving at every step puts most kills inside a write.
    changes = {"trainer__max_steps": 300, "trainer__val_check_interval": 1, "model__dropout": 0.1}
    tiny.fit("transformer", data, tmp_path / "whole", **changes)
    with at_step(1, interrupt), pytest.raises(KeyboardInterrupt):
        tiny.fit("transformer", data, tmp_path / "killed", **changes)
    moments = random.Random(0)
    delays = [str(moments.uniform(0, 0.06)) for _ in range(20)]
    subprocess.run([*tiny.argv("")[:1], "-c", KILLER, tmp_path / "killed", *delays], check=True, timeout=300)
    armodels.fit(resume=tmp_path / "killed")
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.parametrize(("number", "strategy"), [(signal.SIGINT, "ddp"), (signal.SIGTERM, "fsdp")])
def test_a_signal_saves_a_run_on_two_ranks(number, strategy, data, tmp_path):
    run = tmp_path / "run"
    words = tiny.arguments(
        "transformer",
        data,
        run,
        trainer__max_steps=10**5,
        trainer__devices=2,
        trainer__strategy=strategy,
        compile=False,
    )
    with subprocess.Popen(
        tiny.argv("train", *words), stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        while not ((run / "metrics.csv").exists() and (run / "metrics.csv").stat().st_size):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C reaches the whole group
        error = process.communicate(timeout=60)[1]
    step = saved_step(run)
    assert process.returncode == 128 + number and error.strip().startswith(f"Stopped and saved at step {step:,}.")
    armodels.fit(resume=run, devices=1, max_steps=step + 2)
    assert saved_step(run) == step + 2
