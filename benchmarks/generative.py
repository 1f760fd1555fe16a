"""pytorch-generative's gated PixelCNN, from a checkout."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any


def gated_pixelcnn(checkout: Path) -> Any:
    # The packages' own __init__ files need its trainer's dependencies, and TorchScript, which torch 2.16 lacks.
    for name in ("pytorch_generative", "pytorch_generative.models"):
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(checkout.joinpath(*name.split(".")))]
    return import_module("pytorch_generative.models.autoregressive.gated_pixel_cnn").GatedPixelCNN
