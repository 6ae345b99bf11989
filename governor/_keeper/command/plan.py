"""The part of a command's plan that doesn't depend on the backend or the view: its rlimits, and what is watched."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Mapping
from typing import NamedTuple

from governor._limits import rlimits
from governor._linux import mark, procfs
from governor._linux.spawn import Rlimits
from governor._policy.limits import Limits, with_changes
from governor._policy.quantities import format_size
from governor._protocol.specs import StreamSpec
from governor.errors import SandboxPolicyError

CANNOT_COUNT_WRITES = "write_bytes needs /proc/PID/io, which this host lacks."
_AS_RLIMITS = ("fsize_bytes", "nofile", "core_size", "address_space_bytes", "stack_bytes")
_NOT_CAPTURED = "output_bytes bounds only what is captured. Leave stdout or stderr as PIPE."


class CommandPlan(NamedTuple):
    limits: Limits  # These are lowered to what the hard limits allow.
    rlimits: Rlimits
    enforced: Mapping[str, str]
    warnings: Mapping[str, str]  # The key is the field that each is about.


def plan_command(
    limits: Limits,
    callers_rlimits: tuple[tuple[int, int], ...],
    number: int,
    streams: StreamSpec | None = None,
    kill_on: tuple[str, ...] = (),
) -> CommandPlan:
    """`number` is the command's mark."""
    exact, lowered = rlimits.exact(limits)
    chosen = {**rlimits.inherited(callers_rlimits), **exact, **mark.as_rlimit(number)}
    if "cpu_seconds" in limits:
        chosen.update(rlimits.cpu_backstop(limits["cpu_seconds"]))
    enforced = {name: "rlimit" for name in _AS_RLIMITS if name in limits}
    gaps = {name: f"{name} has no effect on this system." for name in enforced if name not in rlimits.EXACT}
    if "write_bytes" in limits and not procfs.COUNTS_WRITES:
        gaps["write_bytes"] = CANNOT_COUNT_WRITES
    if streams and "output_bytes" in limits:
        if streams.captures:
            enforced["output_bytes"] = "watchdog"
        elif "output" in kill_on and not streams.has_output_pipe:
            gaps["output_bytes"] = _NOT_CAPTURED
    enforced.update(dict.fromkeys(gaps, "none"))
    return CommandPlan(with_changes(limits, lowered), chosen, enforced, gaps | rlimits.lowered_notes(limits, lowered))


def watched(limits: Limits) -> dict[str, str]:
    """Return the entries of `enforced` for the budgets that can be set and lifted while a command runs."""
    return {name: "watchdog" for name in ("wall_seconds", "write_bytes") if name in limits}


def check_logs(limits: Limits, files: dict[int, int]) -> dict[str, str]:
    """RLIMIT_FSIZE bounds where in a file a write may land, so a long log would end a command at its first line.

    `files` has the streams that are regular files. For stderr, where most commands never write, it gives a warning.
    """
    size_bytes = limits.get("fsize_bytes")
    if size_bytes is None:
        return {}
    for number, name in ((1, "stdout"), (2, "stderr")):
        if number in files and _next_write_offset(files[number]) >= size_bytes:
            why = (
                f"{name} is a file that is already past fsize_bytes ({format_size(size_bytes)}), "
                "so the command can't add to it. Use a new file or a pipe, or raise the limit."
            )
            if number == 1:
                raise SandboxPolicyError(why)
            return {name: why}
    return {}


def _next_write_offset(fd: int) -> int:
    appends = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
    return os.fstat(fd).st_size if appends else os.lseek(fd, 0, os.SEEK_CUR)
