"""The limits of the cgroup that this process is in: a container's, a service's or a slice's. It only reads.

Cgroup v1 is read too, since many containers that lend Governor no cgroup still have it.
"""

from __future__ import annotations

import os

from governor._linux.files import field, read
from governor._linux.mountinfo import mounts

_NO_V1_LIMIT = 1 << 62  # Cgroup v1 spells "no limit" as a number near 2**63.


class Gauge:
    """One cgroup's use of one resource, beside its limit. Each figure is None where the kernel gives none."""

    resource: str  # This is `memory` or `pids`, as in a hit.
    limit_file: str
    least_margin: int
    most_margin: int

    def __init__(self, folder: str, path: str = "") -> None:
        self.folder = folder
        self._path = path  # This is the path as /proc/PID/cgroup spells it.

    def holds(self, pid: int) -> bool:
        return _path_of(pid, self.resource)[0].startswith(self._path + "/")

    def limit(self) -> int | None:
        return self._number(self.limit_file)

    def used(self) -> int | None:
        raise NotImplementedError

    def times_enforced(self) -> int:
        """Return the number of OOM kills or refused forks so far."""
        raise NotImplementedError

    def margin(self, limit: int) -> int:
        """Return how much of the limit runs must leave free, so that their caller has room to grow."""
        return min(max(limit // 8, self.least_margin), self.most_margin)

    def _number(self, name: str) -> int | None:
        text = (read(f"{self.folder}/{name}") or b"").strip()
        return int(text) if text.isdigit() and int(text) < _NO_V1_LIMIT else None


class ContainerMemory(Gauge):
    resource, limit_file = "memory", "memory.max"
    least_margin, most_margin = 16 << 20, 256 << 20
    shared_bytes = 0  # This much of the last `used` was in tmpfs files and shared memory.

    def used(self) -> int | None:
        """Return the memory in use, less the caches that the kernel would drop before it killed anything."""
        stat, current = read(self.folder + "/memory.stat"), self._number("memory.current")
        if stat is None or current is None:
            return None
        self.shared_bytes = field(stat, b"shmem ") or 0
        caches = sum(field(stat, key) or 0 for key in (b"active_file ", b"inactive_file ", b"slab_reclaimable "))
        return max(0, current - caches)

    def times_enforced(self) -> int:
        return field(read(self.folder + "/memory.events.local"), b"oom ") or 0


class MemoryV1(ContainerMemory):
    limit_file = "memory.limit_in_bytes"

    def used(self) -> int | None:
        """The kernel's own memory is left out, because cgroup v1 doesn't say how much of that is cache."""
        stat = read(self.folder + "/memory.stat")
        anonymous, self.shared_bytes = field(stat, b"total_rss "), field(stat, b"total_shmem ") or 0
        return None if anonymous is None else anonymous + self.shared_bytes

    def times_enforced(self) -> int:
        return field(read(self.folder + "/memory.oom_control"), b"oom_kill ") or 0


class Tasks(Gauge):
    resource, limit_file = "pids", "pids.max"
    least_margin, most_margin = 4, 64

    def used(self) -> int | None:
        return self._number("pids.current")

    def times_enforced(self) -> int:
        return field(read(self.folder + "/pids.events"), b"max ") or 0


def limits_over(runs_folder: str | None = None) -> tuple[Gauge, ...]:
    """Return gauges for the smallest memory limit and the smallest task limit that this process is under.

    With `runs_folder`, only the limits that also cover that cgroup are considered.
    """
    found = []
    for gauges in (own_gauges("memory"), own_gauges("pids")):
        limited = [
            (limit, gauge)
            for gauge in gauges
            if (runs_folder is None or (runs_folder + "/").startswith(gauge.folder + "/"))
            # systemd limits each user's slice to a third of the host's tasks. That is not a container's limit.
            and not (gauge.resource == "pids" and gauge.folder.endswith(".slice"))
            and (limit := gauge.limit()) is not None
        ]
        if limited:
            found.append(min(limited, key=lambda each: each[0])[1])
    return tuple(found)


def own_gauges(controller: str) -> list[Gauge]:
    """Return a gauge for this process's cgroup, and one for each of its ancestors that is mounted."""
    path, is_v1 = _path_of("self", controller)
    kind = Tasks if controller == "pids" else MemoryV1 if is_v1 else ContainerMemory
    for root, point in _mounts(controller if is_v1 else None):
        if path.startswith(root + "/"):
            parts = path[len(root) :].split("/")
            below = ("/".join(parts[:count]) for count in range(len(parts) - 1, 0, -1))
            return [kind(point + each, root + each) for each in below]
    return []


def _path_of(pid: int | str, controller: str) -> tuple[str, bool]:
    """Return the path of a process's cgroup, and whether the controller is on cgroup v1.

    The path ends in a slash. It is empty if the cgroup is outside this process's cgroup namespace.
    """
    paths = {}
    for line in os.fsdecode(read(f"/proc/{pid}/cgroup") or b"").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(controllers.split(","), path.rstrip("/") + "/"))
    path = paths.get(controller) or paths.get("", "")
    return "" if "/../" in path else path, controller in paths


def _mounts(v1_controller: str | None) -> list[tuple[str, str]]:
    """The root and the mount point of each mount of one hierarchy. A later one covers an earlier at the same point."""
    kind = "cgroup" if v1_controller else "cgroup2"
    fitting = [one for one in mounts() if one.kind == kind and (not v1_controller or v1_controller in one.options)]
    roots = {one.point: one.root.rstrip("/") for one in fitting}
    return [(root, point) for point, root in roots.items()]
