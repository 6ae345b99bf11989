"""How much this host has, or the container that the batch is in."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from governor._linux.mountinfo import mounts


@dataclass(frozen=True)
class Capacity:
    cpu_cores: float
    memory_bytes: int
    tasks: int | None


def measure() -> Capacity:
    """Return the smallest of the hardware's size and the limits of this process's cgroups, whatever is free now."""
    cores: list[float] = [os.cpu_count() or 1]
    memory_bytes = [psutil.virtual_memory().total]
    tasks: list[int] = []
    if sys.platform == "linux":
        cores.append(len(os.sched_getaffinity(0)))
        tasks += _numbers(Path("/proc/sys/kernel"), "pid_max", "threads-max")
        for folder in _own_cgroups():
            memory_bytes += _numbers(folder, "memory.max", "memory.limit_in_bytes")
            tasks += _numbers(folder, "pids.max")
            rate_us = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            if len(rate_us) == 2:  # With no quota, only the period is a number.
                cores.append(rate_us[0] / rate_us[1])
    return Capacity(min(cores), min(memory_bytes), min(tasks, default=None))


def _own_cgroups() -> Iterator[Path]:
    """This process's cgroups, v1 and v2, and each of their ancestors that is mounted."""
    paths: dict[str, PurePosixPath] = {}
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for root, point, kind, options, *_ in mounts():
        for controller in {"cgroup2": ("",), "cgroup": options}.get(kind, ()):
            if controller in paths and paths[controller].is_relative_to(root):
                inside = paths[controller].relative_to(root)
                yield from (Path(point, folder) for folder in (inside, *inside.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in these files. `max` and -1 stand for no limit, and are left out."""
    return [int(word) for name in names for word in _text(folder / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
