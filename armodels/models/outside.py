"""Importing a user's own network class. This runs the user's code, so only the user's own words may lead here."""

import importlib
import importlib.util
import sys
from pathlib import Path

from armodels.core.errors import UserError
from armodels.core.network import Network


def absolute(reference: str) -> str:
    where, _, name = reference.rpartition(":")
    return f"{Path(where).expanduser().absolute()}:{name}" if where.endswith(".py") else reference


def import_class(reference: str) -> type[Network]:
    """`reference` is FILE.py:Class or MODULE:Class."""
    where, _, name = absolute(reference).rpartition(":")
    if not where:
        raise UserError(f"network={reference} should be FILE.py:Class or MODULE:Class.")
    if where.endswith(".py"):
        if not Path(where).is_file():
            raise UserError(f"There is no file at {where}.")
        spec = importlib.util.spec_from_file_location(f"armodels_outside_{Path(where).stem}", where)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        try:
            module = importlib.import_module(where)
        except ModuleNotFoundError as error:
            raise UserError(f"network={reference} can't be imported: {error}.") from None
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Network)):
        raise UserError(f"{where} has no subclass of armodels.core.network.Network named {name}.")
    return kind
