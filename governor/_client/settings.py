"""What the caller's environment and rlimits say."""

from __future__ import annotations

import os
import sys

from governor._policy.limits import RLIMIT_NAMES
from governor.errors import SandboxPolicyError

if sys.platform != "win32":
    import resource

    _RLIMIT_KINDS = [getattr(resource, name) for name in RLIMIT_NAMES if hasattr(resource, name)]

BACKENDS = ("auto", "systemd", "cgroup", "portable")


def environment() -> dict[bytes, bytes]:
    """`os.environb` without its per-item cost. Not to be changed."""
    data: dict[bytes, bytes] | None = getattr(os.environ, "_data", None)
    if data is not None and sys.platform != "win32":
        return data
    return {os.fsencode(name): os.fsencode(value) for name, value in os.environ.items()}


def backend_name(backend: object) -> str:
    name = (os.environ.get("GOVERNOR_BACKEND") or "auto") if backend is None else backend
    if name not in BACKENDS:
        source = "GOVERNOR_BACKEND" if backend is None else "backend"
        raise SandboxPolicyError(f"{source} must be one of {', '.join(BACKENDS)}, not {name!r}.")
    return BACKENDS[BACKENDS.index(name)]


def own_rlimits() -> tuple[tuple[int, int], ...]:
    if sys.platform != "win32":
        return tuple(map(resource.getrlimit, _RLIMIT_KINDS))
    else:  # noqa: RET505 - mypy passes over another platform's code only in a branch
        return ()
