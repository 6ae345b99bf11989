"""Times as Docker writes and reads them. The engine keeps them as nanoseconds since 1970, with 0 for never."""

from __future__ import annotations

import contextlib
import re
import time
from datetime import UTC, datetime

from governor._engine.errors import BadRequest
from governor._policy.quantities import parse_time
from governor._text.names import quoted

NS_PER_S = 10**9
_TIMESTAMP = re.compile(r"(-?\d{1,12})(?:\.(\d{1,20}))?")


def rfc3339(at_ns: int) -> str:
    if not at_ns:
        return "0001-01-01T00:00:00Z"
    seconds, fraction = divmod(at_ns, NS_PER_S)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{fraction:09}Z"


def timestamp_ns(name: str, text: str) -> int:
    """Read a parameter such as `since`, which is in seconds and may have a fraction."""
    match = _TIMESTAMP.fullmatch(text or "0")
    if not match:
        raise BadRequest(f"{name} takes seconds since 1970, such as 1700000000.5, not {quoted(text)}.")
    fraction = (match[2] or "").ljust(9, "0")[:9]
    return int(match[1]) * NS_PER_S + int(fraction)


def moment_ns(text: str) -> int:
    """Read the `until` of a prune: seconds since 1970, a date, or a time before now such as `1h30m`."""
    if _TIMESTAMP.fullmatch(text):
        return timestamp_ns("until", text)
    with contextlib.suppress(ValueError):
        return int(datetime.fromisoformat(text).timestamp() * NS_PER_S)
    parts = re.findall(r"[^a-z]+[a-z]*", text) or [text]
    return time.time_ns() - int(sum(map(parse_time, parts)) * NS_PER_S)


def rough_duration(duration_ns: int) -> str:
    """A duration for the STATUS column of `docker ps`."""
    seconds = duration_ns // NS_PER_S
    for unit, unit_s in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s} {unit}"
    return "1 second" if seconds == 1 else "Less than a second"
