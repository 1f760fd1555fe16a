"""The manual's `sh` and `python` blocks run, at reduced size. `bash` blocks need more than a test has."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
from huggingface_zoo import TEMPLATES, save_theirs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = [
    "README",
    "data",
    "models",
    "sampling",
    "training",
    "evaluation",
    "api",
    "adding-a-model",
    "huggingface",
    "sweeps",
]


def blocks(page, language):
    text = re.sub(r"hf:[\w-]+/[\w-]+", "hf:pretrained", page.read_text(encoding="utf-8"))
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def reduced(words):
    if words[0] != "train" or any(word.startswith("resume=") for word in words):
        return words
    kept = [word for word in words if not word.startswith(("trainer.max_time", "trainer.devices"))]
    return [*kept, "trainer.max_steps=1", "data.batch_size=2", "wandb.mode=disabled"]


@pytest.fixture
def home(cli, data, trained):
    """The files that the pages take for granted."""
    for name, kind in (("books", "text"), ("letters", "text"), ("photos", "images"), ("recordings", "audio")):
        shutil.copytree(data / kind, name)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(data / "images/dark/0.png", "photo.png")
    shutil.copy(data / "audio/dark/0.wav", "clip.wav")
    shutil.copytree(trained("transformer"), "runs/text")
    shutil.copytree(trained("wavenet"), "runs/audio")
    save_theirs(Path("pretrained"), template=TEMPLATES["plain"])
    Path("photos/dark").rename("photos/cat")
    tiny.fit("pixelcnn", data, "runs/images", data__path="photos", model__conditional=True)
    return cli


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem in MANUAL], ids=lambda page: page.stem)
def test_a_pages_commands_and_snippets_run(page, home):
    commands = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    snippets = blocks(page, "python")
    assert commands or snippets
    for program, *words in commands:
        if words[0] == "check" and "model=pixelcnn" in words:
            words += ["model.layers=2", "model.width=8", "data.image_size=6"]
        if "model=original_pixelcnn" in words:
            words += ["data.image_size=6", "data.val_fraction=0.01"]
        status, _, error = home(*reduced(words))
        assert (program, status) == ("armodels", 0), f"{words}: {error}"
    for snippet in snippets:
        exec(snippet, {})


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
