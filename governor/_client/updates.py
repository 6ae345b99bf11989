"""Checking the arguments of `update`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from governor._policy.hosts import OPENINGS
from governor._policy.limits import CHANGEABLE, checked
from governor.errors import SandboxPolicyError


def checked_update(changes: Mapping[str, Any]) -> dict[str, Any]:
    from governor.policy import SANDBOX_STRICT  # It is slow to import, and `governor exec` has no other use for it.

    for name in changes:
        if name not in (*CHANGEABLE, *OPENINGS):
            known = ", ".join((*CHANGEABLE, *OPENINGS))
            raise SandboxPolicyError(f"{name} can't be changed in a live run. These can: {known}.")
    update = {}
    for name, value in changes.items():
        if name in OPENINGS:
            update[name] = getattr(SANDBOX_STRICT.replace(**{name: value}), name)
        else:
            update[name] = checked(name, value)
    return update
