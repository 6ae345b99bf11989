"""Where the cgroup-v2 tree is mounted, and where a process is in it."""

from __future__ import annotations

import os

from governor._linux.files import read
from governor._linux.mountinfo import mounts


class Mount:
    def __init__(self, point: str, root: str, options: list[str]) -> None:
        self.point = point
        self._root = root.rstrip("/")
        self.options = options

    def folder_of(self, pid: int | str) -> str | None:
        """Return a process's cgroup folder, or None if it is gone or outside the part of the tree that is mounted."""
        for line in os.fsdecode(read(f"/proc/{pid}/cgroup") or b"").splitlines():
            if line.startswith("0::") and (line[3:] + "/").startswith(self._root + "/") and "/../" not in line + "/":
                return (self.point + line[3 + len(self._root) :]).rstrip("/")
        return None

    def holds(self, folder: str) -> bool:
        return (folder + "/").startswith(self.point + "/")

    def counts_pids_at_limit(self, folder: str) -> bool:
        """Whether a refused fork is counted in the cgroup whose limit refused it. See `cgroupfs.pids`.

        `folder` may be any cgroup that has the pids controller, except the root.
        """
        return "pids_localevents" not in self.options and os.path.exists(folder + "/pids.events.local")


def find_mount(holding: str | None = None) -> Mount | None:
    """The usual mount, or the one that holds a given folder."""
    by_point = {one.point: Mount(one.point, one.root, list(one.options)) for one in mounts() if one.kind == "cgroup2"}
    fitting = [mount for mount in by_point.values() if holding is None or mount.holds(holding)]
    return next((mount for mount in fitting if mount.point == "/sys/fs/cgroup"), fitting[0] if fitting else None)
