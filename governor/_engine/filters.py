"""The `filters` parameter of a listing. One of each filter's values must match, except that all labels must."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping

from governor._engine.errors import BadRequest
from governor._engine.times import moment_ns
from governor._text.names import quoted


class Filters:
    def __init__(self, text: str, known: Collection[str]) -> None:
        try:
            given = json.loads(text or "{}") or {}
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise BadRequest(f"filters must be a JSON object, not {quoted(text)}.")
        self._values: dict[str, list[str]] = {}
        for name, values in given.items():
            if name not in known:
                raise BadRequest(f"invalid filter {quoted(name)}. These can be used here: {', '.join(known)}.")
            # Older clients send a list, and newer ones an object whose keys are the values.
            if not isinstance(values, (list, dict)) or not all(isinstance(value, str) for value in values):
                raise BadRequest(f"invalid filter {quoted(name)}. It takes a list of strings.")
            self._values[name] = list(values)

    def values(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def passes(self, name: str, test: Callable[[str], object]) -> bool:
        """Whether the filter is absent, or `test` is true of one of its values."""
        values = self.values(name)
        return not values or any(map(test, values))

    def is_among(self, name: str, *candidates: str) -> bool:
        return self.passes(name, candidates.__contains__)

    def agrees(self, name: str, fact: bool) -> bool:
        """The filter's value is true or false."""
        if not set(self.values(name)) <= {"true", "1", "false", "0"}:
            raise BadRequest(f"invalid filter {quoted(name)}. It takes true or false.")
        return self.passes(name, lambda text: (text in ("true", "1")) == fact)

    def is_before(self, created_ns: int) -> bool:
        """Apply `until`."""
        return self.passes("until", lambda text: created_ns < moment_ns(text))

    def is_found_in(self, name: str, *candidates: str) -> bool:
        """The filter's values are regular expressions."""
        try:
            return self.passes(name, lambda pattern: any(re.search(pattern, text) for text in candidates))
        except re.error as error:
            raise BadRequest(f"invalid filter {quoted(name)}. It takes a regular expression: {error}.") from None

    def accepts_labels(self, labels: Mapping[str, str]) -> bool:
        """Apply `label`, and the `label!` of a prune."""

        def has(wanted: str) -> bool:
            key, has_value, value = wanted.partition("=")
            return labels.get(key) == value if has_value else key in labels

        unwanted = self.values("label!")
        if unwanted and all(map(has, unwanted)):
            return False
        return all(map(has, self.values("label")))
