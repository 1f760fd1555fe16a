"""The checkpoint: one versioned file of plain values and tensors, which loads with `weights_only=True`.

format     1
codec      `Codec.state()`; a VQ codec's includes its VQ-VAE
network    name, config and weights; None for a VQ-VAE on its own
labels     class or speaker names, in the order of their numbers
config     the training run's settings
training   what resuming needs; only in last.ckpt
"""

import pickle
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from armodels import codecs, models
from armodels.codecs.base import Codec
from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.core.weights import Uninitialised
from armodels.files.atomic import replacing

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    codec: Codec
    network: Network | None
    labels: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] | None = None
    path: Path | None = None
    """Where it was read from."""

    def save(self, path: Path, weights: dict[str, torch.Tensor] | None = None) -> None:
        """`weights` stand in for the network's own, which may be sharded over other ranks."""
        network = self.network and {
            "name": models.network_name(self.network),
            "config": self.network.config.model_dump(),
            "weights": dict(self.network.state_dict()) if weights is None else weights,
        }
        contents = {"format": FORMAT, "codec": self.codec.state(), "network": network, "labels": self.labels}
        with replacing(path) as file:
            try:
                torch.save({**contents, "config": self.config, "training": self.training}, file)
            except RuntimeError as error:  # torch reports a failed write as a bad offset, with the cause behind it
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def locate(source: str | Path, name: str = "best") -> Path:
    """The checkpoint file that `source`, a file or a run folder, stands for."""
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"There is no checkpoint or run folder at {path}.")
    for candidate in (path, path / "checkpoints" / f"{name}.ckpt", path / f"{name}.ckpt"):
        if candidate.is_file():
            return candidate
    hint = f" For a Hugging Face folder, write hf:{path}." if (path / "config.json").exists() else ""
    raise UserError(f"{path} has no checkpoints/{name}.ckpt.{hint}")


def read_contents(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load doesn't verify the checksums
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except (zipfile.BadZipFile, RuntimeError, pickle.UnpicklingError, EOFError, OSError):
        raise UserError(f"{path} is truncated, damaged or not an armodels checkpoint.") from None
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), int) or "codec" not in contents:
        raise UserError(f"{path} is a PyTorch file, but not an armodels checkpoint.")
    if contents["format"] > FORMAT:
        raise UserError(
            f"{path} has checkpoint format {contents['format']}, from a newer armodels. Upgrade to open it."
        )
    return contents


def read(source: str | Path, name: str = "best") -> Checkpoint:
    """Open a run folder's checkpoint, a checkpoint file, or `hf:NAME_OR_FOLDER`."""
    if isinstance(source, str) and source.startswith("hf:"):
        from armodels.inference.huggingface import import_model

        return Checkpoint(*import_model(source.removeprefix("hf:")))
    path = locate(source, name)
    contents = read_contents(path)
    try:
        codec, network = codecs.restore(contents["codec"]), None
        if saved := contents["network"]:
            with Uninitialised():
                network = models.build(
                    saved["name"], saved["config"], replace(codec.domain, labels=len(contents["labels"]))
                )
            network.load_state_dict(saved["weights"])
            network.eval()
        return Checkpoint(codec, network, contents["labels"], contents["config"], contents["training"], path)
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{path} is not a valid armodels checkpoint: {str(error).splitlines()[0]}") from None
