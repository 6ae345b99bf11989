"""What a plan depends on besides the policy and the host's files."""

from __future__ import annotations

from typing import NamedTuple

from governor._isolation.bubblewrap.abilities import Abilities


class Host(NamedTuple):
    uid: int
    gid: int
    name: str
    machine: str  # As `uname -m` prints it.
    bwrap: Abilities | None = None  # Set if bubblewrap is to be used.
    landlock_abi: int | None = None  # Set if Landlock is.
    obstacle: str | None = None  # Why bubblewrap is not, though the policy preferred it.


class BoxPaths(NamedTuple):
    """The paths on the host that the keeper has set aside for one box."""

    scratch: str | None = None  # A folder that holds `home`, `var-tmp` and `work`.
    cgroup: str | None = None  # It carries the limits.
    own_cgroup: str | None = None  # The deepest cgroup that is the same for all of the box's commands.
    home: str | None = None  # The lasting folder that the policy's `home` names.
