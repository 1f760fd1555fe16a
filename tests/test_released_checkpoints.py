"""Checkpoints that released versions wrote must open, score and resume as they did. Never rewrite them.

To add those of a new format: python tests/test_released_checkpoints.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
import torch
import yaml

import armodels
from armodels.inference.checkpoint import FORMAT
from armodels.training import run

FOLDER = Path(__file__).parent / "checkpoints"
FILES = sorted(FOLDER.glob("format-*/*.ckpt"))


def named(path):
    return f"{path.parent.name}/{path.stem}"


def outputs(model, tokens):
    values = model.log_prob(tokens[None]) if model.generates else model.decode(tokens)
    return values.flatten()[:32].double().tolist()


def test_every_format_has_a_file_of_every_model():
    wanted = {f"format-{number}/{model}" for number in range(1, FORMAT + 1) for model in tiny.OPTIONS}
    assert wanted <= set(map(named, FILES))


@pytest.mark.parametrize("path", FILES, ids=named)
def test_it_opens_and_gives_what_it_gave(path):
    recorded = json.loads((path.parent / "outputs.json").read_text())[path.stem]
    model = armodels.load(path, "cpu")
    found = outputs(model, torch.tensor(recorded["tokens"]))
    assert found == pytest.approx(recorded["outputs"], abs=1e-4 if model.generates else 1)
    assert model.labels == recorded["labels"]


@pytest.mark.parametrize("path", [path for path in FILES if path.stem != "ngram"], ids=named)
def test_it_resumes(path, data, tmp_path, monkeypatch):
    config = torch.load(path)["config"]
    fingerprints = config.pop("fingerprints")
    monkeypatch.setattr(run, "fingerprints", lambda _: fingerprints)  # another Pillow may write other bytes
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "checkpoints").mkdir()
    for name in ("best", "last"):
        shutil.copy(path, tmp_path / f"checkpoints/{name}.ckpt")
    armodels.fit(resume=tmp_path, data=data / config["data"]["path"], max_steps=8)
    assert list(tiny.metrics(tmp_path, "val/loss")) == [8]
    assert tiny.metrics(tmp_path, "seconds")[8] > torch.load(path)["training"]["record"]["seconds"]


def write_current_format(scratch):
    folder, data, recorded = FOLDER / f"format-{FORMAT}", tiny.make_data(scratch), {}
    folder.mkdir(parents=True)
    for name, (kind, _) in tiny.OPTIONS.items():
        labelled = {"model__conditional": True} if name in ("pixelcnn", "wavenet", "vq_transformer") else {}
        tiny.fit(name, data, scratch / name, **labelled)
        contents = torch.load(scratch / name / "checkpoints/last.ckpt")
        contents["config"]["out"], contents["config"]["data"]["path"] = "run", kind
        torch.save(contents, folder / f"{name}.ckpt")
        model = armodels.load(folder / f"{name}.ckpt", "cpu")
        tokens = model.encode(min((data / kind).rglob("*.*")))[:32]
        recorded[name] = {"tokens": tokens.tolist(), "outputs": outputs(model, tokens), "labels": model.labels}
    (folder / "outputs.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_current_format(Path(scratch))
