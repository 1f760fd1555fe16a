"""What every part of one training run needs to know."""

from dataclasses import dataclass
from typing import Any

from armodels.datasets.splits import fingerprints
from armodels.training.folder import RunFolder
from armodels.training.preparation import Prepared
from armodels.training.settings import Settings
from armodels.training.tracking import Tracker
from armodels.training.world import World


@dataclass(frozen=True)
class Job:
    settings: Settings
    folder: RunFolder
    world: World
    prepared: Prepared
    tracker: Tracker
    time_share: float = 1.0
    """Of the time budget, where a run has two stages."""

    def config(self) -> dict[str, Any]:
        """What a checkpoint keeps of the run."""
        return self.settings.model_dump(mode="json") | {"fingerprints": fingerprints(self.prepared.found)}
