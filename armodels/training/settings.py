"""A training run's options. `config.yaml` in the run folder is these, written out in full."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from armodels.core.options import Options
from armodels.datasets.settings import DataSettings, Location
from armodels.training.families import Family, family_of

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DEFAULT_SECONDS = 100.0
DEFAULT_EPOCHS = 40


def _seconds(time: Any) -> Any:
    """Lightning's DD:HH:MM:SS and {minutes: 10}, or 10m, or seconds."""
    units = {"seconds", "minutes", "hours", "days"}
    if (
        isinstance(time, dict)
        and time.keys() <= units
        and all(isinstance(count, int | float) for count in time.values())
    ):
        return sum(SECONDS[name[0]] * count for name, count in time.items())
    if not isinstance(time, str):
        return time.total_seconds() if hasattr(time, "total_seconds") else time
    if re.fullmatch(r"\d+(:\d+){0,3}", time):
        return sum(int(count) * size for count, size in zip(time.split(":")[::-1], SECONDS.values(), strict=False))
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)(s|m|min|h|d)", time):
        return float(match[1]) * SECONDS[match[2][0]]
    raise ValueError(f"trainer.max_time={time} should look like 90s, 10m, 2h or DD:HH:MM:SS.")


class OptimSettings(Options):
    name: Literal["muon", "adamw"] = "muon"
    """muon: Muon for hidden matrices and convolutions, and AdamW for the rest."""
    lr: float = Field(6e-3, gt=0)
    """The peak learning rate. Muon's steps are scaled to the size of AdamW's, so one rate serves both."""
    embedding_lr_scale: float = Field(8.0, gt=0)
    """Embeddings start at unit size, so they take larger steps."""
    weight_decay: float = Field(0.1, ge=0)
    """On hidden matrices and convolutions."""
    warmup: int = Field(20, ge=0)
    """Steps over which the rate rises from 0."""
    decay: float = Field(0.7, ge=0, le=1)
    """The last share of the steps, over which the rate falls to 0."""
    average: float = Field(0.04, ge=0, le=1)
    """The saved weights are averaged over about this share of the latest steps. 0 turns that off."""


class TrainerSettings(Options):
    """Arguments of Lightning's Trainer. Those not listed here are passed to it as they are."""

    model_config = ConfigDict(extra="allow")

    max_steps: int | None = Field(None, ge=1)
    """With no limit given, a run takes 100 seconds, or 40 epochs of a small data set."""
    max_time: Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_seconds)] = None
    """Training time, such as 10m. It is turned into steps early in the run, so the schedule ends with it."""
    max_epochs: int | None = Field(None, ge=1)
    val_check_interval: int | None = Field(None, ge=1)
    """Steps between validations. By default they come at doubling steps, then ten times a run."""
    limit_val_batches: int | None = Field(None, ge=1)
    """Batches scored at each validation. The final figure always uses the whole split."""
    log_every_n_steps: int = Field(10, ge=1)
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: Annotated[int, Field(ge=1)] | Literal["auto"] = 1
    """Processes on this machine, one for each GPU. auto uses every GPU."""
    num_nodes: int | None = Field(None, ge=1)
    """Under torchrun or SLURM, the launcher's count is used, and this must agree with it."""
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    """With several devices: ddp copies the model, and fsdp shards a Transformer with FSDP2."""
    precision: Literal["auto", "32-true", 32, "32", "bf16-mixed"] = "auto"
    """auto is bf16-mixed where the hardware is fast at it."""
    accumulate_grad_batches: int = Field(1, ge=1)
    """Run each batch in this many parts, to save memory. The gradient is the whole batch's."""
    gradient_clip_val: float = Field(1.0, ge=0)
    """The largest gradient norm. 0 turns clipping off."""
    enable_progress_bar: bool = True


class WandbSettings(Options):
    mode: Literal["offline", "online", "disabled"] | None = None
    """Defaults to WANDB_MODE, or else offline. Only online uploads anything."""
    project: str | None = None
    """Defaults to WANDB_PROJECT, or else armodels."""
    entity: str | None = None
    group: str | None = None
    """A sweep's jobs share one."""


class Settings(Options):
    model: dict[str, Any]
    size: Literal["small", "base", "large"] = "small"
    """Scales the model."""
    out: Location | None = None
    """The run folder, which must be new or empty. By default a new one under runs/."""
    init: str | None = None
    """Start from these weights: a run folder, a checkpoint, or hf:NAME_OR_FOLDER."""
    network: str | None = None
    """Your own network class, as FILE.py:Class or MODULE:Class."""
    seed: int = Field(0, ge=0, lt=2**63)
    test: bool = False
    """Report the test set at the end, instead of the validation split."""
    compile: bool | Literal["auto"] = "auto"
    """Use torch.compile. auto does when the run is long enough to repay it."""
    checkpoint_activations: bool = False
    """Recompute a Transformer's activations in the backward pass, to save memory."""
    data: DataSettings
    optim: OptimSettings = Field(default_factory=OptimSettings)
    trainer: TrainerSettings = Field(default_factory=TrainerSettings)
    wandb: WandbSettings = Field(default_factory=WandbSettings)

    @property
    def family(self) -> Family:
        return family_of(str(self.model.get("name")))

    @property
    def model_options(self) -> Any:
        return self.family.options.parse({key: value for key, value in self.model.items() if key != "name"}, "model.")

    def completed(self) -> "Settings":
        """With the model's options checked, and its defaults written in."""
        return self.model_copy(
            update={"model": {"name": self.model.get("name"), **self.model_options.model_dump(mode="json")}}
        )

    def changed(self, **groups: Any) -> "Settings":
        return Settings.parse(merged(self.model_dump(mode="json"), groups))


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, group by group."""
    result = dict(base)
    for name, value in changes.items():
        nested = isinstance(value, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], value) if nested else value
    return result
