"""What the caller's environment says."""

from __future__ import annotations

import os
import sys

from governor.errors import SandboxPolicyError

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
