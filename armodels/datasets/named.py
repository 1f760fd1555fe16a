"""Data sets by name: the starter sets in the package, and public ones that download on first use."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from armodels.codecs.base import Kind
from armodels.core.errors import UserError, unknown
from armodels.datasets.items import Found, array_items
from armodels.datasets.settings import SourceSettings
from armodels.datasets.tree import find
from armodels.files.image import as_pixels, read_arrays
from armodels.files.places import cache_folder

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
FSDD_URL = (
    "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/26eb9aaf76e81b692f806f9140c2d2777410d7a1.zip"
)
CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
PLAIN = SourceSettings()


def starter(file: str, kind: Kind, root: Path) -> Found:
    return find(Path(str(files("armodels") / "data" / file)), [kind], PLAIN)


def tinyshakespeare(root: Path) -> Found:
    path = root / "tinyshakespeare.txt"
    if not path.exists():
        root.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(SHAKESPEARE_URL, str(path))
    return replace(find(path, ["text"], PLAIN), val_fraction=0.1)


def torchvision_set(name: str, root: Path) -> Found:
    import torchvision

    found = Found("image", str(root), {})
    for split in ("train", "test"):
        data = getattr(torchvision.datasets, name)(root, train=split == "train", download=True)
        classes = [label.partition(" - ")[0] for label in data.classes]  # MNIST's are "0 - zero"
        labels = [classes[target] for target in np.asarray(data.targets)]
        found.splits[split] = array_items(f"{name}/{split}", as_pixels(np.asarray(data.data), batch=True), labels)
    return found


def cifar10(root: Path) -> Found:
    folder = root / "cifar10"
    if not (folder / "train.npz").exists():
        return torchvision_set("CIFAR10", root)
    found = Found("image", str(folder), {})
    for split in ("train", "test"):
        images, labels = read_arrays(folder / f"{split}.npz")
        names = None if labels is None else [CIFAR_CLASSES[label] for label in labels]
        found.splits[split] = array_items(f"CIFAR10/{split}", images, names)
    return found


def fsdd(root: Path) -> Found:
    folder = root / "fsdd" / "recordings"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            torch.hub.download_url_to_file(FSDD_URL, f"{scratch}/fsdd.zip")
            shutil.unpack_archive(f"{scratch}/fsdd.zip", scratch)
            next(Path(scratch).glob("*/recordings")).rename(folder)
    found = find(folder, ["audio"], PLAIN)
    clips, found.splits = found.splits.get("train", []), {"train": [], "test": []}
    for clip in clips:
        match clip.value.stem.split("_"):
            case [_, speaker, take] if take.isdigit():
                found.splits["test" if int(take) < 5 else "train"].append(replace(clip, label=speaker))
            case _:
                raise UserError(f"{clip.name} isn't named DIGIT_SPEAKER_TAKE, as FSDD's recordings are.")
    return found


def ljspeech(root: Path) -> Found:
    """The official folder, or failing that an excerpt named like `ljspeech-100`."""
    folders = [*root.glob("LJSpeech-1.1/wavs"), *sorted(root.glob("ljspeech*/"))]
    if not folders:
        import torchaudio

        root.mkdir(parents=True, exist_ok=True)
        torchaudio.datasets.LJSPEECH(root, download=True)
    found = find(folders[0] if folders else root / "LJSpeech-1.1" / "wavs", ["audio"], PLAIN)
    return replace(found, notes=[f"Read from {found.where}"])


STARTERS: dict[Kind, str] = {"text": "plays", "image": "digits", "audio": "speech"}
NAMED: dict[str, tuple[Kind, Callable[[Path], Found]]] = {
    "plays": ("text", partial(starter, "plays.txt.gz", "text")),
    "digits": ("image", partial(starter, "digits.npz", "image")),
    "speech": ("audio", partial(starter, "speech", "audio")),
    "tinyshakespeare": ("text", tinyshakespeare),
    "mnist": ("image", partial(torchvision_set, "MNIST")),
    "fashion_mnist": ("image", partial(torchvision_set, "FashionMNIST")),
    "cifar10": ("image", cifar10),
    "fsdd": ("audio", fsdd),
    "ljspeech": ("audio", ljspeech),
}


def find_named(name: str, kinds: Sequence[Kind], root: Path | None) -> Found:
    if name not in NAMED:
        raise unknown("data set", name, NAMED)
    kind, read = NAMED[name]
    if kind not in kinds:
        raise UserError(f"This model reads {' or '.join(kinds)} data, but data={name} is {kind} data.")
    root = root or cache_folder() / "data"
    try:
        return read(root)
    except (OSError, RuntimeError, zipfile.BadZipFile) as error:
        cause = str(error).splitlines()[0].rstrip(":.")
        raise UserError(f"data={name} isn't in {root}, and downloading it failed ({cause}). Set data.root.") from None
