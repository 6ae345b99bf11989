"""Trying each feature for real on this host."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from governor._client.exchange import Exchange
from governor._client.settings import backend_name
from governor._client.steps import drive
from governor._limits.bus import load_pystemd
from governor._operator.doctor.compose import compose_finding
from governor._operator.doctor.container import container_findings
from governor._operator.doctor.finding import DELEGATE, Finding, failed, try_out
from governor._operator.doctor.isolation import isolation_findings
from governor._operator.doctor.network import network_finding
from governor._state.location import state_dir, subfolder
from governor.errors import EXPECTED
from governor.policy import SandboxPolicy
from governor.result import SandboxResult

_MIB = 1 << 20
_PATIENT = SandboxPolicy(wall_seconds=60, grace_seconds=0)


@dataclass(frozen=True)
class Trial:
    """A bounded program that must run into one limit."""

    field: str
    value: float
    script: str
    was_held: Callable[[SandboxResult], bool]


def _was_hit(limit: str) -> Callable[[SandboxResult], bool]:
    return lambda result: any(hit.limit == limit and hit.owner == "agent" for hit in result.hits)


_TRIALS = (
    Trial("memory_bytes", 16 * _MIB, "dd if=/dev/zero of=/dev/null bs=67108864 count=200", _was_hit("memory")),
    Trial("nproc", 3, "for n in 1 2 3 4 5 6; do sleep 5 & done; wait", _was_hit("pids")),
    Trial(
        "cpu_cores", 0.05, "n=0; while [ $n -lt 99999999 ]; do n=$((n+1)); done", lambda r: bool(r.usage.throttled_s)
    ),
)


def chosen_backend() -> tuple[str | None, str]:
    """Return the backend that a run would get and why, or None and the error if that backend is not available."""
    try:
        backend = try_out(["true"] if sys.platform != "win32" else ["cmd", "/c", "exit"], _PATIENT).backend
    except EXPECTED as error:
        return None, str(error)
    if sys.platform == "win32":
        return backend, "On Windows only the wall limit and the bound on output hold."
    exchange = Exchange(backend_name(None))
    try:
        drive(exchange.hold(None))
        assert exchange.keeper
        return backend, exchange.keeper.reason
    finally:
        exchange.close(reusable=True)


def findings() -> Iterator[Finding]:
    if sys.platform == "win32":
        return
    for backend in ("systemd", "cgroup", "portable"):
        yield from _backend_findings(backend)
    yield from container_findings()
    yield _wall_finding()
    yield _write_finding()
    yield from isolation_findings()
    yield network_finding()
    yield compose_finding()
    yield _state_finding()


def _backend_findings(backend: str) -> Iterator[Finding]:
    try:
        try_out(["true"], _PATIENT, backend)
    except EXPECTED as error:
        yield failed(backend, error)
        return
    if backend == "systemd" and not load_pystemd():
        fix = "For quicker launches, install the `systemd` extra. It needs a compiler, pkg-config and libsystemd-dev."
        yield Finding(backend, True, "Runs start, through busctl.", fix)
    else:
        yield Finding(backend, True, "Runs start, through pystemd." if backend == "systemd" else "Runs start.")
    for trial in _TRIALS:
        if backend != "portable" or trial.field != "cpu_cores":
            yield _try(trial, backend)
    if backend != "portable":
        yield _rate_finding(backend)


def _try(trial: Trial, backend: str) -> Finding:
    name = f"{backend}: {trial.field}"
    policy = _PATIENT.replace(**{trial.field: trial.value})
    if trial.field == "cpu_cores":
        policy = policy.replace(wall_seconds=0.5)
    try:
        result = try_out(["sh", "-c", trial.script], policy, backend)
    except EXPECTED as error:
        return failed(name, error)
    if result.enforced[trial.field] == "none":
        return _undelegated(name, backend)
    if not trial.was_held(result):
        return Finding(name, False, f"A test program was not held to it. {result.message}")
    return Finding(name, True, f"A test program was held to it by the {result.enforced[trial.field]}.")


def _undelegated(name: str, backend: str, controller: str = "Its") -> Finding:
    fix = "Add it to Delegate= in the unit, or to cgroup.subtree_control in the parent of the delegated cgroup."
    return Finding(name, False, f"{controller} controller is not delegated.", DELEGATE if backend == "systemd" else fix)


def _rate_finding(backend: str) -> Finding:
    from governor._linux.disks import disks_behind

    name, folder = f"{backend}: disk rates", "/var/tmp" if os.path.isdir("/var/tmp") else "/"
    if disks_behind([folder], []).diskless:
        fix = "Keep the agents' folders on a block device. An overlay, a tmpfs or NFS has no rate to limit."
        return Finding(name, False, f"No disk is to be found behind {folder}.", fix)
    try:
        result = try_out(["true"], _PATIENT.replace(write_bytes_per_s=_MIB), backend, folder)
    except EXPECTED as error:
        return failed(name, error)
    if result.enforced["write_bytes_per_s"] == "none":
        return _undelegated(name, backend, "The io")
    return Finding(name, True, "The kernel took a test program's rate.")


def _wall_finding() -> Finding:
    result = try_out(["sleep", "30"], _PATIENT.replace(wall_seconds=0.05), "portable")
    return Finding("wall_seconds", result.timed_out, "A sleeper was ended." if result.timed_out else result.message)


def _write_finding() -> Finding:
    try:
        # /tmp is often a tmpfs, and writes to a tmpfs don't count towards write_bytes.
        with tempfile.TemporaryDirectory(dir="/var/tmp" if os.access("/var/tmp", os.W_OK) else None) as folder:
            writer = ["dd", "if=/dev/zero", "of=file", f"bs={_MIB}", "count=2"]
            result = try_out(writer, _PATIENT.replace(write_bytes=_MIB), "portable", folder)
    except OSError as error:
        return failed("write_bytes", error)
    if result.outcome == "disk":
        return Finding("write_bytes", True, "A test program's writes were counted.")
    fix = "It needs Linux with CONFIG_TASK_IO_ACCOUNTING, and counts no tmpfs. Until then, rely on fsize_bytes."
    return Finding("write_bytes", False, f"Writes to {os.path.dirname(folder)} were not counted.", fix)


def _state_finding() -> Finding:
    try:
        with tempfile.TemporaryFile(dir=subfolder("live", create=True), buffering=0) as file:
            file.write(b"x")
        with tempfile.TemporaryFile(dir=(history := subfolder("history", create=True)), buffering=0) as file:
            file.write(b"x")
        with open(history + "/lock", "a"):
            pass
    except OSError as error:
        detail = f"{state_dir()} can't be written ({error.strerror}), so runs leave no history and are not counted."
        return Finding("state folder", False, detail, "Make room there, or set GOVERNOR_STATE_DIR to another folder.")
    return Finding("state folder", True, f"{state_dir()} takes live runs and history.")
