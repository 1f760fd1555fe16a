import shutil
from pathlib import Path

import pytest
import tiny
import torch

import armodels
from armodels import UserError, models

EXAMPLES = Path(__file__).parents[1] / "examples"
NETWORK = "network=examples/original_pixelcnn.py:OriginalPixelCNN"
SMALL = ["model.layers=3", "model.width=8", "data.image_size=8", "data.val_fraction=0.01", "wandb.mode=disabled"]
OWN = ["-cd", "examples/conf", "model=original_pixelcnn", *SMALL]


@pytest.fixture
def project(cli, monkeypatch):
    shutil.copytree(EXAMPLES, "examples")
    monkeypatch.setattr(models, "_trusted", {})
    return cli


def test_an_outside_network_trains_samples_and_evaluates(project):
    assert project("train", *OWN, "trainer.max_steps=30", "out=run")[0] == 0
    assert tiny.summary(Path("run"))["bits_per_dim"] < 0.9
    assert "naive engine" in project("sample", "checkpoint=run", NETWORK, "n=2")[2]
    assert project("evaluate", "checkpoint=run", NETWORK)[0] == 0
    assert project("train", "resume=run", NETWORK, "trainer.max_steps=31")[0] == 0
    assert "has no new_cache" in project("sample", "checkpoint=run", NETWORK, "engine=cached")[2]


def test_an_outside_network_sweeps(project):
    assert project("train", "-m", *OWN, "trainer.max_steps=2", "seed=1", "out=sweep")[0] == 0
    assert tiny.summary(Path("sweep/0"))["model"] == "outside:OriginalPixelCNN"


def test_a_run_never_imports_the_class_that_it_names(project):
    project("train", NETWORK, *SMALL, "trainer.max_steps=2", "out=run")
    models._trusted.clear()
    with Path("examples/original_pixelcnn.py").open("a") as file:
        file.write("open('imported', 'w').close()\n")
    for words in (
        ["sample", "checkpoint=run"],
        ["check", "checkpoint=run"],
        ["train", "resume=run"],
        ["train", "init=run"],
    ):
        status, _, error = project(*words)
        assert status == 1 and "Pass network=FILE.py:OriginalPixelCNN" in error
    with pytest.raises(UserError, match="isn't part of armodels"):
        armodels.load("run")
    assert not Path("imported").exists()
    assert project("sample", "checkpoint=run", NETWORK)[0] == 0 and Path("imported").exists()


def test_check_finds_the_original_pixelcnns_blind_spot(project):
    status, out, _ = project("check", *OWN, "out=pictures")
    assert status == 1 and out.count("pass  ") == 4 and "is blind to position 47 (row 5, column 7), 3 in all" in out
    assert ". # # # # # X X\n. # # # o . . ." in out and Path("pictures/receptive_field.png").exists()


def test_check_finds_an_unmasked_centre_tap(project):
    source = Path("examples/original_pixelcnn.py")
    source.write_text(source.read_text().replace("sees_centre=False", "sees_centre=True"))
    status, out, _ = project("check", NETWORK, *SMALL)
    assert status == 1 and "FAIL  causality: the prediction at position 0 (row 0, column 0)" in out


def test_a_class_from_a_notebook(data, tmp_path):
    from armodels.core.heads import LinearHead
    from armodels.core.network import SequenceNetwork

    class Bigram(SequenceNetwork):
        kinds = ("text",)

        def __init__(self, config, domain):
            super().__init__(config, domain)
            self.embedding, self.head = torch.nn.Embedding(self.inputs, 16), LinearHead(16, domain.vocab)

        def read(self, inputs, condition):
            return self.embedding(inputs)

    model = armodels.fit(network=Bigram, data=data / "text", out=tmp_path, max_steps=80, wandb__mode="disabled")
    assert model.sample(prompt="fi", length=1, temperature=0).values == ["fis"]
