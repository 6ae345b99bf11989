"""A sandbox's limits, folders and network, in words for a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from governor._policy.binds import SYSTEM_BINDS
from governor._policy.quantities import format_size, format_time
from governor.policy import SandboxPolicy, reachable_hosts, writable_binds

_Wording = dict[str, tuple[Callable[[Any], str], str]]
_CEILINGS: _Wording = {
    "memory_bytes": (format_size, "{} of memory"),
    "nproc": (str, "{} processes and threads"),
    "tmp_bytes": (format_size, "{} in /tmp"),
}
_BUDGETS: _Wording = {
    "wall_seconds": (format_time, "{} of running time"),
    "cpu_seconds": (format_time, "{} of CPU time"),
    "write_bytes": (format_size, "{} written to disk"),
    "fsize_bytes": (format_size, "{} in any one file"),
}


def limits(policy: SandboxPolicy) -> str:
    cores = [] if policy.cpu_cores is None else [f"at most {policy.cpu_cores:g} CPU cores"]
    whole = ", ".join([*_listed(policy, _CEILINGS), *cores]) or "none"
    each = ", ".join(_listed(policy, _BUDGETS)) or "none"
    return f"Limits for the whole sandbox: {whole}. For each command: {each}."


def _listed(policy: SandboxPolicy, wording: _Wording) -> list[str]:
    return [
        phrase.format(spell(value))
        for name, (spell, phrase) in wording.items()
        if (value := getattr(policy, name)) is not None
    ]


def files(policy: SandboxPolicy, isolation: str, workdir: str) -> str:
    start = f"The starting folder is {workdir}."
    if isolation == "none":
        return f"{start} Files are not isolated: whatever the user can write is writable."
    inside = dict(policy.bind_at)
    lasting = [inside.get(path, path) for path in writable_binds(policy)]
    temporary = ["$HOME", "$TMPDIR"] if isolation == "landlock" else ["$HOME", "/tmp", "/var/tmp"]
    if policy.image:
        temporary = [f"everything else, which is the image {policy.image}"]
    elif not lasting:
        temporary.insert(0, "the starting folder")
    kept = f" Writable, and kept: {', '.join(lasting)}." if lasting else ""
    readable = (
        ", ".join(inside.get(path, path) for path in policy.bind_ro if not (policy.image and path in SYSTEM_BINDS))
        or "nothing"
    )
    return f"{start}{kept} Writable, and removed at the end: {', '.join(temporary)}. Read-only: {readable}."


def reaches_out(policy: SandboxPolicy) -> bool:
    return not policy.deny_network or bool(reachable_hosts(policy) or policy.host_ports)


def network(policy: SandboxPolicy, isolation: str) -> str:
    if not policy.deny_network:
        return "Network: open."
    if isolation == "landlock":
        return "Network: none, not even localhost."
    openings = ["the sandbox's own localhost"]
    if hosts := reachable_hosts(policy):
        openings.append(f"these hosts, over TCP: {', '.join(hosts)}")
    if policy.host_ports:
        openings.append(f"these ports of the host, on localhost: {', '.join(map(str, policy.host_ports))}")
    return f"Network: closed, except for {'; and '.join(openings)}."
