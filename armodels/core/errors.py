"""The error for faults that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input. Commands print the message alone, with no traceback."""


def unknown(what: str, name: str, known: Iterable[str], prefix: str = "") -> UserError:
    """The error for a name that isn't among `known`, with the likeliest fix."""
    names = list(known)
    if close := get_close_matches(name, names, n=1, cutoff=0.7):
        return UserError(f"Unknown {what} '{prefix}{name}'. Did you mean '{prefix}{close[0]}'?")
    return UserError(f"Unknown {what} '{prefix}{name}'. Choose from: {', '.join(names)}.")
