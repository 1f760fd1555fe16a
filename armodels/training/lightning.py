"""Setting up Lightning's Trainer, and the choices that depend on the hardware."""

import inspect
import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from armodels.core.errors import UserError, unknown
from armodels.training.settings import TrainerSettings
from armodels.training.world import World

PASSED_ON = ("benchmark", "deterministic", "detect_anomaly", "num_sanity_val_steps", "profiler", "sync_batchnorm")
# Useful arithmetic a second, roughly. It only has to tell a short run from a long one, the same way every time.
FLOPS = {"cpu": 1.5e11, "cuda": 2e13}
COMPILE_REPAID_SECONDS = {
    "cpu": 600.0,
    "cuda": 200.0,
}  # on two cores it takes up to a minute, and gains a fifth at most


def check_extras(settings: TrainerSettings) -> None:
    for name in settings.model_extra or {}:
        if name not in inspect.signature(pl.Trainer).parameters:
            raise unknown("option", name, [*TrainerSettings.model_fields, *PASSED_ON], "trainer.")
        if name not in PASSED_ON:
            raise UserError(f"trainer.{name} can't be set: armodels does its own batching, logging and saving.")


def fast_at_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def choose_precision(settings: TrainerSettings, device: torch.device) -> Any:
    mixed = fast_at_bf16(device) if settings.precision == "auto" else settings.precision == "bf16-mixed"
    return "bf16-mixed" if mixed else "32-true"


def worth_compiling(seconds: float, device: torch.device) -> bool:
    return seconds > COMPILE_REPAID_SECONDS[device.type] and shutil.which("g++") is not None


@contextmanager
def quiet() -> Iterator[None]:
    """Lightning's tips and warnings are about how armodels calls it, so a user couldn't act on them."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric|copyreg")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def make_trainer(settings: TrainerSettings, world: World, folder: Path, callbacks: list[pl.Callback]) -> pl.Trainer:
    strategy: Any = "auto"
    if world.size > 1 and settings.strategy == "fsdp":
        strategy = ModelParallelStrategy(data_parallel_size=world.size, tensor_parallel_size=1)
    elif world.size > 1:
        strategy = DDPStrategy(broadcast_buffers=False, gradient_as_bucket_view=True)
    try:
        return pl.Trainer(
            accelerator=world.device.type,
            devices=world.local_size,
            num_nodes=world.size // world.local_size,
            strategy=strategy,
            plugins=[TorchElasticEnvironment() if world.size > 1 else LightningEnvironment()],
            precision=choose_precision(settings, world.device),
            accumulate_grad_batches=settings.accumulate_grad_batches,
            callbacks=callbacks,
            default_root_dir=folder,
            max_epochs=1,  # of endless batches: the supervisor ends it
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            **(settings.model_extra or {}),
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refused the trainer options: {error}") from None
