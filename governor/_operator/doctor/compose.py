"""Whether the Harbor and Inspect adapters can run a task that has a compose file."""

from __future__ import annotations

from governor._client.compose_program import find_compose
from governor._operator.doctor.finding import Finding, failed
from governor.errors import SandboxNotAvailable

_NAME = "compose"


def compose_finding() -> Finding:
    try:
        program = find_compose()
    except SandboxNotAvailable as error:
        return failed(_NAME, error)
    return Finding(_NAME, True, f"A Harbor or Inspect task's compose file is read by `{' '.join(program)}`.")
