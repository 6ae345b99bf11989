"""Choosing a backend. Only `auto` falls back to another: a backend that was asked for by name never does."""

from __future__ import annotations

import os
import sys

from governor._limits.base import Backend
from governor._limits.portable import PortableBackend
from governor._linux.cgroupfs.mount import Mount
from governor._linux.container import limits_over
from governor._linux.files import read
from governor._linux.mark import inside_a_run
from governor._policy.limits import PoolCgroup
from governor.errors import SandboxNotAvailable


def choose(wanted: str, caller_pid: int) -> Backend:
    if wanted == "portable":
        return _portable("It was asked for by name.")
    if inside_a_run():
        if wanted != "auto":
            raise SandboxNotAvailable(
                f"This process is itself a governed run, and a run on the {wanted} backend would escape its limits. "
                "Use the auto or the portable backend."
            )
        return _portable("This process is itself a governed run, and what it starts must stay inside its limits.")
    try:
        return _kernel_backend(wanted, caller_pid)
    except _NoneLeft as error:
        if wanted != "auto":
            raise SandboxNotAvailable(f"The {wanted} backend is not available. {error}") from None
        backend = _portable(str(error))
        backend.is_fallback = True
        return backend


def remove_pool(pool_cgroup: PoolCgroup) -> None:
    from governor._limits import cgroup, systemd

    (systemd if pool_cgroup[0] == "systemd" else cgroup).remove_pool(pool_cgroup[1])


class _NoneLeft(Exception):
    """The host, not the caller's settings, rules out the kernel backends."""


def _portable(reason: str) -> Backend:
    backend = PortableBackend()
    backend.reason = reason
    # Inside a run, the enclosing limit is the outer run's, and reaching it must stay the outer run's verdict.
    if not inside_a_run():
        backend.container = limits_over()
    return backend


def _kernel_backend(wanted: str, caller_pid: int) -> Backend:
    root_is_named = wanted != "systemd" and bool(os.environ.get("GOVERNOR_CGROUP_ROOT"))
    mount = _usable_mount()
    from governor._limits.delegation import LacksControllers, delegated_backend

    causes = []
    if wanted != "systemd":
        try:
            return delegated_backend(mount, caller_pid, needs_both=wanted == "auto")
        except SandboxNotAvailable as error:
            if root_is_named and not isinstance(error, LacksControllers):
                raise
            causes.append(str(error))
    if wanted != "cgroup":
        from governor._limits.systemd import systemd_backend

        try:
            return systemd_backend(mount)
        except SandboxNotAvailable as error:
            causes.insert(0, str(error))
    raise _NoneLeft(" ".join(causes))


def _usable_mount() -> Mount:
    if sys.platform != "linux":
        raise _NoneLeft("Only Linux has cgroups.")
    from governor._linux.cgroupfs.mount import find_mount

    mount = find_mount()
    controllers = (mount and read(mount.point + "/cgroup.controllers")) or b""
    if mount and (b"memory" in controllers or b"pids" in controllers):
        return mount
    if b":memory:" in (read("/proc/self/cgroup") or b""):
        raise _NoneLeft(
            "This host keeps its controllers on cgroup v1. "
            "Boot it with systemd.unified_cgroup_hierarchy=1 on the kernel's command line."
        )
    raise _NoneLeft(
        "No cgroup-v2 tree with the memory and pids controllers is mounted. "
        "In a container, ask for a private, writable one."
    )
