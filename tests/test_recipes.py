"""Every shipped config starts, on tiny data."""

import shutil
from pathlib import Path

import pytest
import tiny
import yaml
from huggingface_zoo import save_theirs
from test_sweeps_and_wandb import ranking

from armodels.cli import configs, resolving

ROOT = Path(__file__).parents[1]
BRIEF = ["trainer.max_steps=1", "data.batch_size=2", "wandb.mode=disabled", "out=run"]


@pytest.mark.parametrize("size", ["small", "base", "large"])
@pytest.mark.parametrize("model", tiny.OPTIONS)
def test_every_size_of_every_model_is_valid(model, size):
    settings = resolving.settings_of(configs.compose([f"model={model}", f"size={size}"]), False)
    preset = yaml.safe_load((ROOT / f"conf/model/{model}.yaml").read_text())["sizes"][size]["model"]
    assert all(settings.model[name] == value for name, value in preset.items() if name != "vqvae")


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml")))
def test_every_recipe_starts(recipe, cli, data):
    settings = resolving.settings_of(configs.compose([f"recipe={recipe}"]), False)
    kind = tiny.OPTIONS[settings.model["name"]][0]
    shutil.copytree(data / kind, "own/train")
    if settings.test:
        Path("own/test/dark").mkdir(parents=True)
        shutil.move(min(Path("own/train/dark").iterdir()), "own/test/dark")
    narrow = ["model.layers=2"] * recipe.endswith("gpu")
    status, _, error = cli("train", f"recipe={recipe}", "data.path=own", *BRIEF, *narrow)
    assert status == 0, error
    summary, has_test = tiny.summary(Path("run")), settings.data.name not in ("tinyshakespeare", "ljspeech")
    assert (summary["steps"], summary["split"]) == (1, "test" if has_test else "validation")


def test_the_ladder_ranks_five_models(data, tmp_path):
    tiny.command("train", "sweep=ladder", f"data.path={data}/text", *BRIEF, cwd=tmp_path)
    ranked = [row["options"].removeprefix("model=") for row in ranking(tmp_path / "run")]
    assert ranked[0] == "ngram"  # one step is no match for counting
    assert sorted(ranked) == ["lstm", "ngram", "nnlm", "rnn", "transformer"]


def test_the_gpt2_sweep_fine_tunes(data, tmp_path):
    save_theirs(tmp_path / "gpt2", "gpt2")
    words = ["init=hf:gpt2", "model.context=32", f"data.path={data}/text"]
    tiny.command("train", "sweep=gpt2_book", *words, *BRIEF, cwd=tmp_path)
    assert [row["options"] for row in ranking(tmp_path / "run")] == ["optim.lr=0.0003", "optim.lr=0.0001"]
    losses = tiny.metrics(tmp_path / "run/0", "val/loss")
    assert losses[1] < losses[0]
