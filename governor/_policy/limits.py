"""The numeric limits of a policy: their names and ranges. Keepers check live changes by the same rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from governor._policy.quantities import parse_rate, parse_size, parse_time
from governor._text.names import quoted
from governor.errors import SandboxPolicyError

Limits = Mapping[str, Any]  # By field name. A change makes a new mapping.
Ceiling = dict[str, Any]  # A pool's name, memory_bytes, nproc and cpu_cores.
PoolCgroup = tuple[str, str]  # A backend, and the folder of the cgroup that it has made for a pool.

_MOST_BYTES = 1 << 62
_MOST_SECONDS = 10**9
_MOST_TASKS = 4_000_000  # the kernel refuses a pids.max above 2**22

# name: (least, most, whole numbers only)
RANGES: dict[str, tuple[float, float, bool]] = {
    "cpu_seconds": (1, _MOST_SECONDS, False),
    "memory_bytes": (1, _MOST_BYTES, True),
    "fsize_bytes": (1, _MOST_BYTES, True),
    "nproc": (1, _MOST_TASKS, True),
    "nofile": (1, 1 << 30, True),
    "core_size": (0, _MOST_BYTES, True),
    "wall_seconds": (0.001, _MOST_SECONDS, False),
    "cpu_cores": (0.01, 100_000, False),  # the smallest cpu.max quota is 1 ms, of a 100 ms period
    "swap_bytes": (0, _MOST_BYTES, True),
    "address_space_bytes": (1, _MOST_BYTES, True),
    "write_bytes": (1, _MOST_BYTES, True),
    "tmp_bytes": (1, _MOST_BYTES, True),
    "output_bytes": (1, _MOST_BYTES, True),
    "grace_seconds": (0, _MOST_SECONDS, False),
    "stack_bytes": (1, _MOST_BYTES, True),
    "memory_reserved_bytes": (1, _MOST_BYTES, True),
    "read_bytes_per_s": (2, _MOST_BYTES, True),  # io.max takes no less
    "write_bytes_per_s": (2, _MOST_BYTES, True),
}
PLENTY_OF_FILES = 65_536  # A nofile that means "enough", so a lower hard limit is no cause for a warning.
CGROUP_LIMITS = ("memory_bytes", "swap_bytes", "nproc", "cpu_cores")
BUDGETS = ("cpu_seconds", "wall_seconds", "write_bytes", "output_bytes", "grace_seconds")
CHANGEABLE = (*CGROUP_LIMITS, "memory_reserved_bytes", "cpu_seconds", "wall_seconds", "write_bytes", "grace_seconds")
RATES = ("read_bytes_per_s", "write_bytes_per_s")
WHOLE_BOX = ("memory_reserved_bytes", *RATES)  # One command in a sandbox can't have these to itself.
PRIORITIES = ("low", "normal", "high")
# For each priority, how much later than its arrival a waiter's turn is. So none is passed over for longer than this.
PASSED_OVER_S = (60.0, 30.0, 0.0)
SIZES = tuple(name for name in RANGES if name.endswith(("_bytes", "_size", "_bytes_per_s")))
TIMES = tuple(name for name in RANGES if name.endswith("_seconds"))
NO_LIMIT = ("none", "unlimited")
# What a run inherits from its caller, at the time of the call, unless the policy says otherwise.
RLIMIT_NAMES = tuple(
    f"RLIMIT_{name}"
    for name in ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "MSGQUEUE", "NOFILE", "NPROC", "SIGPENDING", "STACK")
)
SYSCALL_GROUPS = ("keyring", "bpf", "userfaultfd", "io_uring", "perf", "ptrace", "user_namespaces")
USUALLY_DENIED = SYSCALL_GROUPS[:3]
_NEVER_NONE = ("core_size", "grace_seconds")


def checked_number(name: str, value: object, least: float, most: float, whole: bool) -> float:
    kind = "a whole number" if whole else "a number"
    if isinstance(value, float):
        number = float(value)
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        number = value.__index__()
    else:
        given = "none" if value is None else f"the {type(value).__name__} {quoted(value)}"
        raise SandboxPolicyError(f"{name} must be {kind}, not {given}.")
    if not least <= number <= most:  # NaN fails this too
        bound = f"at most {most:,}" if number > most else f"at least {least}"
        raise SandboxPolicyError(f"{name} must be {bound}, not {quoted(value)}.")
    if whole and number != int(number):
        raise SandboxPolicyError(f"{name} must be {kind}, not {quoted(value)}.")
    return int(number) if whole else number


def checked(name: str, value: object) -> Any:
    """The value as it is stored, or SandboxPolicyError. A size or a time may be text, such as `1G` or `10m`."""
    if isinstance(value, str) and name in SIZES + TIMES:
        value = _from_text(name, value)
    if value is None and name not in _NEVER_NONE:
        return None
    try:
        return checked_number(name, value, *RANGES[name])
    except SandboxPolicyError as error:
        meaning = "all of memory_bytes" if name == "memory_reserved_bytes" else "no limit"
        raise SandboxPolicyError(f"{error}{'' if name in _NEVER_NONE else f' None means {meaning}.'}") from None


def _from_text(name: str, text: str) -> float | None:
    if text.strip().lower() in NO_LIMIT:
        return None
    try:
        return (parse_rate if name in RATES else parse_size if name in SIZES else parse_time)(text)
    except SandboxPolicyError as error:
        raise SandboxPolicyError(f"{name}: {error}") from None


def with_changes(fields: Limits, changes: Limits) -> Limits:
    """The limits among the fields that are set after these changes."""
    changed = {**fields, **changes}
    return {name: changed[name] for name in RANGES if changed.get(name) is not None}


def in_force(fields: Limits) -> dict[str, Any]:
    """The limits among a policy's fields that are set. Swap and a reservation mean nothing without `memory_bytes`."""
    idle = () if fields.get("memory_bytes") else ("swap_bytes", "memory_reserved_bytes")
    return {name: fields[name] for name in RANGES if fields.get(name) is not None and name not in idle}


def reservation(fields: Limits) -> int:
    """The memory that a pool promises a box with these limits."""
    ceiling: int = fields.get("memory_bytes") or 0
    return min(fields.get("memory_reserved_bytes") or ceiling, ceiling)


def check_below(changes: Limits, sandboxes: Limits) -> None:
    """For one command in a sandbox, a budget may be anything, but a ceiling or an rlimit can only be lowered."""
    for name, value in changes.items():
        if name not in BUDGETS and name in sandboxes and (value is None or value > sandboxes[name]):
            how = "Change that with the sandbox's update()" if name in CHANGEABLE else "Raise that in the policy"
            raise SandboxPolicyError(
                f"{name} of one command can't be above its sandbox's, which is {sandboxes[name]:,}. {how}."
            )
