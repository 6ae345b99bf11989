"""Changing the ceiling of a pool that is up, from a process that is not one of its keepers."""

from __future__ import annotations

import os

from governor._limits.cgroup import CgroupBackend
from governor._limits.in_cgroup import KernelBackend
from governor._limits.systemd import systemd_backend
from governor._linux.cgroupfs.group import Group
from governor._linux.cgroupfs.mount import find_mount
from governor._policy.limits import Ceiling, PoolCgroup
from governor.errors import SandboxNotAvailable


def put_ceiling(pool_cgroup: PoolCgroup, ceiling: Ceiling) -> dict[str, str]:
    """Put the ceiling on a pool's cgroup. Return the reason for each limit that the kernel can't enforce there."""
    kind, folder = pool_cgroup
    mount = find_mount(holding=folder)
    if mount is None:
        raise SandboxNotAvailable(f"{folder} is not a cgroup here. Run this where the pool's callers run.")
    backend: KernelBackend
    if kind == "systemd":
        backend = systemd_backend(mount)
    else:
        with Group(os.path.dirname(folder)) as root:
            backend = CgroupBackend(mount, root.path, root.controllers())
    try:
        backend.build_pool(ceiling)
    finally:
        backend.rest()
    limited = [field for field, value in ceiling.items() if field != "name" and value is not None]
    return {field: why for field in limited if (why := backend.unenforceable(field))}
