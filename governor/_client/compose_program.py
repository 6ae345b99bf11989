"""Finding Docker Compose, which the adapters need for a task that has a compose file."""

from __future__ import annotations

import shutil
import subprocess

from governor.errors import SandboxNotAvailable

_PATIENCE_S = 120
HOW_TO_GET_IT = (
    "Install it with `apt install docker-compose --no-install-recommends` on Debian 13, or with "
    "`conda install -c conda-forge docker-compose`. It needs no Docker daemon."
)


def find_compose() -> list[str]:
    """Return the words that start Compose, which is a plugin of `docker` or a program of its own."""
    for name, *more in (["docker", "compose"], ["docker-compose"]):
        path = shutil.which(name)
        if path and _is_recent([path, *more]):
            return [path, *more]
    raise SandboxNotAvailable(
        "A compose file needs `docker compose` or `docker-compose`, version 2 or later, and PATH has neither. "
        + HOW_TO_GET_IT
    )


def _is_recent(program: list[str]) -> bool:
    """Only version 1 is ruled out by name, because some builds of the later ones give their version as `dev`."""
    try:
        answer = subprocess.run(
            [*program, "version", "--short"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return answer.returncode == 0 and not answer.stdout.startswith(b"1.")
