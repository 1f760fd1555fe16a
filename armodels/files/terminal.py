"""Showing generated text."""

import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model can draw any byte, and a terminal would obey some of them."""
    return CONTROLS.sub("\ufffd", text)
