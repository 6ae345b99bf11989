"""The names of lasting homes."""

from __future__ import annotations

import re

from governor._text.names import quoted
from governor.errors import SandboxPolicyError

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"


def is_home_name(name: str) -> bool:
    return re.fullmatch(_NAME, name) is not None


def checked_home(name: object) -> str:
    if not isinstance(name, str) or not is_home_name(name):
        raise SandboxPolicyError(
            f"home takes a name, such as work, and not {quoted(name)}. A name has up to 100 letters, digits, dots, "
            "hyphens and underscores, and starts with a letter or a digit. For a folder of yours, use bind_rw (--rw)."
        )
    return str.__str__(name)
