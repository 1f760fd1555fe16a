"""Typed, range-checked options. The command line, the Python API and checkpoints all go through these."""

from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from armodels.core.errors import UserError, unknown


class Options(BaseModel):
    """A group of options. The docstring under each field is its `--help` text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,  # a command pays only for the groups that it reads
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`, or raise a one-line error that names the option as the user would type it."""
        try:
            return cls.model_validate(values)
        except ValidationError as failure:
            error = failure.errors()[0]
        group: type[Options] = cls
        name = ""
        for part in map(str, error["loc"]):
            name = part
            if (inner := group.subgroup(part)) is None or part == error["loc"][-1]:
                break
            group, prefix = inner, f"{prefix}{part}."
        if error["type"] == "extra_forbidden":
            raise unknown("option", name, group.model_fields, prefix)
        if error["type"] == "missing":
            raise UserError(f"{prefix}{name}= is required.")
        if error["type"] == "value_error":
            raise UserError(str(error["ctx"]["error"]))
        raise UserError(f"{prefix}{name}={error['input']!r}: {error['msg'].replace('Input should', 'should')}.")

    @classmethod
    def subgroup(cls, name: str) -> type["Options"] | None:
        """The class of the field `name`, if it is itself a group of options."""
        annotation = cls.model_fields[name].annotation if name in cls.model_fields else None
        kinds: tuple[Any, ...] = (annotation, *get_args(annotation))
        return next((kind for kind in kinds if Options in getattr(kind, "__mro__", ())), None)
