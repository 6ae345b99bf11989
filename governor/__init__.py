"""Run AI agents inside kernel limits, and learn truthfully why each run ended."""

from typing import TYPE_CHECKING

# Each name is imported on its first use, so that a short command or a keeper doesn't pay for asyncio and the rest.
if TYPE_CHECKING:
    from governor.batch import run_batch
    from governor.build import build_image
    from governor.config import load_config
    from governor.errors import ApplyConflict, SandboxGone, SandboxKilled, SandboxNotAvailable, SandboxPolicyError
    from governor.network import AsyncNetwork, Network
    from governor.policy import SANDBOX_DEFAULT, SANDBOX_OFF, SANDBOX_STRICT, SANDBOX_WORKSPACE, SandboxPolicy
    from governor.pool import Pool
    from governor.process import SandboxedProcess
    from governor.process_async import AsyncSandboxedProcess
    from governor.result import BudgetWarning, Change, Denial, Denied, Held, LimitHit, Outcome, SandboxResult, Usage
    from governor.run import run_sandboxed
    from governor.run_async import run_sandboxed_async
    from governor.sandbox import Sandbox
    from governor.sandbox_async import AsyncSandbox
    from governor.shell import AsyncShell, Shell
    from governor.snapshot import Snapshot, undo
    from governor.standalone import apply_rlimits_in_child, detect_isolation_tools, wrap_with_bubblewrap

__all__ = [
    "SANDBOX_DEFAULT",
    "SANDBOX_OFF",
    "SANDBOX_STRICT",
    "SANDBOX_WORKSPACE",
    "ApplyConflict",
    "AsyncNetwork",
    "AsyncSandbox",
    "AsyncSandboxedProcess",
    "AsyncShell",
    "BudgetWarning",
    "Change",
    "Denial",
    "Denied",
    "Held",
    "LimitHit",
    "Network",
    "Outcome",
    "Pool",
    "Sandbox",
    "SandboxGone",
    "SandboxKilled",
    "SandboxNotAvailable",
    "SandboxPolicy",
    "SandboxPolicyError",
    "SandboxResult",
    "SandboxedProcess",
    "Shell",
    "Snapshot",
    "Usage",
    "apply_rlimits_in_child",
    "build_image",
    "detect_isolation_tools",
    "load_config",
    "run_batch",
    "run_sandboxed",
    "run_sandboxed_async",
    "undo",
    "wrap_with_bubblewrap",
]

_MODULES = {
    "batch": ("run_batch",),
    "build": ("build_image",),
    "config": ("load_config",),
    "errors": ("ApplyConflict", "SandboxGone", "SandboxKilled", "SandboxNotAvailable", "SandboxPolicyError"),
    "network": ("AsyncNetwork", "Network"),
    "policy": ("SANDBOX_DEFAULT", "SANDBOX_OFF", "SANDBOX_STRICT", "SANDBOX_WORKSPACE", "SandboxPolicy"),
    "pool": ("Pool",),
    "process": ("SandboxedProcess",),
    "process_async": ("AsyncSandboxedProcess",),
    "result": ("BudgetWarning", "Change", "Denial", "Denied", "Held", "LimitHit", "Outcome", "SandboxResult", "Usage"),
    "run": ("run_sandboxed",),
    "run_async": ("run_sandboxed_async",),
    "sandbox": ("Sandbox",),
    "sandbox_async": ("AsyncSandbox",),
    "shell": ("AsyncShell", "Shell"),
    "snapshot": ("Snapshot", "undo"),
    "standalone": ("apply_rlimits_in_child", "detect_isolation_tools", "wrap_with_bubblewrap"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                value = globals()[name] = getattr(__import__(f"governor.{module}", fromlist=[name]), name)
                return value
        raise AttributeError(f"module 'governor' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
