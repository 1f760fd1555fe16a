"""From Hydra's composed config to typed settings."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from armodels import models
from armodels.cli.command import is_text, split
from armodels.core.errors import UserError, unknown
from armodels.datasets.named import NAMED, STARTERS
from armodels.datasets.settings import SourceSettings
from armodels.inference import checkpoint
from armodels.models.outside import absolute
from armodels.training.families import family_of
from armodels.training.folder import RunFolder
from armodels.training.settings import Settings, merged

CONF = str(files("armodels") / "conf")
GROUPS = ("model", "data", "recipe", "sweep", "launcher")
OTHER_TEXT = ("resume", "checkpoint", "model.tokenizer")
LIMITS = ("max_steps", "max_time", "max_epochs")
RESUMABLE = {"network", "trainer", "wandb", "test", "compile", "checkpoint_activations"}
MOVABLE = {"path", "val_path", "root"}


def quoted(text: str) -> str:
    """Text that Hydra's grammar and OmegaConf's interpolation both leave alone."""
    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.double).with_quotes()


def overrides(arguments: Sequence[str], sweeping: bool = False) -> list[str]:
    """Arguments for Hydra. Any option may be set without a +, since the settings classes refuse unknown ones."""
    result = []
    for argument in arguments:
        key, value = split(argument)
        key = key.lstrip("+")
        if (
            key in GROUPS
            or key.startswith(("hydra", "~"))
            or "/" in key
            or (argument[0] == "+" and key not in Settings.model_fields and "." not in key and key not in OTHER_TEXT)
        ):
            result.append(f"{key}={value}" if key in GROUPS else argument)
            continue
        already_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        if (is_text(Settings, key) or key in OTHER_TEXT) and value != "null" and not already_quoted:
            value = ",".join(map(quoted, value.split(",") if sweeping else [value]))
        result.append(f"++{key}={value}")
    return result


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        raise (
            unknown(group, name, error.options) if error.options else UserError(str(error).splitlines()[0])
        ) from None
    except OverrideParseException as error:
        raise UserError(f"Can't read the option {error.override.lstrip('+')}. See --help.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = str(error.__cause__ or error)
        if message.startswith("Ambiguous value"):
            raise UserError(f"{message.splitlines()[0].replace('++', '')}. To sweep over values, add -m.") from None
        raise UserError(" ".join(message.split())[:300]) from None


def compose(arguments: Sequence[str], config_dir: str | Path | None = None) -> dict[str, Any]:
    """The config that the train command would make of `arguments`. A caller's own Hydra is left as it was."""
    search = [f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).absolute()}')}]"] if config_dir else []
    state = GlobalHydra.instance()
    theirs, state.hydra = state.hydra, None
    try:
        with hydra_errors(), hydra.initialize_config_dir(CONF, version_base="1.3"):
            return plain(hydra.compose("train", overrides(arguments) + search))
    finally:
        GlobalHydra.instance().hydra = theirs


def plain(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))


@lru_cache(maxsize=1)
def _origin(source: str) -> dict[str, Any]:
    """The model and data options that `init=source` brings with it."""
    saved = checkpoint.read(source)
    model = {key: value for key, value in saved.config.get("model", {}).items() if key != "tokenizer"}
    if saved.network is not None:
        model = {"name": models.network_name(saved.network)} | model | saved.network.config.model_dump(mode="json")
    data = {key: value for key, value in saved.config.get("data", {}).items() if key in SourceSettings.model_fields}
    return {"model": model, "data": data}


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


def settings_of(values: dict[str, Any], own_data: bool) -> Settings:
    """`own_data` says that the user chose the data, rather than leaving it to the model or to `init`."""
    values = dict(values)
    sizes, fine_tuning = values.pop("sizes", {}), values.pop("fine_tuning", {})
    defaults = merged(values.pop("presets", {}), sizes.get(values.get("size"), {}))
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
        defaults = merged(defaults, fine_tuning) | {"model": origin["model"]}
        if not own_data:
            values["data"] |= {
                key: value
                for key, value in origin["data"].items()
                if key in ("name", "path") or key not in values["data"]
            }
        if not str(source).startswith("hf:"):
            values["init"] = str(Path(source).expanduser().absolute())
    if "name" not in values["model"]:
        raise UserError("This model needs network=FILE.py:Class.")
    kinds = family_of(values["model"]["name"]).kinds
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
    if set(changes.get("trainer", ())) & set(LIMITS):  # a new limit replaces the old ones
        changes = merged({"trainer": dict.fromkeys(LIMITS)}, changes)
    _trusted(changes)
    return folder.read_settings().changed(**changes).completed()


def chooses_data(keys: Sequence[str]) -> bool:
    return bool({"data", "data.path", "data.name"} & {key.lstrip("+") for key in keys})
