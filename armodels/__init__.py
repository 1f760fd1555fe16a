"""Autoregressive models of text, images and audio.

Names are imported on first use, so sampling never pays for Lightning or W&B.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from armodels.cli.training import fit
    from armodels.core.errors import UserError
    from armodels.inference.model import Model, load
    from armodels.inference.samples import Samples

__all__ = ["Model", "Samples", "UserError", "fit", "load"]

_HOMES = {
    "Model": "inference.model",
    "Samples": "inference.samples",
    "UserError": "core.errors",
    "fit": "cli.training",
    "load": "inference.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'armodels' has no attribute '{name}'")
    return getattr(import_module(f"armodels.{_HOMES[name]}"), name)
