"""Where a state folder is, and whose."""

from __future__ import annotations

import os
import pwd
from dataclasses import dataclass, field
from typing import NamedTuple

from governor._state.folder import other_owner, state_dir

_NO_GROUP = 65534


class View(NamedTuple):
    """A process through whose mount tree a folder is reached, such as one of a service with a private /var/tmp."""

    started_ticks: int
    pid: int


@dataclass(frozen=True)
class Site:
    uid: int
    user: str
    path: str  # as that user's processes see it
    key: str  # the same for as long as it is the same folder, so that a place in its history can be kept
    groups: list[int] = field(compare=False)  # the primary one first
    view: View | None = None

    @property
    def has_history(self) -> bool:
        """False where the folder could not be made, and live runs are on the spare shelf alone."""
        return not self.key.startswith("missing ")


def account(uid: int) -> tuple[str, list[int]]:
    """A user's name and groups. One that the host doesn't know goes by its number."""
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


def pointed_at() -> Site | None:
    """For root: the state folder that its variables name, if that is another user's."""
    if (uid := other_owner()) is None:
        return None
    user, groups = account(uid)
    return Site(uid, user, state_dir(), state_dir(), groups)
