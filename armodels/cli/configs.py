"""Composing a config with Hydra, from arguments as the user typed them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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

from armodels.cli.command import is_text, split
from armodels.core.errors import UserError, unknown
from armodels.training.settings import Settings

CONF = str(files("armodels") / "conf")
GROUPS = ("model", "data", "recipe", "sweep", "launcher")
OTHER_TEXT = ("resume", "checkpoint", "model.tokenizer")


def quoted(text: str) -> str:
    """Text that Hydra's grammar and OmegaConf's interpolation both leave alone."""
    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.double).with_quotes()


def overrides(arguments: Sequence[str], sweeping: bool = False) -> list[str]:
    """Arguments for Hydra. Any option may be set without a +, since the settings classes refuse unknown ones."""
    result = []
    for argument in arguments:
        key, value = split(argument)
        key = key.lstrip("+")
        if key in ("model", "data") and value in ("", "null"):
            raise UserError(f"{key}= needs a name. See --help.")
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
    except UnicodeDecodeError:
        raise UserError("A YAML file in the config folder isn't UTF-8. Save it as UTF-8.") from None
    except OverrideParseException as error:
        raise UserError(f"Can't read the option {error.override.lstrip('+')}. See --help.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        message = str(error.__cause__ or error)
        if found := re.search(r"In '(.+?)': Could not override '\w+@", message):
            header = "must start with '# @package _global_', with no byte-order mark or '---' before it"
            raise UserError(f"{found[1]}.yaml {header}.") from None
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
