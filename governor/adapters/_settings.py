"""Turning what a framework passes into a sandbox's arguments."""

from __future__ import annotations

import inspect
from typing import Any

from governor._policy.limits import checked
from governor._text.names import MOST_AGENT_CHARACTERS, quoted
from governor.config import load_config
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.sandbox import Sandbox


def policy_named(policy: SandboxPolicy | str) -> SandboxPolicy:
    """A framework's own settings are often text, so a profile's name will do for a policy."""
    if isinstance(policy, str):
        return load_config().profile(policy)
    if not isinstance(policy, SandboxPolicy):
        raise SandboxPolicyError(f"policy must be a SandboxPolicy or the name of a profile, not {quoted(policy)}.")
    return policy


def check_options(options: dict[str, Any]) -> None:
    """An adapter that opens its sandbox on first use must not keep a misspelt argument until then."""
    known = [name for name in inspect.signature(Sandbox).parameters if name != "policy"]
    for name in options:
        if name not in known:
            raise TypeError(f"A sandbox has no argument {name!r}. Beside its policy, it takes {', '.join(known)}.")


def with_agent(options: dict[str, Any], name: str) -> dict[str, Any]:
    """`name` is the framework's own for the task. The caller's `agent` wins."""
    return options if options.get("agent") is not None else options | {"agent": name[:MOST_AGENT_CHARACTERS]}


def within_wall_limit(timeout: float | None, wall_seconds: float | None) -> float | None:
    """A framework's timeout is often the model's choice, so it can only lower the policy's."""
    timeout_s: float | None = checked("wall_seconds", timeout)
    return min((limit for limit in (timeout_s, wall_seconds) if limit is not None), default=None)
