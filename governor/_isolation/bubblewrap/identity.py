"""Who the agent is in the sandbox.

bwrap always sets up as the caller, since only root may be able to reach what root binds. With `as_owner` and an owner
who is root, a user namespace then shows root as an ordinary user. For any other owner, the real ids change afterwards.
"""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

from governor._isolation.bubblewrap.mounts import parents_of
from governor._isolation.bubblewrap.view import View
from governor._isolation.host import Host
from governor._isolation.owner import name_of, owner_of
from governor._linux.files import read
from governor._protocol.specs import Policy

_ORDINARY_ID = 1000


class Identity(NamedTuple):
    uid: int  # As the agent sees it.
    gid: int
    switch_to: tuple[int, int] | None = None  # The real ids, where they aren't the caller's.
    is_disguised: bool = False
    why_not: str | None = None  # A warning, if `as_owner` can't be had.

    @property
    def name(self) -> str:
        return "agent" if self.is_disguised else name_of(self.uid)


def identity_in(view: View, policy: Policy, host: Host) -> Identity:
    owner = owner_of(policy.writable) if policy.as_owner else None
    if not owner:
        return Identity(host.uid, host.gid)
    if owner[0] != 0:
        return Identity(*owner, switch_to=owner)
    if obstacle := _obstacle_to_a_user_namespace(view):
        why_not = f"as_owner leaves commands as root, since {obstacle}. Bind a user's folder first in bind_rw."
        return Identity(host.uid, host.gid, why_not=why_not)
    return Identity(_ORDINARY_ID, _ORDINARY_ID, is_disguised=True)


def _obstacle_to_a_user_namespace(view: View) -> str | None:
    if read("/proc/sys/user/max_user_namespaces") == b"0\n":
        return "user namespaces are off"
    sources = (source for point, (_, source) in view.mounts.table.items() if source and point not in view.settings)
    for folder in {parent for source in sources for parent in parents_of(source)}:
        try:
            status = os.stat(folder)
        except FileNotFoundError:  # It is the box's private folder, which root makes once the plan has passed.
            continue
        may_enter = stat.S_IXGRP if status.st_gid == os.getgid() else stat.S_IXOTH
        if status.st_uid != 0 and not status.st_mode & may_enter:  # In there, root has no power over others' files.
            return f"a bind lies in {folder}, which only its owner may enter"
    return None
