"""Two torchrun nodes on loopback, over gloo. With two GPUs, the same tests run two ranks over NCCL."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import tiny
import torch

import armodels

pytestmark = pytest.mark.xdist_group("distributed")  # so that the ranks run once
GPUS = torch.cuda.device_count() >= 2
ACCELERATOR = "cuda" if GPUS else "cpu"
# AdamW, because orthogonalising a gradient that is nearly zero magnifies its rounding.
SHARED = {
    "trainer__accelerator": ACCELERATOR,
    "trainer__limit_val_batches": 99,
    "optim__name": "adamw",
    "data__batch_size": 5,
}


@pytest.fixture(scope="module")
def cases(trained):
    own = {
        "transformer": ("transformer", {}),
        "fsdp": (
            "transformer",
            {"trainer__strategy": "fsdp", "checkpoint_activations": True, "model__tie_embeddings": True},
        ),
        "fsdp_muon": (
            "transformer",
            {"trainer__strategy": "fsdp", "optim__name": "muon", "trainer__accumulate_grad_batches": 2},
        ),
        "pixelcnn": ("pixelcnn", {"model__conditional": True}),  # three validation images
        "wavenet": ("wavenet", {"trainer__accumulate_grad_batches": 2, "data__crop": 800}),
        "vqvae": ("vqvae", {}),
        "fsq": ("vqvae", {"model__quantizer": "fsq"}),
        "prior": (
            "vq_transformer",
            {
                "model__tokenizer": str(trained("vqvae")),
                "data__val_fraction": 0.01,
                "model__dropout": 0,
                "trainer__strategy": "fsdp",
            },
        ),
        "vq_transformer": ("vq_transformer", {}),
    }
    return {name: (model, name, SHARED | changes) for name, (model, changes) in own.items()} | {
        "extended": (None, "fsdp_muon", {"max_steps": 8})
    }


@pytest.fixture(scope="module")
def two(data, cases, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    layouts = [["--nproc-per-node=2"]] if GPUS else [["--nnodes=2", f"--node-rank={node}"] for node in (0, 1)]
    script = [Path(ranks.__file__), data, root, json.dumps(cases), ACCELERATOR]
    kernels = Path(os.environ["ARMODELS_CACHE"], "kernels")
    kernels.mkdir(exist_ok=True)
    (root / "cache").mkdir()  # no tokens yet, so that a rank has to write them
    (root / "cache/kernels").symlink_to(kernels)
    environment = os.environ | {"ARMODELS_CACHE": str(root / "cache")}
    nodes = [subprocess.Popen([*torchrun, *layout, *script], env=environment) for layout in layouts]
    try:
        assert [node.wait(400) for node in nodes] == [0] * len(nodes)
    finally:
        for node in nodes:
            node.terminate()
    return root


def both(root, name):
    return [torch.load(root / f"{name}-{rank}.pt") for rank in (0, 1)]


NAMES = ["transformer", "fsdp", "fsdp_muon", "pixelcnn", "wavenet", "vqvae", "fsq", "prior"]


@pytest.mark.parametrize("name", NAMES)
def test_two_ranks_compute_what_one_does(name, two, cases, data, tmp_path):
    model, _, changes = cases[name]
    one, pair = ranks.observed(model, data, tmp_path, changes), both(two, name)[0]
    steps = 1 if name == "vqvae" else 2  # after one step, the codebook is placed on rank 0's own vectors
    torch.testing.assert_close(pair["gradients"][:steps], one["gradients"][:steps], rtol=1e-3, atol=1e-6)
    assert any(gradient.abs().max() > 1e-3 for gradient in one["gradients"][0].values())
    if name != "vqvae":
        assert tiny.metrics(two / name, "val/loss")[6] == pytest.approx(tiny.metrics(tmp_path, "val/loss")[6], rel=1e-3)


@pytest.mark.parametrize("name", [*NAMES, "vq_transformer"])
def test_ranks_read_different_data_and_end_with_the_same_weights(name, two):
    first, second = both(two, name)
    assert (len(first["tokens"]), len(second["tokens"])) in ((2, 3), (1, 2))
    if name not in ("prior", "vq_transformer"):  # different images can have the same codes
        assert not set(map(tuple, first["tokens"].tolist())) & set(map(tuple, second["tokens"].tolist()))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("name", [*NAMES, "vq_transformer"])
def test_held_out_figures_count_each_token_once(name, two):
    """The metrics are summed over the ranks, and the summary is one process's, from the checkpoint."""
    summary = tiny.summary(two / name)
    shared = tiny.metrics(two / name, "val/loss")[summary["best_step"]]
    assert shared == pytest.approx(summary["validation"]["loss"], rel=1e-4)


def test_one_rank_prepares_data_and_writes_files(two):
    first, second = both(two, "vq_transformer")
    assert {"tokens", "metrics.csv", ".best.ckpt.partial"} <= {
        Path(path).name.replace(".metrics.csv.partial", "metrics.csv") for path in first["written"]
    }
    assert second["written"] == []


def test_a_sharded_run_resumes_sharded(two, cases, data, tmp_path):
    tiny.fit("transformer", data, tmp_path, **cases["fsdp_muon"][2])
    armodels.fit(resume=tmp_path, max_steps=8)
    assert tiny.metrics(two / "fsdp_muon", "val/loss") == pytest.approx(tiny.metrics(tmp_path, "val/loss"), rel=1e-3)


def test_slurm_tasks_join_one_run(data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NNODES": "2",
        "SLURM_LOCALID": "0",
        "SLURM_JOB_ID": "1",
    }
    job |= {"SLURM_NODELIST": "127.0.0.1", "SLURM_NTASKS_PER_NODE": "1", "MASTER_PORT": str(port)}
    command = tiny.argv("train", *tiny.arguments("nnlm", data, tmp_path / "run"))
    tasks = [
        subprocess.Popen(
            command,
            env=os.environ | job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    printed = [task.communicate(timeout=200)[0] for task in tasks]
    assert (
        [task.returncode for task in tasks] == [0, 0] and "on 2 x cpu" in printed[0] and "Validation" not in printed[1]
    )
