"""What a caller needs to know about isolation. It runs on every system."""

from __future__ import annotations

import sys

from governor.errors import SandboxNotAvailable
from governor.policy import SandboxPolicy


def is_isolated(policy: SandboxPolicy) -> bool:
    return policy.use_bubblewrap or policy.use_landlock


def bwrap_for(policy: SandboxPolicy) -> str | None:
    """bwrap is looked up on the caller's PATH at the time of the call. Raises if the policy can't do without it."""
    if not policy.use_bubblewrap:
        return None
    from governor._isolation.bubblewrap.diagnosis import find_bwrap

    try:
        return find_bwrap()
    except SandboxNotAvailable:
        if policy.use_landlock and sys.platform == "linux":
            return None
        raise
