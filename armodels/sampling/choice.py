"""Choosing an engine."""

from typing import Literal

from armodels.core.errors import UserError
from armodels.core.network import Network
from armodels.sampling.engine import CachedEngine, Engine, NaiveEngine
from armodels.sampling.fused import FusedEngine
from armodels.sampling.fused_gpu import FusedGpuEngine
from armodels.sampling.graph import GraphEngine

EngineName = Literal["auto", "fused", "cached", "naive"]
# Fastest first. Engines of one name differ in their device.
ENGINES: tuple[type[Engine], ...] = (FusedEngine, FusedGpuEngine, GraphEngine, CachedEngine, NaiveEngine)


def engines_for(network: Network) -> list[type[Engine]]:
    return [engine for engine in ENGINES if engine.refusal(network) is None]


def choose_engine(name: EngineName, network: Network) -> type[Engine]:
    """The fastest engine that serves `network`, or the one named. A named engine is never substituted."""
    for engine in engines_for(network):
        if name in ("auto", engine.name):
            return engine
    reasons = dict.fromkeys(engine.refusal(network) for engine in ENGINES if engine.name == name)
    raise UserError(f"engine={name} can't sample this model: {'; '.join(filter(None, reasons))}. Use engine=auto.")
