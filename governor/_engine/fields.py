"""Reading the fields of a client's JSON. As in Docker, a field that is null or missing has its type's empty value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from governor._engine.errors import BadRequest
from governor._text.names import quoted

Json: TypeAlias = dict[str, Any]
_Kind = TypeVar("_Kind", str, int, bool, list[Any], Json)
_KIND_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


def field(body: Mapping[str, Any], name: str, kind: type[_Kind]) -> _Kind:
    value = body.get(name)
    if value is None:
        return kind()
    if type(value) is not kind:
        raise BadRequest(f"{name} must be {_KIND_NAMES[kind]}, not {quoted(value)}.")
    return value


def words(body: Mapping[str, Any], name: str) -> list[str]:
    """A list of strings. One string stands for a list of one."""
    value = body.get(name)
    if isinstance(value, str):
        return [value]
    items = field(body, name, list)
    for item in items:
        if not isinstance(item, str) or "\0" in item:
            raise BadRequest(f"{name} must hold text with no NUL, not {quoted(item)}.")
    return items


def objects(body: Mapping[str, Any], name: str) -> list[Json]:
    return [field({name: item}, name, dict) for item in field(body, name, list)]


def labels(body: Mapping[str, Any], name: str = "Labels") -> dict[str, str]:
    given = field(body, name, dict)
    return {key: field(given, key, str) for key in given}
