"""Train a model, or sweep over several.

    python -m armodels.train model=wavenet
    python -m armodels.train model=transformer data.path=books/ size=base trainer.max_time=10m out=runs/books
    python -m armodels.train model=pixelcnn data=mnist model.conditional=true
    python -m armodels.train resume=runs/books trainer.max_steps=20000
    python -m armodels.train -m model=wavenet model.layers=10,20

The models are transformer, pixelcnn, wavenet, vqvae, vq_transformer, ngram, nnlm, rnn and lstm. Add model=NAME to
--help for that model's options.
"""

import os
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from armodels.cli import configs, resolving, sweep
from armodels.cli.command import nested, reporting_errors, split, wants_help
from armodels.core.errors import UserError
from armodels.inference.model import Model, load
from armodels.training.folder import RunFolder, fresh_folder
from armodels.training.launch import launch
from armodels.training.settings import Settings, TrainerSettings, merged


def fit(model: str | None = None, data: str | Path | None = None, **options: Any) -> Model:
    """Train a model, and return its best checkpoint, loaded.

    `data` is a file, a folder or a data set's name. Keywords are the train command's options: top-level ones such as
    `out`, `size`, `init`, `resume` and `network`; `trainer.*` ones such as `max_steps` by their own names; and any
    other as a dotted key, or with `__` for the dot: `model__layers=2`.
    """
    flat = {
        f"trainer.{key}" if key in TrainerSettings.model_fields else key.replace("__", "."): value
        for key, value in options.items()
    }
    flat = {key: str(value) if isinstance(value, Path) else value for key, value in flat.items()}
    presets = [path.stem for path in Path(configs.CONF, "data").glob("*.yaml")]
    named = data in presets and not Path(str(data)).exists()
    if data is not None and not named:
        flat["data.path"] = str(data)
    if (source := flat.pop("resume", None)) is not None:
        if named:
            raise UserError("data can't be changed when resuming. To start again from these weights, use init=.")
        folder = RunFolder.existing(source)
        return load(launch(resolving.resumed_settings(folder, nested(flat)), folder))
    groups = [f"model={model or resolving.default_model(flat)}", *[f"data={data}"] * named]
    if recipe := flat.pop("recipe", None):
        groups = [*groups[not model :], f"recipe={recipe}"]
    values = configs.compose(groups, flat.pop("config_dir", None))
    return load(
        launch(resolving.settings_of(merged(values, nested(flat)), named or resolving.chooses_data(list(flat))))
    )


@reporting_errors()  # here too, or Hydra would add lines of its own
def task(config: DictConfig) -> float | None:
    """What Hydra calls for a run, or for each job of a sweep."""
    run = HydraConfig.get()
    keys = [override.partition("=")[0].lstrip("+") for override in run.overrides.task]
    with configs.hydra_errors():
        values = configs.plain(config)
    if run.mode == RunMode.MULTIRUN:
        return sweep.run_job(
            values, resolving.chooses_data(keys), Path(run.runtime.output_dir), list(run.overrides.task)
        )
    if (source := values.pop("resume", None)) is None:
        launch(resolving.settings_of(values, resolving.chooses_data(keys)))
        return None
    folder = RunFolder.existing(source)
    typed = {key: OmegaConf.select(config, key) for key in keys if key != "resume"}
    typed = {
        key: OmegaConf.to_container(value) if OmegaConf.is_config(value) else value for key, value in typed.items()
    }
    launch(resolving.resumed_settings(folder, nested(typed)), folder)
    return None


def main() -> None:
    with reporting_errors():
        if wants_help():
            _help()
            return
        parsed, stray = get_args_parser().parse_known_intermixed_args()
        if stray:
            raise UserError(f"Unknown flag {stray[0]}. Options are written option=value; see --help.")
        flags = [argument for argument in sys.argv[1:] if argument not in parsed.overrides]
        given = {key.lstrip("+"): value for key, value in map(split, parsed.overrides)}
        arguments = list(parsed.overrides)
        firsts = {
            key: given[key].split(",")[0] if parsed.multirun else given[key]
            for key in given.keys() & {"init", "network"}
        }
        if set(firsts.values()) - {"null"} and not given.keys() & {"model", "resume"}:
            arguments.append(
                f"model={resolving.default_model({key: value for key, value in firsts.items() if value != 'null'})}"
            )
        folder = None
        if parsed.multirun or "sweep" in given:
            if "resume" in given:
                raise UserError("resume continues one run. Resume a sweep's jobs one by one.")
            folder = fresh_folder(Path(given["out"]).expanduser().absolute() if "out" in given else None, "sweep")
            arguments = [argument for argument in arguments if split(argument)[0].lstrip("+") != "out"]
            arguments.append(f"hydra.sweep.dir={configs.quoted(str(folder))}")
            flags += ["-m"] * (not parsed.multirun)
        sys.argv[1:] = flags + configs.overrides(arguments, sweeping=folder is not None)
        os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, instead of Hydra's own printer
        with configs.hydra_errors(), sweep.concluded(folder):
            hydra.main(configs.CONF, "train", "1.3")(task)()


def _help() -> None:
    from armodels.cli.help import print_help

    parsed = get_args_parser().parse_known_intermixed_args()[0]
    settings = resolving.settings_of(configs.compose(parsed.overrides, parsed.config_dir), True)
    print_help(__doc__, {"model": settings.family.options, "": Settings}, settings.model_dump(mode="json"))
