"""Weights & Biases. Offline unless the user asks, and never a prompt."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from armodels.core.errors import UserError
from armodels.inference.figures import Figures
from armodels.inference.media import Media
from armodels.training.folder import RunFolder
from armodels.training.settings import WandbSettings


def _client() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or its crash reports would be uploaded unasked
    import wandb

    return wandb


def log_in() -> None:
    wandb = _client()
    try:
        known = wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise UserError(f"W&B refused the key: {error}") from None
    if not known:
        raise UserError("W&B has no key to go online with. Run `wandb login`, or set WANDB_API_KEY.")


class Tracker:
    def __init__(self, run: Any) -> None:
        self.run = run
        """None when tracking is disabled."""

    def log(self, row: Figures) -> None:
        if self.run is not None:
            self.run.log(row)

    def log_media(self, step: int, media: Media) -> None:
        if self.run is None:
            return
        wandb = _client()
        row: dict[str, Any] = {name: wandb.Image(picture) for name, picture in media.pictures.items()}
        row |= {name: wandb.Audio(clip.numpy(), sample_rate=media.rate) for name, clip in media.clips.items()}
        if media.html:
            row["samples/text"] = wandb.Html(media.html, data_is_not_path=True)
        self.run.log({"step": step, **row})

    def summarise(self, summary: Figures) -> None:
        if self.run is not None:
            self.run.summary.update({f"final/{name}": value for name, value in summary.items()})


@contextmanager
def tracking(config: dict[str, Any], folder: RunFolder, run_id: str | None) -> Iterator[Tracker]:
    """A resumed run passes the same `run_id`, and so continues its W&B run. An error marks the run failed."""
    settings = WandbSettings.parse(config["wandb"], "wandb.")
    mode = settings.mode or os.environ.get("WANDB_MODE") or "offline"
    if mode == "disabled":
        yield Tracker(None)
        return
    wandb = _client()

    online = mode in ("online", "shared")
    if online:
        wandb.setup(wandb.Settings(mode=mode))  # wandb.mode outranks WANDB_MODE, at login too
        log_in()
    try:
        run = wandb.init(
            id=run_id,
            name=f"{folder.path.parent.name}/{folder.path.name}" if settings.group else folder.path.name,
            project=settings.project or os.environ.get("WANDB_PROJECT", "armodels"),
            entity=settings.entity,
            group=settings.group,
            job_type=config["model"]["name"],
            config=config,
            dir=folder.path,
            resume="allow" if online else None,
            reinit="create_new",
            settings=wandb.Settings(mode=mode, silent=True, console="off", disable_git=True, save_code=False),
        )
    except (wandb.Error, ValueError) as error:
        raise UserError(f"W&B didn't start: {error}") from None
    # Our own axis: W&B's step can't go back, and a resumed run repeats the steps since its checkpoint.
    run.define_metric("*", step_metric="step")
    failed = True
    try:
        yield Tracker(run)
        failed = False
    finally:
        run.finish(exit_code=int(failed))


def record_refusal(config: dict[str, Any], folder: RunFolder) -> None:
    """A failed W&B run for a sweep's job that never got as far as starting one."""
    folder.path.mkdir(exist_ok=True)
    with suppress(UserError), tracking(config, folder, None):
        raise UserError
