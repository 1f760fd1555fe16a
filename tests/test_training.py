import copy
import math
import shutil

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import armodels
from armodels import UserError
from armodels.training import lightning
from armodels.training.module import Learner
from armodels.training.optimizer import MuonAdamW
from armodels.training.schedule import Pace, Schedule
from armodels.training.settings import OptimSettings, TrainerSettings


def weights(run, name="last"):
    return torch.load(run / f"checkpoints/{name}.ckpt")["training"]["weights"]


@pytest.mark.parametrize("shape", [(32, 16), (16, 48)])
def test_muon_matches_pytorchs(shape):
    ours = torch.nn.Linear(*shape, bias=False)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    optimizers = (
        MuonAdamW(ours, OptimSettings(lr=0.01, weight_decay=0.3), torch.bfloat16),
        torch.optim.Muon(theirs.parameters(), lr=0.01, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        gradient = torch.randn_like(start)
        for layer, optimizer in zip((ours, theirs), optimizers, strict=True):
            layer.weight.grad = gradient.clone()
            optimizer.step()
    assert (ours.weight - theirs.weight).norm() < 0.03 * (theirs.weight - start).norm()


@given(st.integers(1, 3000), st.integers(0, 100), st.floats(0.1, 1))
def test_the_rate_rises_holds_and_ends_annealed(steps, warmup, decay):
    schedule, settings = Schedule.of(TrainerSettings(max_steps=steps), 10), OptimSettings(warmup=warmup, decay=decay)
    rates = [schedule.rate(step, settings) for step in range(steps)]
    peak = rates.index(max(rates))
    assert rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(rates[peak:], reverse=True)
    assert min(rates) > 0 and 0.9 <= max(rates) <= 1 and rates[-1] <= 1 / max(1, decay * steps) + 1e-9


@pytest.mark.parametrize("text", ["10m", "00:00:10:00", "10:00", 600, {"minutes": 10}])
def test_a_time_budget_becomes_the_steps_that_fill_it(text):
    schedule, pace = Schedule.of(TrainerSettings(max_time=text), 10), Pace(0, 0)
    plans = (pace.plan(schedule, step, 60 + step / 4) for step in range(1, 10_000))  # a minute of compiling first
    assert next(filter(None, plans)) == pytest.approx(540 * 4, abs=1)


def test_a_timed_run_stores_its_plan_and_ends_with_it(data, tmp_path):
    tiny.fit("transformer", data, tmp_path, trainer__max_steps=None, trainer__max_time=1)
    state = torch.load(tmp_path / "checkpoints/last.ckpt")["training"]
    assert state["schedule"]["steps"] == state["step"] == max(tiny.metrics(tmp_path, "lr"))


def test_a_small_corpus_is_not_returned_overfitted(tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.txt").write_text(tiny.prose(12), encoding="utf-8")
    run = tmp_path / "run"
    tiny.fit("transformer", tmp_path, run, trainer__max_steps=400, model__width=32, data__batch_size=16)
    losses = tiny.metrics(run, "val/loss")
    assert tiny.summary(run)["nats_per_token"] == pytest.approx(min(losses.values()), rel=1e-4)
    assert min(losses.values()) < 0.9 * losses[400]


def test_the_saved_weights_are_the_running_average(data, tmp_path, monkeypatch):
    history, step = [], Learner.optimizer_step

    def spy(self, *arguments, **keywords):
        step(self, *arguments, **keywords)
        history.append(self.network.embedding.weight.detach().clone())

    monkeypatch.setattr(Learner, "optimizer_step", spy)
    model = tiny.fit("transformer", data, tmp_path, optim__average=1)  # which weighs all steps alike
    assert torch.allclose(model.network.embedding.weight, torch.stack(history).mean(0), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "change"),
    [("wavenet", {"trainer__accumulate_grad_batches": 3}), ("transformer", {"checkpoint_activations": True})],
)
def test_saving_memory_does_not_change_training(model, change, data, tmp_path):
    """WaveNet's clips differ in length, so its parts have unequal token counts."""
    same = {"trainer__log_every_n_steps": 1, "data__crop": 800 if model == "wavenet" else None}
    tiny.fit(model, data, tmp_path / "a", **same)
    tiny.fit(model, data, tmp_path / "b", **same, **change)
    for column in ("train/loss", "gradient_norm"):
        assert tiny.metrics(tmp_path / "b", column) == pytest.approx(tiny.metrics(tmp_path / "a", column), rel=1e-4)


@pytest.mark.parametrize("model", [model for model in tiny.OPTIONS if model != "ngram"])
def test_bf16_trains_like_fp32(model, trained, data, tmp_path):
    tiny.fit(model, data, tmp_path, trainer__precision="bf16-mixed")
    ours, reference = (tiny.summary(run)["validation"]["loss"] for run in (tmp_path, trained(model)))
    assert ours != reference and ours == pytest.approx(reference, rel=0.2)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_run_saves_the_same_keys(trained, data, tmp_path):
    tiny.fit("transformer", data, tmp_path, compile=True)
    compiled, plain = weights(tmp_path), weights(trained("transformer"))
    assert compiled.keys() == plain.keys() and all(
        torch.allclose(compiled[key], plain[key], atol=1e-3) for key in plain
    )


def test_only_long_runs_compile():
    assert not lightning.worth_compiling(100, torch.device("cpu"))
    assert lightning.worth_compiling(3600, torch.device("cpu")) == bool(shutil.which("g++"))


@pytest.mark.parametrize("model", [model for model in tiny.OPTIONS if model != "ngram"])
def test_init_starts_from_a_runs_weights_and_data(model, trained, tmp_path):
    armodels.fit(
        init=trained(model),
        out=tmp_path,
        max_steps=2,
        limit_val_batches=999,
        data__batch_size=2,
        wandb__mode="disabled",
    )
    before = tiny.summary(trained(model))
    assert tiny.metrics(tmp_path, "val/loss")[0] == pytest.approx(before["validation"]["loss"], rel=1e-4)
    assert tiny.summary(tmp_path)["model"] == model and tiny.summary(tmp_path)["parameters"] == before["parameters"]


def test_an_exported_model_fine_tunes(trained, data, tmp_path, cli):
    assert cli("export", f"checkpoint={trained('transformer')}", "out=exported")[0] == 0
    words = [
        "init=hf:exported",
        f"data.path={data}/text",
        "trainer.max_steps=20",
        "optim.lr=0.003",
        "wandb.mode=disabled",
    ]
    assert cli("train", *words, f"out={tmp_path}/run")[0] == 0
    losses = tiny.metrics(tmp_path / "run", "val/loss")
    assert losses[0] == pytest.approx(tiny.summary(trained("transformer"))["nats_per_token"], rel=1e-4)
    assert losses[20] < losses[0] - 0.1 and not math.isnan(losses[20])


@pytest.mark.parametrize("tokenizer", ["chars", "bytes", "bpe"])
def test_documents_are_packed_and_samples_end_with_one(tokenizer, tmp_path):
    (tmp_path / "text").mkdir()
    lines = [f'{{"body": "café {number} <|endoftext|>!"}}\n' for number in range(100)]
    (tmp_path / "text/a.jsonl").write_text("".join(lines), encoding="utf-8")
    changes = {"data__tokenizer": tokenizer, "data__text_field": "body", "data__batch_size": 16, "model__context": 32}
    model = tiny.fit("transformer", tmp_path, tmp_path / "run", trainer__max_steps=120, optim__lr=0.02, **changes)
    samples = model.sample(temperature=0)
    assert samples.reasons == ["end"] and samples.values[0].startswith("café ")
    assert samples.values[0].endswith(" <|endoftext|>!")


def test_the_test_set_is_reported_but_never_chosen_by(tmp_path):
    for seed, split in enumerate(("train", "test")):
        (tmp_path / "text" / split).mkdir(parents=True)
        (tmp_path / "text" / split / "a.txt").write_text(tiny.prose(50, seed), encoding="utf-8")
    tiny.fit("transformer", tmp_path, tmp_path / "run", test=True)
    summary = tiny.summary(tmp_path / "run")
    assert (summary["split"], summary["tokens"]) == ("test", len(tiny.prose(50, 1)))
    assert summary["validation"]["loss"] != summary["nats_per_token"]


def test_evaluate_refuses_a_split_of_changed_data(data, tmp_path):
    shutil.copytree(data / "text", tmp_path / "text")
    model = tiny.fit("transformer", tmp_path, tmp_path / "run")
    (tmp_path / "text/story.txt").write_text(tiny.prose(100), encoding="utf-8")
    with pytest.raises(UserError, match="has changed since training"):
        model.evaluate()
