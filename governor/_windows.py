"""Windows has no keeper and no rlimits: only the wall limit and the bound on output hold there."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from typing import IO, TYPE_CHECKING

from governor._client.output import Kept
from governor._client.warnings import warn_of
from governor._isolation.bubblewrap.diagnosis import find_bwrap
from governor._values.limits import CGROUP_LIMITS, in_force
from governor._verdict.evidence import Evidence
from governor._verdict.judge import judge, with_output_cut
from governor.errors import SandboxNotAvailable
from governor.result import SandboxResult, result_from

if TYPE_CHECKING:
    from governor._client.arguments import Arguments
    from governor._client.streams import Stream
    from governor.pool import Pool

_HELD = ("wall_seconds", "output_bytes")
_PIPE_WAIT_S = 1  # a process that was left behind can hold a pipe open


def run_on_windows(
    arguments: Arguments, stdin: bytes | None, stdout: Stream, stderr: Stream, pool: Pool | None
) -> SandboxResult:
    policy = arguments.policy
    evidence = Evidence(os.urandom(8).hex(), arguments.agent, "portable", in_force(vars(policy)))
    if policy.use_bubblewrap:
        find_bwrap()
    needs_cgroup = policy.require_cgroup and any(name in evidence.limits for name in CGROUP_LIMITS)
    if needs_cgroup or arguments.backend not in ("auto", "portable"):
        raise SandboxNotAvailable("Only Linux has cgroups. Use the portable backend, without require_cgroup.")
    names = [name for name in evidence.limits if name != "grace_seconds"]
    evidence.enforced = {name: "watchdog" if name in _HELD else "none" for name in names}
    warn_of(
        {name: f"{name} is not enforced on Windows." for name in names if name not in _HELD and evidence.limits[name]}
    )

    ticket = pool._ticket(policy.memory_bytes, policy.nproc) if pool else None
    kept = (Kept(policy.output_bytes), Kept(policy.output_bytes))
    try:
        if ticket:
            ticket.wait()
        _run(arguments, stdin, stdout, stderr, kept, evidence)
    finally:
        if ticket:
            ticket.leave()
    report = with_output_cut(judge(evidence), (kept[0].dropped_bytes, kept[1].dropped_bytes), vars(policy))
    return result_from(report, kept[0].value(), kept[1].value())


def _run(
    arguments: Arguments, stdin: bytes | None, stdout: Stream, stderr: Stream, kept: tuple[Kept, Kept], into: Evidence
) -> None:
    began = time.monotonic()
    process = subprocess.Popen(
        list(map(os.fsdecode, arguments.argv)),
        bufsize=0,
        stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        cwd=arguments.folder,
        env={os.fsdecode(name): os.fsdecode(value) for name, value in arguments.env.items()},
    )
    jobs = ((_feed, process.stdin, stdin), (_read, process.stdout, kept[0]), (_read, process.stderr, kept[1]))
    threads = [threading.Thread(target=job, args=(pipe, data), daemon=True) for job, pipe, data in jobs if pipe]
    try:
        for thread in threads:
            thread.start()
        into.returncode = process.wait(arguments.policy.wall_seconds)
    except subprocess.TimeoutExpired:
        into.stopped_for = "wall_time"
        into.add_hit("wall_time", "agent", 1, time.monotonic() - began)
    finally:
        into.duration_s = time.monotonic() - began
        if process.poll() is None:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
            process.kill()
            process.wait()
    for thread in threads:
        thread.join(_PIPE_WAIT_S)


def _feed(pipe: IO[bytes], data: bytes) -> None:
    rest = memoryview(data)
    try:
        with pipe:
            while rest:
                rest = rest[pipe.write(rest) :]
    except OSError:
        pass  # it doesn't read


def _read(pipe: IO[bytes], kept: Kept) -> None:
    with pipe:
        while chunk := pipe.read(65536):
            kept.add(chunk)
