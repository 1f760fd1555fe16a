"""What every command shares: arguments that arrive as typed, and errors without a traceback."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args, get_origin

from armodels.core.errors import UserError
from armodels.core.options import Options


@contextmanager
def reporting_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample that the terminal can't show mustn't end a run
        sys.stdout.reconfigure(errors="replace")
    leader = os.environ.get("RANK", "0") == "0"  # every rank raises the same UserError
    try:
        yield
    except BrokenPipeError:  # as in `armodels sample | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except UserError as error:
        sys.exit(getattr(error, "status", f"Error: {error}" if leader else 1))  # with a status, a worker has said why
    except OSError as error:
        sys.exit(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
    except KeyboardInterrupt as stop:
        if leader:
            print(f"\n{str(stop) or 'Stopped.'}", file=sys.stderr)
        sys.exit(128 + getattr(stop, "number", 2))


def is_text(options: type[Options], key: str) -> bool:
    """Whether the dotted `key` names an option that holds text or a path."""
    *groups, name = key.split(".")
    for group in groups:
        options = options.subgroup(group) or Options

    def holds_text(annotation: Any) -> bool:
        return annotation in (str, Path, Any) or any(map(holds_text, get_args(annotation)))

    field = options.model_fields.get(name)
    return field is not None and get_origin(field.annotation) is not dict and holds_text(field.annotation)


def split(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    if not equals or not key:
        raise UserError(f"'{argument}' isn't of the form option=value. See --help.")
    return key, value


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """{"data.path": x} as {"data": {"path": x}}."""
    result: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".")
        place = result
        for group in groups:
            place = place.setdefault(group, {})
            if not isinstance(place, dict):
                raise UserError(f"{group} has no option '{name}'.")
        place[name] = value
    return result


def read_arguments(options: type[Options], arguments: Sequence[str]) -> dict[str, Any]:
    """option=value pairs. Text is taken exactly as typed, and an option that takes a list may be repeated."""
    flat: dict[str, Any] = {}
    for argument in arguments:
        key, text = split(argument)
        key, value = key.lstrip("+"), _value(text, is_text(options, key.lstrip("+")))
        field = options.model_fields.get(key)
        if field is not None and get_origin(field.annotation) is list:
            with suppress(ValueError):
                if (
                    key != "prompt"
                    and isinstance(several := json.loads(text), list)
                    and all(isinstance(part, str) for part in several)
                ):
                    value = several
            value = flat.get(key, []) + (value if isinstance(value, list) else [value])
        flat[key] = value
    return flat


def _value(text: str, literal: bool) -> Any:
    with suppress(ValueError):
        return text if literal else json.loads(text)
    return text


def simple_command[T: Options](
    options: type[T], about: str | None, act: Callable[[T], None], aliases: dict[str, str] | None = None
) -> None:
    """Run `act` on the process's arguments."""
    with reporting_errors():
        if wants_help():
            from armodels.cli.help import print_help

            print_help(about, {"": options})
            return
        pairs = map(split, sys.argv[1:])
        arguments = [f"{(aliases or {}).get(key, key)}={value}" for key, value in pairs]
        act(options.parse(nested(read_arguments(options, arguments))))


def wants_help() -> bool:
    return bool({"-h", "--help"} & set(sys.argv[1:]))
