import gc
import json
import math
import shlex
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import armodels
from armodels.cli import configs

UNITS = {
    "transformer": "bits_per_byte",
    "pixelcnn": "bits_per_dim",
    "wavenet": "bits_per_sample",
    "vq_transformer": "bits_per_code",
}


@pytest.mark.parametrize("model", UNITS)
def test_a_default_run_trains_saves_and_samples(model, tmp_path):
    small = [f"{key}={value}" for key, value in tiny.OPTIONS[model][1].items()]
    done = tiny.command(
        "train", f"model={model}", "trainer.max_steps=3", "data.val_fraction=0.01", *small, cwd=tmp_path
    )
    assert [line for line in done.stderr.splitlines() if not line.startswith("Compiling")] == []
    (run,) = (tmp_path / "runs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    for name in ("config.yaml", "checkpoints/best.ckpt", "checkpoints/last.ckpt", "metrics.csv", "curves.png"):
        assert (run / name).stat().st_size
    assert list(run.glob("wandb/offline-run-*/*.wandb")) and list(run.glob("samples/sample_000.*"))
    summary = tiny.summary(run)
    assert summary["split"] == "validation" and f"{summary[UNITS[model]]:.4f}" in done.stdout
    assert summary["bits_per_token"] == pytest.approx(summary["nats_per_token"] / math.log(2))
    assert ("bits_per_dim" in summary) == (model == "pixelcnn")

    (suggested,) = (line.partition(":")[2] for line in done.stdout.splitlines() if line.startswith("Sample more"))
    tiny.command("sample", *shlex.split(suggested)[3:], "seed=3", "out=more", cwd=tmp_path)
    made = next((tmp_path / "more").glob("sample_000.*"))
    expected = armodels.load(run).sample(seed=3).values[0]
    if model == "transformer":
        assert made.read_bytes().decode() == expected
    elif model == "wavenet":
        assert np.allclose(soundfile.read(made)[0], expected, atol=1e-4)
    else:
        assert np.array_equal(Image.open(made), expected[0])


@pytest.mark.parametrize("model", tiny.OPTIONS)
def test_evaluate_repeats_the_summary(model, trained, cli, tmp_path):
    status, _, _ = cli("evaluate", f"checkpoint={trained(model)}", f"out={tmp_path}", "data.batch_size=3")
    report, summary = json.loads((tmp_path / "report.json").read_text()), tiny.summary(trained(model))
    key = "psnr" if model == "vqvae" else "nats_per_token"
    assert status == 0 and report[key] == pytest.approx(summary[key], rel=1e-5)


@pytest.mark.parametrize("model", [model for model in tiny.OPTIONS if model != "vqvae"])
def test_evaluate_scores_every_token_of_a_path_once(model, trained, data, cli, tmp_path):
    folder, loaded = data / tiny.OPTIONS[model][0], armodels.load(trained(model))
    cli("evaluate", f"checkpoint={trained(model)}", f"data.path={folder}", f"out={tmp_path}")
    report = json.loads((tmp_path / "report.json").read_text())
    rows = [loaded.encode(file)[None] for file in folder.rglob("*.*")]
    with torch.no_grad():
        scores = torch.cat([loaded.network(row).log_prob(row)[0] for row in rows])
    assert report["tokens"] == len(scores)
    assert report["nats_per_token"] == pytest.approx(-scores.mean().item(), rel=1e-4)


@pytest.mark.parametrize("model", [model for model in tiny.OPTIONS if model != "vqvae"])
def test_check_passes_on_a_checkpoint(model, trained, cli):
    status, out, _ = cli("check", f"checkpoint={trained(model)}")
    assert (status, out.count("pass  ")) == (0, 6), out


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("layers=80 width=8192 heads=64 kv_heads=8 context=8192", "2.68 GB at 16 bits"),
        ("layers=40 width=5120 heads=40 context=4096", "3.36 GB at 16 bits"),
    ],
)
def test_check_sizes_a_model_too_large_to_allocate(shape, expected, cli):
    status, out, _ = cli("check", "model=transformer", *(f"model.{option}" for option in shape.split()))
    assert status == 0 and expected in out


