"""From composed values to typed settings: presets, sizes, and what `init`, `resume` and `network` bring."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from armodels import models
from armodels.core.errors import UserError
from armodels.datasets.named import NAMED, STARTERS
from armodels.datasets.settings import MOVABLE, SourceSettings
from armodels.inference import checkpoint
from armodels.models.outside import absolute
from armodels.training.families import family_of
from armodels.training.folder import RunFolder
from armodels.training.preparation import read_tokenizer
from armodels.training.settings import Settings, merged

LIMITS = ("max_steps", "max_time", "max_epochs")
ADJUSTABLE = {
    "dropout",
    "context",
    "rope_theta",
    "rope_scaling",
    "conditional",
    "label_dropout",
    "commitment",
    "perceptual",
}
RESUMABLE = {"network", "trainer", "wandb", "test", "compile", "checkpoint_activations"}


@lru_cache(maxsize=1)
def _origin(source: str) -> dict[str, Any]:
    """The model and data options that `init=source` brings with it."""
    saved = checkpoint.read(source)
    model = {key: value for key, value in saved.config.get("model", {}).items() if key != "tokenizer"}
    if saved.network is not None:
        model = {"name": models.network_name(saved.network)} | model | saved.network.config.model_dump(mode="json")
    return {"model": model, "data": saved.config.get("data", {})}


def _trusted(values: dict[str, Any]) -> str | None:
    """Import the class that the user named, if any, and leave a reference that other processes can follow."""
    if not (network := values.get("network")):
        return None
    values["network"] = absolute(network) if isinstance(network, str) else None
    return models.trust(network)


def default_model(given: dict[str, Any]) -> str:
    """What `model=` is when it is left out."""
    if given.get("network"):
        return "custom"
    _origin.cache_clear()  # in a notebook, the same path may hold another run by now
    return str(_origin(given["init"])["model"]["name"]) if given.get("init") else "transformer"


def _inherited(given: dict[str, Any], earlier: dict[str, Any], own_data: bool) -> dict[str, Any]:
    """Unless the user chose data, a run goes on with that of the run that it builds on."""
    if earlier:  # asking for the tokenizer that it has is no change
        same = earlier | {"tokenizer": earlier["tokenizer"] or "chars"}
        given = {
            key: value for key, value in given.items() if key not in ("tokenizer", "vocab_size") or value != same[key]
        }
    if own_data:
        return given
    source = {key: value for key, value in earlier.items() if key in SourceSettings.model_fields}
    return source | {key: value for key, value in given.items() if key != "name" or not source}


def _check_same_structure(values: dict[str, Any], trained: dict[str, Any], source: str) -> None:
    changed = [
        f"model.{key}"
        for key, value in values["model"].items()
        if key not in ADJUSTABLE and value != trained.get(key, None if key == "tokenizer" else value)
    ]
    if changed := changed + ["size"] * (values.get("size") != "small"):
        raise UserError(f"{changed[0]} can't be changed: the weights in init={source} fix the model's structure.")


def settings_of(values: dict[str, Any], own_data: bool) -> Settings:
    """`own_data` says that the user chose the data, rather than leaving it to the model or to `init`."""
    values = dict(values)
    sizes, fine_tuning = values.pop("sizes", {}), values.pop("fine_tuning", {})
    defaults = merged(values.pop("presets", {}), sizes.get(str(values.get("size")), {}))
    if not isinstance(values.get("model"), dict) or not isinstance(values.get("data"), dict):
        raise UserError("model= and data= each take a name. See --help.")
    if network := _trusted(values):
        if values["model"].get("name", network) != network:
            raise UserError(
                f"network= names a class of your own, so it can't be used with model={values['model']['name']}."
            )
        values["model"] = {**values["model"], "name": network}
    if source := values.get("init"):
        origin = _origin(str(source))
        if origin["model"]["name"] != values["model"]["name"]:
            raise UserError(f"init={source} is a {origin['model']['name']}, not a {values['model']['name']}.")
        if origin["model"]["name"] == "ngram":
            raise UserError("An n-gram is counted, not trained, so it has no init.")
        _check_same_structure(values, origin["model"], str(source))
        defaults = merged(defaults, fine_tuning) | {"model": origin["model"]}
        values["data"] = _inherited(values["data"], origin["data"], own_data)
        if not str(source).startswith("hf:"):
            values["init"] = str(Path(source).expanduser().absolute())
    elif (tokenizer := values["model"].get("tokenizer")) and values["model"].get("name") == "vq_transformer":
        if "vqvae" in values["model"]:
            raise UserError("model.vqvae options don't apply with model.tokenizer, which is already trained.")
        earlier = read_tokenizer(Path(str(tokenizer))).config["data"]
        values["data"] = _inherited(values["data"], earlier, own_data)
    for own in (values["model"], values["model"].get("vqvae")):
        if isinstance(own, dict) and own.get("quantizer") == "fsq" and "codes" in own and not source:
            raise UserError("codes is for quantizer=ema. With fsq, the product of levels is the number of codes.")
    if "name" not in values["model"]:
        raise UserError("This model needs network=FILE.py:Class.")
    kinds = family_of(str(values["model"]["name"])).kinds
    if network and not own_data and not source and NAMED[values["data"]["name"]][0] not in kinds:
        values["data"] = values["data"] | {"name": STARTERS[kinds[0]]}
    return Settings.parse(merged(defaults, values)).completed()


def resumed_settings(folder: RunFolder, changes: dict[str, Any]) -> Settings:
    """The run's own settings. Only what can't alter its course, and its length, may be changed."""
    for name, value in changes.items():
        fixed = set(value) - MOVABLE if name == "data" and isinstance(value, dict) else None
        if name not in RESUMABLE and fixed != set():
            option = f"{name}.{min(fixed or value)}" if isinstance(value, dict) else name
            raise UserError(f"{option} can't be changed when resuming. To start again from these weights, use init=.")
    if isinstance(trainer := changes.get("trainer"), dict) and trainer.keys() & set(
        LIMITS
    ):  # a new limit replaces the old ones
        changes = merged({"trainer": dict.fromkeys(LIMITS)}, changes)
    _trusted(changes)
    return folder.read_settings().changed(**changes).completed()


def chooses_data(keys: Sequence[str]) -> bool:
    return bool({"data", "data.path", "data.name"} & {key.lstrip("+") for key in keys})
