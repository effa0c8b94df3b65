"""Pydantic's complaints, reworded to name the place in the file and the nearest valid choice."""

import re
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from pdeinfer.errors import InputError
from pdeinfer.problem.messages import no_such, shorten

_EXPECTED = {
    "dict_type": "a table of keys",
    "model_type": "a table of keys",
    "list_type": "a list",
    "tuple_type": "a list",
    "string_type": "text in quotes",
}


def explain(error: ValidationError, model: type[BaseModel], given: Any) -> InputError:
    """Return the error to show for the keys `given` to `model`."""
    # A misspelt key also leaves a required one missing, and a union fails once for each of its members.
    worst = max(error.errors(), key=lambda each: (each["type"] == "extra_forbidden", len(each["loc"])))
    kind, path = worst["type"], list(worst["loc"])
    if kind == "extra_forbidden":
        cause = str(no_such("key", path[-1], _keys_at(model, path[:-1])))
        if len(path) > 1 and path[-1] in model.model_fields:
            cause += f". {path[-1]} belongs at the top of the file, before the first [section]"
        path.pop()
    elif kind == "missing":
        cause = f"the key {shorten(path.pop())} is missing"
    elif kind == "literal_error":
        cause = str(no_such("choice", worst["input"], re.findall(r"'([^']*)'", worst["ctx"]["expected"])))
    elif kind in _EXPECTED:
        cause = f"expected {_EXPECTED[kind]}, not {shorten(worst['input'], 40)}"
    else:
        cause = worst["msg"].removeprefix("Value error, ").replace(" after validation", "")
        cause = cause[:1].lower() + cause[1:]
    place = _place(path, given)
    return InputError(f"{place}: {cause}" if place else cause)


def _place(path: Sequence[str | int], given: Any) -> str:
    """The steps of `path` that the user wrote, with lists counted from 1."""
    place = ""
    for step in path:
        if isinstance(given, dict) and step in given:
            place, given = f"{place}.{step}", given[step]
        elif isinstance(given, list | tuple) and isinstance(step, int) and step < len(given):
            place, given = f"{place}[{step + 1}]", given[step]
    return place.removeprefix(".")


def _keys_at(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    annotation: Any = model
    for step in path:
        inner = [each.model_fields[step] for each in _models(annotation) if step in each.model_fields]
        annotation = inner[0].annotation if inner else annotation
    return [field.alias or name for each in _models(annotation) for name, field in each.model_fields.items()]


def _models(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    elif isinstance(annotation, typing.TypeAliasType):
        yield from _models(annotation.__value__)
    else:
        for argument in typing.get_args(annotation):
            yield from _models(argument)