BAD = [
    ("train model=transfomer", "Did you mean 'transformer'"),
    ("train model.layer=2", "Did you mean 'model.layers'"),
    ("train trainer.max_step=2", "Did you mean 'trainer.max_steps'"),
    ("train sed=1", "Did you mean 'seed'"),
    ("train data.pth=x", "Did you mean 'data.path'"),
    ("train trainer.logger=false", "trainer.logger can't be set"),
    ("train optim.lr=-1", "optim.lr=-1: should be greater than 0"),
    ("train size=huge", "size='huge'"),
    ("train model.width=30", "multiple of model.heads"),
    ("train model.layers=1,2", "add -m"),
    ("train model.layers=(", "Can't read the option model.layers=("),
    ("train trainer.max_time=soon", "should look like"),
    ("train --fast", "Unknown flag --fast"),
    ("train wavenet", "option=value"),
    ("train data.path=nowhere", "no file or folder"),
    ("train data=mnist", "reads text data, but data=mnist is image data"),
    ("train data.path={data}/images", "holds image data"),
    ("train model=wavenet data.path={data}/text/story.txt", "holds text data"),
    ("train model=pixelcnn data.sample_rate=8000", "option for audio data"),
    ("train model=pixelcnn data.path={data}/images/dark model.conditional=true", "needs labels"),
    ("train model=vq_transformer model.tokenizer={text}", "holds no VQ-VAE"),
    ("train model=vqvae model.factor=8 data.image_size=28", "don't divide"),
    ("train test=true", "needs a test set"),
    ("train out={text}", "already exists"),
    ("train resume=nowhere", "no run to resume"),
    ("train resume={text} model.layers=9", "can't be changed when resuming"),
    ("train init={text} model.width=32", "model.width can't be changed"),
    ("train init={text} data.tokenizer=bpe", "can't be changed"),
    ("train init={vqvae} model.quantizer=fsq", "model.quantizer can't be changed"),
    ("train model=vq_transformer model.tokenizer={vqvae} model.vqvae.factor=2", "already trained"),
    ("train model=vqvae model.quantizer=fsq model.codes=64", "levels"),
    ("train data=null", "needs a name"),
    ("train model.context=100000000000", "too large"),
    ("train trainer.profiler=foo", "Lightning refused"),
    ("sample", "checkpoint= is required"),
    ("sample checkpoint=nowhere", "no checkpoint"),
    ("sample checkpoint={cut}", "truncated"),
    ("sample checkpoint={text} temprature=1", "Did you mean 'temperature'"),
    ("sample checkpoint={text} top_p=2", "top_p=2"),
    ("sample checkpoint={text} seconds=2", "for audio models"),
    ("sample checkpoint={text} device=tpu", "isn't available"),
    ("sample checkpoint={text} n=1000 length=1000000000", "Lower n or length"),
    ("sample checkpoint={text} loop_repeats=2", "needs loop_ngram"),
    ("train data.path={data}/images model=pixelcnn data.val_path={data}/images/dark data.val_fraction=0.2", "own"),
    ("sample checkpoint={vqvae}", "train a prior"),
    ("evaluate checkpoint={text} data.path={data}/audio", "holds audio data"),
    ("evaluate checkpoint={text} test=true", "no test set"),
    ("check model=pixelcnn model.dilations=[2]", "blind spots"),
    ("trian", "Unknown command"),
]


@pytest.mark.parametrize(("words", "cause"), BAD)
def test_bad_input_gets_a_short_message(words, cause, cli, data, trained, tmp_path):
    cut = tmp_path / "cut.ckpt"
    cut.write_bytes((trained("transformer") / "checkpoints/best.ckpt").read_bytes()[:5000])
    names = {"data": data, "text": trained("transformer"), "vqvae": trained("vqvae"), "cut": cut}
    status, _, error = cli(*(word.format(**names) for word in words.split()))
    assert status == 1 and cause in error and len(error.splitlines()) <= 2
    assert not list((tmp_path / "cwd").glob("runs/*"))


@pytest.mark.parametrize(
    "prompt", ["Well, it's café ${x} 123!", "123", "null", "[a, b]", '["a"]', "'a'", " a=b\\ ", "-m"]
)
def test_a_prompt_reaches_the_model_as_typed(prompt, cli, trained):
    status, out, error = cli("sample", f"checkpoint={trained('transformer')}", f"prompt={prompt}", "length=3")
    assert status == 0 and out.startswith(prompt) and "ended by length, log-probability" in error


@given(st.text(st.sampled_from("a é,'\"\\${}()[]=:#!?1"), max_size=8))
def test_a_path_passes_through_hydra_as_typed(name):
    assert configs.compose([f"data.path=x{name}"])["data"]["path"] == f"x{name}"


def test_samples_are_added_never_overwritten(cli, trained, tmp_path):
    for seed in (0, 1):
        cli("sample", f"checkpoint={trained('pixelcnn')}", "n=2", f"seed={seed}", f"out={tmp_path}/s")
    assert len(list(tmp_path.glob("s/sample_*.png"))) == 4 and len(list(tmp_path.glob("s/grid*.png"))) == 2
    assert [json.loads(line)["seed"] for line in (tmp_path / "s/samples.jsonl").read_text().splitlines()] == [
        0,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("words", "option"),
    [("train model=wavenet", "model.cycle=10"), ("sample", "top_p="), ("evaluate", "data.path="), ("export", "out=")],
)
def test_help_shows_options_and_an_example(words, option, cli):
    status, out, _ = cli(*words.split(), "--help")
    assert status == 0 and option in out and f"python -m armodels.{words.split()[0]}" in out


@pytest.mark.parametrize("collecting", [True, False])
def test_fit_leaves_the_collector_as_it_was(collecting, data, tmp_path):
    (gc.enable if collecting else gc.disable)()
    try:
        tiny.fit("ngram", data, tmp_path / "run")
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_sampling_imports_no_training_library(trained):
    script = (
        f"import sys, armodels; armodels.load({str(trained('transformer'))!r}).sample(length=2); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "torch" in modules and not {"pytorch_lightning", "wandb", "hydra"} & set(modules)
