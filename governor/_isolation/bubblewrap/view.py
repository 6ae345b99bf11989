"""What an isolated agent sees of the host's files."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Set

from governor._isolation.bubblewrap.mounts import (
    BINDS,
    COW,
    ON_DISK,
    TMPFS,
    WRITABLE,
    Mounts,
)
from governor._policy.binds import folder_to_bind, holds
from governor.errors import OutsideViewError


class View:
    """A policy's binds, with the system's public files beside them. Paths are the sandbox's unless said otherwise."""

    mounts: Mounts
    before_hiding: Mounts
    settings: Set[str]  # The system's files that are in view only because programs need them.
    hidden: Set[str]
    to_keep_hidden: Set[str]  # The host's paths at which a new file must be hidden too.
    protected: Collection[str]  # By `protect_git`.
    writable: Mapping[str, str]  # Each writable place, by its path on the host.
    tmpfs_bytes: int
    own_tmpfs_bytes: Mapping[str, int]  # The size of each tmpfs that has one of its own, by its point.
    is_root_read_only: bool
    has_system: bool
    has_image: bool  # The table then has a tmpfs at the root, whose place the image takes.

    @property
    def tmpfs_paths(self) -> list[str]:
        points = (point for point, (kind, _) in self.mounts.table.items() if kind == TMPFS)
        return [point for point in points if point != "/" or not self.has_image]

    def shows(self, path: str) -> bool:
        """Whether a file of the host's is at this path, which has no symlink among its folders."""
        return self.mounts.kind_at(path) in BINDS

    def is_private(self, path: str) -> bool:
        return self.mounts.kind_at(path) in (TMPFS, ON_DISK)

    def is_writable(self, path: str) -> bool:
        point = self.mounts.point_over(self.real(path))
        kind = self.mounts.table[point][0]
        is_read_only_root = point == "/" and kind == TMPFS and self.is_root_read_only
        return kind in (WRITABLE, COW, TMPFS, ON_DISK) and not is_read_only_root

    def real(self, path: str) -> str:
        return self.mounts.follow(path)[1]

    def on_host(self, path: str) -> str:
        """The host's path for one of the sandbox. A path that is out of view is given back as it is."""
        try:
            return self.mounts.host_path(self.real(path)) or path
        except OSError:  # A loop of symlinks, which whoever opens the path will find too.
            return path

    def hidden_part(self, path: str) -> str | None:
        """The first symlink or target on the way to this absolute path that the sandbox lacks."""
        links, real = self.mounts.follow(path)
        for link in links:
            if link not in self.mounts.links and not self.shows(link):
                return link
        return None if self.shows(real) else real

    def require(self, path: str, what: str, hint: str = "") -> None:
        if not (missing := self.hidden_part(path)):
            return
        if self.mounts.point_over(missing) in self.hidden:
            raise OutsideViewError(f"{what} {path} is hidden by the policy. Take it out of hide (--hide).")
        real = os.path.realpath(path)
        if (places := self.mounts.places_of(real)) and real not in places:  # Otherwise only a link to it is missing.
            raise OutsideViewError(f"{what} {path} is outside the sandbox's view. It is bound at {places[0]}.")
        # A folder that is a symlink comes along with what is bound through it; a program comes with its folder.
        to_bind = folder_to_bind(path if holds(missing, path) else missing)
        through = "" if holds(missing, path) else f" leads to {missing}, which"
        raise OutsideViewError(
            f"{what} {path}{through} is outside the sandbox's view. "
            f"Bind {to_bind} with bind_ro or bind_rw (--ro or --rw){hint}."
        )
