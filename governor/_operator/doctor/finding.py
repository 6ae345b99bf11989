"""What a trial found, and how one is run."""

from __future__ import annotations

from dataclasses import dataclass

from governor.policy import SandboxPolicy
from governor.result import SandboxResult
from governor.run import run_sandboxed

DELEGATE = """As root, then log out and in again:
mkdir -p /etc/systemd/system/user@.service.d
printf '[Service]\\nDelegate=cpu io memory pids\\n' >/etc/systemd/system/user@.service.d/governor-delegate.conf
systemctl daemon-reload"""


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def try_out(
    argv: list[str], policy: SandboxPolicy, backend: str | None = None, cwd: str | None = None
) -> SandboxResult:
    return run_sandboxed(argv, policy, backend=backend, cwd=cwd, agent="governor doctor", keep_changes=False)


def failed(name: str, error: Exception) -> Finding:
    """Turn an error into a finding. Governor's messages give the cause in their first sentence, and then the fix."""
    cause, _, fix = str(error).removeprefix(f"The {name} backend is not available. ").partition(". ")
    if "controller" in cause and "manager" in cause:
        fix = DELEGATE
    return Finding(name, False, cause.rstrip(".") + ".", fix or None)
