"""`--help`, written from the options themselves."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin

from armodels.core.options import Options

COLUMN = 36


def _docstrings(options: type[Options]) -> dict[str, str]:
    found = {}
    for kind in reversed(options.__mro__):
        if issubclass(kind, Options) and vars(kind).get("__annotations__"):
            for field, after in pairwise(ast.parse(inspect.getsource(kind)).body[0].body):  # type: ignore[attr-defined]
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    found[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    parts = [_choices(part) for part in get_args(annotation) if part is not type(None)]
    return [choice for part in parts for choice in part] if all(parts) else []


def _lines(options: type[Options], prefix: str, values: Mapping[str, Any]) -> Iterator[str]:
    notes = _docstrings(options)
    for name, field in options.model_fields.items():
        if group := options.subgroup(name):
            yield from _lines(group, f"{prefix}{name}.", values.get(name) or {})
        elif get_origin(field.annotation) is not dict:
            default = values.get(name, None if field.is_required() else field.default)
            shown = "" if default in (None, []) else str(default).replace(" ", "")
            choices = ", ".join(dict.fromkeys(map(str, _choices(field.annotation))))
            note = f"{f'({choices}) ' if choices else ''}{notes.get(name, '')}"
            head = f"  {prefix}{name}={shown.lower() if isinstance(default, bool) else shown} ".ljust(COLUMN)
            yield textwrap.fill(note, 120, initial_indent=head, subsequent_indent=" " * COLUMN) or head.rstrip()


def print_help(about: str | None, groups: Mapping[str, type[Options]], values: Mapping[str, Any] | None = None) -> None:
    """`groups` are by prefix, and `values` stand in for the classes' defaults."""
    print(about, "Options:", sep="\n")
    for prefix, options in groups.items():
        given = (values or {}).get(prefix, {}) if prefix else values or {}
        print(*_lines(options, f"{prefix}." if prefix else "", given), sep="\n")
