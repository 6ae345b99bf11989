"""A policy's limits as setrlimit values."""

from __future__ import annotations

import itertools
import resource
import sys

from governor._linux.prlimit import prlimit
from governor._linux.spawn import RLIMIT_KINDS, Rlimits, own_rlimit
from governor._policy.limits import PLENTY_OF_FILES, Limits

EXACT = {
    "fsize_bytes": resource.RLIMIT_FSIZE,
    "nofile": resource.RLIMIT_NOFILE,
    "core_size": resource.RLIMIT_CORE,
    "stack_bytes": resource.RLIMIT_STACK,
}
if sys.platform != "darwin":  # macOS refuses any RLIMIT_AS that a program could run under.
    EXACT["address_space_bytes"] = resource.RLIMIT_AS


def clamped(which: int, value: float | None) -> int:
    """Return the value, capped at this process's hard limit, which only root may raise. None gives the hard limit."""
    hard = resource.getrlimit(which)[1]
    if value is None:
        return hard
    return int(value) if hard == resource.RLIM_INFINITY else min(int(value), hard)


def exact(limits: Limits) -> tuple[Rlimits, Limits]:
    """Return the rlimits that enforce a field exactly, and the new values of the fields that had to be lowered."""
    rlimits, lowered = {}, {}
    for name, which in EXACT.items():
        if limits.get(name) is not None:
            value = clamped(which, limits[name])
            rlimits[which] = (value, value)
            if value != limits[name]:
                lowered[name] = value
    return rlimits, lowered


def inherited(callers: tuple[tuple[int, int], ...]) -> Rlimits:
    """The caller's rlimits, as far as our own hard limits allow."""
    rlimits = {}
    for which, bounds in zip(RLIMIT_KINDS, callers, strict=True):
        if bounds[1] != own_rlimit(which)[1]:
            soft, hard = (clamped(which, None if bound == resource.RLIM_INFINITY else bound) for bound in bounds)
            bounds = (soft, hard)
        rlimits[which] = bounds
    return rlimits


def lowered_notes(limits: Limits, lowered: Limits) -> dict[str, str]:
    return {
        name: f"{name} is lowered to {value}, this process's hard limit. Have root raise that, to get more."
        for name, value in lowered.items()
        if (name, limits[name]) != ("nofile", PLENTY_OF_FILES)
    }


def backstop(which: int, value: float | None) -> Rlimits:
    """Return an rlimit that backs up a budget. Only the soft limit is set, so it can follow if the budget is raised."""
    return {which: (clamped(which, value), clamped(which, None))}


def cpu_backstop(cpu_seconds: float | None) -> Rlimits:
    """Return the RLIMIT_CPU that stops a process if the keeper is late.

    That rlimit counts each process separately, so it can only back up the budget of the whole tree.
    """
    return backstop(resource.RLIMIT_CPU, None if cpu_seconds is None else cpu_seconds + 1)


def apply_to(pids: list[int], backstops: Rlimits) -> None:
    """Change the backstop rlimits of live processes. A process that has lowered its own hard limit is left alone."""
    if sys.platform == "linux":
        for pid, (which, bounds) in itertools.product(pids, backstops.items()):
            try:
                if prlimit(pid, which)[1] == bounds[1]:
                    prlimit(pid, which, bounds)
            except OSError:
                pass
