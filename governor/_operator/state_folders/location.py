"""Where a state folder is, and whose."""

from __future__ import annotations

import os
import pwd
from dataclasses import dataclass, field
from typing import NamedTuple

from governor._state.location import other_owner, state_dir

_NO_GROUP = 65534


class MountNamespace(NamedTuple):
    """A process through whose mount tree a folder is reached, such as one of a service with a private /var/tmp."""

    started_ticks: int
    pid: int


@dataclass(frozen=True)
class StateLocation:
    uid: int
    user: str
    path: str  # This is the path as the user's processes see it.
    key: str  # The key stays the same while the folder does, so a cursor into its history can be saved under it.
    groups: list[int] = field(compare=False)  # The primary group comes first.
    view: MountNamespace | None = None

    @property
    def has_history(self) -> bool:
        """False if the folder could not be created. Its live runs are then only in the spare folder in /dev/shm."""
        return not self.key.startswith("missing ")


def account(uid: int) -> tuple[str, list[int]]:
    """Return a user's name and groups. A user that the host doesn't know is named by its uid."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return _dynamic_name(uid) or str(uid), [_NO_GROUP]
    return entry.pw_name, [entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)]


def _dynamic_name(uid: int) -> str:
    """The name of a DynamicUser=, which a host without nss-systemd can't look up."""
    try:
        with open(f"/run/systemd/dynamic-uid/{uid}") as lock:
            return lock.readline().strip()
    except OSError:
        return ""


def pointed_at() -> StateLocation | None:
    """Return the state folder that root's environment variables name, if it belongs to another user."""
    if (uid := other_owner()) is None:
        return None
    user, groups = account(uid)
    return StateLocation(uid, user, state_dir(), state_dir(), groups)
