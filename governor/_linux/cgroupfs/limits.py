"""A policy's limits as the files of the memory, pids and cpu controllers."""

from __future__ import annotations

import os
from typing import Any

from governor._linux.cgroupfs.group import Group
from governor._policy.limits import Limits

CONTROLLER_OF = {"memory_bytes": "memory", "swap_bytes": "memory", "nproc": "pids", "cpu_cores": "cpu"}
CONTROLLER_OF |= {"priority": "cpu", "read_bytes_per_s": "io", "write_bytes_per_s": "io"}
_FILES = {"memory_bytes": "memory.max", "swap_bytes": "memory.swap.max", "nproc": "pids.max", "cpu_cores": "cpu.max"}
_PERIOD_US = 100_000
# The kernel rounds memory down to pages, and systemd a CPU quota down to whole percents when it reloads.
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_ROUNDING = {"memory_bytes": _PAGE_BYTES, "swap_bytes": _PAGE_BYTES, "nproc": 1, "cpu_cores": 0.01}


def for_kernel(limits: Limits, helpers: int = 0) -> dict[str, Any]:
    """The four values that a cgroup carries for these limits."""
    memory_bytes, nproc = limits.get("memory_bytes"), limits.get("nproc")
    return {
        "memory_bytes": memory_bytes,
        "swap_bytes": None if memory_bytes is None else limits.get("swap_bytes"),
        "nproc": None if nproc is None else nproc + helpers,
        "cpu_cores": limits.get("cpu_cores"),
    }


def write(group: Group, values: Limits) -> None:
    """Write the limits to the cgroup. A file that the host lacks is skipped, which shows when they are read back."""
    for name, value in values.items():
        if value is None:
            text = b"max"
        else:
            text = b"%d %d" % (round(value * _PERIOD_US), _PERIOD_US) if name == "cpu_cores" else b"%d" % value
        try:
            group.write(_FILES[name], text)
        except FileNotFoundError:
            pass


def read(group: Group, name: str) -> float | None:
    """Read one limit from the cgroup. Return None if there is no limit, or no such file."""
    if name != "cpu_cores":
        return group.number(_FILES[name])
    quota, period = (group.read("cpu.max") or b"max 1").split()
    return None if quota == b"max" else int(quota) / int(period)


def matches(name: str, found: float | None, wanted: float | None) -> bool:
    if found is None or wanted is None:
        return found is wanted
    return abs(found - wanted) < _ROUNDING[name]
