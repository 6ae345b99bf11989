"""Sizes and times, as people type and read them."""

from __future__ import annotations

import re

from governor._text.names import quoted
from governor.errors import SandboxPolicyError

_SIZE_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgtp", 1) for suffix in ("", "b", "i", "ib")
}
_TIME_UNITS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_NUMBER = r"((?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e\+?\d{1,2})?)"
_MOST_CHARACTERS = 100  # Longer text is refused unread, since reading a time is quadratic in its length.


def parse_size(text: str) -> int:
    """Read `512M`, `512MiB`, `1.5g` or `4096`. As in systemd and Docker, every unit is a power of 1024."""
    match = re.fullmatch(_NUMBER + r"\s*([a-z]*)", _trimmed(text))
    if match and match[2] in _SIZE_UNITS and len(match[1]) < 40:
        number, unit = match[1].replace("_", ""), _SIZE_UNITS[match[2]]
        if number.isdigit():
            return int(number) * unit
        if unit > 1 or float(number).is_integer():
            return round(float(number) * unit)
    raise SandboxPolicyError(
        f"{quoted(text)} is not a size. Write a number and a unit, such as 512M, 1.5G or 4096 (bytes)."
    )


def parse_time(text: str) -> float:
    """Read `90s`, `5m`, `1h30m`, `250ms` or a bare number of seconds."""
    rest = _trimmed(text)
    if re.fullmatch(_NUMBER, rest):
        return float(rest)
    total_s = 0.0
    while (match := re.match(_NUMBER + r"\s*([a-z]+)\s*", rest)) and match[2] in _TIME_UNITS:
        total_s += float(match[1]) * _TIME_UNITS[match[2]]
        rest = rest[match.end() :]
        if not rest:
            return total_s
    raise SandboxPolicyError(
        f"{quoted(text)} is not a time. Write a number and a unit, such as 90s, 5m, 1h30m or 250ms."
    )


def _trimmed(text: str) -> str:
    text = text.strip()
    return text.lower() if len(text) <= _MOST_CHARACTERS else ""


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size_bytes < 1024 or unit == "TiB":
            break
        size_bytes /= 1024
    return f"{round(size_bytes, 2 if size_bytes < 10 else 1):g} {unit}"


def format_time(seconds: float) -> str:
    if seconds < 0.0995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{round(seconds, 2 if seconds < 1 else 1):g} s"
    if seconds < 7200:
        return f"{round(seconds / 60, 1):g} min"
    return f"{round(seconds / 3600, 1):g} h"


def parse_rate(text: str) -> int:
    """A size for each second, such as `10M` or `10MB/s`."""
    return parse_size(text.strip().removesuffix("/s"))
