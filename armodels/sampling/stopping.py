"""Rules that end a row early. They run between chunks, so every engine shares them."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Literal

Reason = Literal["length", "end", "stop_token", "stop_string", "loop"]
Rule = Callable[[int], Reason | None]
"""Sees a row's new tokens one at a time, and answers with a reason when the row ends with that token."""


def at_tokens(tokens: Collection[int], reason: Reason) -> Rule:
    return lambda token: reason if token in tokens else None


def at_strings(strings: Sequence[str], text_of: Callable[[int], str]) -> Rule:
    """Ends with the token that completes one of `strings`. `text_of` decodes incrementally."""
    longest, tail = max(map(len, strings)), ""

    def rule(token: int) -> Reason | None:
        nonlocal tail
        tail = tail[-longest:] + text_of(token)
        return "stop_string" if any(string in tail for string in strings) else None

    return rule


def at_loop(longest: int, repeats: int) -> Rule:
    """Ends when an n-gram of at most `longest` tokens has come `repeats` times in a row."""
    recent: deque[int] = deque(maxlen=longest)  # newest first
    runs = [0] * longest  # runs[n - 1]: how many tokens in a row have equalled the one n places earlier

    def rule(token: int) -> Reason | None:
        for index, earlier in enumerate(recent):
            runs[index] = runs[index] + 1 if token == earlier else 0
        recent.appendleft(token)
        return "loop" if any(run >= period * (repeats - 1) for period, run in enumerate(runs, 1)) else None

    return rule


def before_stop(text: str, strings: Sequence[str]) -> str:
    """`text` up to the stop string that is completed first."""
    found = [(at + len(string), at) for string in strings if (at := text.find(string)) >= 0]
    return text[: min(found)[1]] if found else text


def undecided(text: str, strings: Sequence[str]) -> int:
    """How many characters at the end of `text` could still grow into a stop string."""
    sizes = (size for string in strings for size in range(1, len(string)) if text.endswith(string[:size]))
    return max(sizes, default=0)
