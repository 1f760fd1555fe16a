import csv
import json
import subprocess
import sys

import hydra
import pytest
import tiny
import yaml
from test_resume import at_step, interrupt

import armodels
from armodels.cli import configs
from armodels.training import descent
from armodels.training.dashboard import workspace


def offline_runs(run):
    """Each W&B run in a run folder, as lists of records by kind, read back by W&B's own client."""
    found = []
    for folder in sorted(run.glob("wandb/offline-run-*")):
        lines = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder], text=True)
        kinds = {}
        for record in map(json.loads, lines.splitlines()):
            kinds.setdefault(record["type"], []).append(record.get(record["type"]))
        found.append(kinds)
    return found


def logged(records):
    return {key.partition(".")[0] for row in records["history"] for key in row["item"]}


def ranking(folder):
    with (folder / "ranking.csv").open() as file:
        return list(csv.DictReader(file))


def sweep_words(data, out, **changes):
    return tiny.arguments("transformer", data, out, **changes)


def test_a_sweep_survives_a_failing_job_and_ranks_the_rest(data, tmp_path):
    words = sweep_words(data, tmp_path / "sweep", optim__lr="0.001,1e30,0.01,-1", wandb__mode="offline")
    done = tiny.command("train", "-m", *words, status=1)
    assert "2 of 4 jobs failed: 1, 3." in done.stderr and "Traceback" not in done.stderr
    rows = ranking(tmp_path / "sweep")
    assert [(row["rank"], row["options"]) for row in rows] == [
        ("1", "optim.lr=0.01"),
        ("2", "optim.lr=0.001"),
        ("", "optim.lr=1e+30"),
        ("", "optim.lr=-1"),
    ]
    assert (tmp_path / "sweep/ranking.png").exists()
    runs = [offline_runs(tmp_path / "sweep" / job)[0] for job in "0123"]
    assert len({run["run"][0]["run_id"] for run in runs}) == 4 and {run["run"][0]["run_group"] for run in runs} == {
        "sweep"
    }
    assert [run["exit"][0].get("exit_code", 0) for run in runs] == [0, 1, 0, 1]


def test_a_sweep_over_models_and_devices(data, tmp_path):
    shared = [
        f"data.path={data}/text",
        "model.width=16",
        "trainer.max_steps=3",
        "trainer.accelerator=cpu",
        "wandb.mode=disabled",
    ]
    done = tiny.command("train", "-m", "model=nnlm,rnn", "trainer.devices=2", *shared, cwd=tmp_path)
    (folder,) = tmp_path.glob("runs/*")
    assert done.stdout.count("on 2 x cpu") == 2 and len(ranking(folder)) == 2
    assert [yaml.safe_load((folder / job / "config.yaml").read_text())["model"]["name"] for job in "01"] == [
        "nnlm",
        "rnn",
    ]


def test_optuna_gets_the_validation_loss_through_submitit(data, tmp_path):
    words = sweep_words(data, tmp_path / "sweep", optim__lr="tag(log,interval(0.001,0.02))")
    tiny.command("train", "sweep=optuna", "launcher=local", "hydra.sweeper.n_trials=2", *words)
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    losses = [tiny.summary(tmp_path / "sweep" / job)["nats_per_token"] for job in "01"]
    assert best["best_value"] == pytest.approx(min(losses)) and losses[0] != losses[1]


def test_the_slurm_launcher_asks_for_a_gpu_a_device():
    with hydra.initialize_config_dir(configs.CONF, version_base="1.3"):
        config = hydra.compose("train", configs.overrides(["launcher=slurm", "trainer.devices=4"]), True)
    assert config.hydra.launcher.gpus_per_node == 4


def test_every_dashboard_panel_shows_something_that_is_logged(data, tmp_path):
    names = set()
    for number, (model, kind) in enumerate(
        [
            ("transformer", "text"),
            ("pixelcnn", "images"),
            ("wavenet", "audio"),
            ("vqvae", "audio"),
            ("vq_transformer", "images"),
        ]
    ):
        run = tmp_path / str(number)
        tiny.fit(model, data, run, data__path=data / kind, wandb__mode="offline")
        for records in offline_runs(run) + offline_runs(run / "tokenizer"):
            names |= logged(records)
    panels = [panel for section in workspace("team", "project").sections for panel in section.panels]
    shown = {
        str(getattr(name, "name", name)) for panel in panels for name in getattr(panel, "y", None) or panel.media_keys
    }
    assert len(shown) == len(panels) > 15 and shown <= names


def test_a_resumed_run_continues_its_wandb_run_and_samples_at_intervals(data, tmp_path, monkeypatch):
    monkeypatch.setattr(descent, "MEDIA_SECONDS", 0)
    with at_step(3, interrupt), pytest.raises(KeyboardInterrupt):
        tiny.fit("transformer", data, tmp_path, wandb__mode=None, trainer__val_check_interval=2)
    armodels.fit(resume=tmp_path)
    runs = offline_runs(tmp_path)
    assert len({run["run"][0]["run_id"] for run in runs}) == 1 < len(runs) and "samples/text" in logged(runs[0])
    assert runs[0]["run"][0]["config"]["update"]["model"]["width"] == 16


def test_wandb_mode_is_respected(data, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    tiny.fit("transformer", data, tmp_path, wandb__mode=None)
    assert not (tmp_path / "wandb").exists()


def test_going_online_without_a_key_is_an_error_not_a_prompt(data, tmp_path):
    nowhere = {
        "HOME": str(tmp_path),
        "NETRC": str(tmp_path / "netrc"),
        "WANDB_API_KEY": "",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
    }
    done = tiny.command("train", *sweep_words(data, tmp_path / "run", wandb__mode="online"), status=1, **nowhere)
    assert "wandb login" in done.stderr and not (tmp_path / "run").exists()
