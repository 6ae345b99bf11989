"""How a cgroup shares the CPU, the disks and a crowded pool's memory with its siblings."""

from __future__ import annotations

import contextlib

from governor._linux.cgroupfs.group import Group
from governor._policy.limits import Limits

WEIGHTS = {"low": 10, "normal": 100, "high": 1000}
RATE_KEYS = {"read_bytes_per_s": "rbps", "write_bytes_per_s": "wbps"}


def write_weight(group: Group, priority: str) -> None:
    """Write the priority to each weight file. Which of them exist depends on the controllers and the I/O scheduler."""
    for name in ("cpu.weight", "io.weight", "io.bfq.weight"):
        _write(group, name, f"{WEIGHTS[priority]}")


def has_weight(group: Group, priority: str) -> bool:
    return group.number("cpu.weight") == WEIGHTS[priority]


def write_rates(group: Group, devices: tuple[str, ...], limits: Limits) -> None:
    rates = " ".join(f"{key}={limits[name]}" for name, key in RATE_KEYS.items() if name in limits)
    for device in devices if rates else ():
        _write(group, "io.max", f"{device} {rates}")


def has_rate(group: Group, devices: tuple[str, ...], name: str, rate: int) -> bool:
    lines = (line.split() for line in (group.read("io.max") or b"").decode().splitlines())
    limited = {words[0] for words in lines if f"{RATE_KEYS[name]}={rate}" in words}
    return bool(devices) and limited.issuperset(devices)


def write_protection(group: Group, size_bytes: int) -> None:
    """Set `memory.low`. When the parent is full, the kernel reclaims last from a cgroup that is within this size."""
    _write(group, "memory.low", f"{size_bytes}")


def _write(group: Group, name: str, text: str) -> None:
    with contextlib.suppress(OSError):  # A failed write shows when the value is read back.
        group.write(name, text.encode())
