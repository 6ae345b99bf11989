"""What both kinds of isolation need to know of git: where a worktree's repository is, and the user's settings."""

from __future__ import annotations

import os
from collections.abc import Iterable

from governor._git.layout import linked_worktree
from governor._isolation.variables import home_of_user
from governor._protocol.specs import Policy

__all__ = ["git_files", "linked_worktree"]


def git_files(
    policy: Policy, env: dict[bytes, bytes], home_is_given: bool, folder: str, hidden: Iterable[str] = ()
) -> dict[str, bytes]:
    """Files to make in that folder of the sandbox. `env` is the caller's, before the view has changed it."""
    if not (policy.protect_git and policy.writable):
        return {}
    from governor._git.carried import carried_files

    home = os.fsdecode(env.get(b"HOME", b""))
    home = home if home.startswith("/") and not home_is_given else home_of_user()
    return carried_files(env, home, policy.writable, folder, hidden)
