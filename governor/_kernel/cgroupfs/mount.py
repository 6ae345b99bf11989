"""Where the cgroup-v2 tree is mounted, and where a process is in it."""

from __future__ import annotations

import os

from governor._kernel.files import read


class Mount:
    def __init__(self, point: str, root: str, options: list[str]) -> None:
        self.point = point
        self._root = root.rstrip("/")
        self.options = options

    def folder_of(self, pid: int | str) -> str | None:
        """None if the process is gone, or outside the part of the tree that is mounted."""
        for line in os.fsdecode(read(f"/proc/{pid}/cgroup") or b"").splitlines():
            if line.startswith("0::") and (line[3:] + "/").startswith(self._root + "/") and "/../" not in line + "/":
                return (self.point + line[3 + len(self._root) :]).rstrip("/")
        return None

    def holds(self, folder: str) -> bool:
        return (folder + "/").startswith(self.point + "/")

    def counts_pids_at_limit(self, folder: str) -> bool:
        """See `cgroupfs.pids`. `folder` is any cgroup but the root that has the controller."""
        return "pids_localevents" not in self.options and os.path.exists(folder + "/pids.events.local")


def find_mount(holding: str | None = None) -> Mount | None:
    """The usual mount, or the one that holds a given folder."""
    mounts = {}
    for line in os.fsdecode(read("/proc/self/mountinfo") or b"").splitlines():
        where, _, what = line.partition(" - ")
        if what.startswith("cgroup2 "):
            root, point = (path.replace("\\040", " ") for path in where.split(" ")[3:5])
            mounts[point] = Mount(point, root, what.split(" ")[-1].split(","))  # a later one covers an earlier
    fitting = [mount for mount in mounts.values() if holding is None or mount.holds(holding)]
    return next((mount for mount in fitting if mount.point == "/sys/fs/cgroup"), fitting[0] if fitting else None)
