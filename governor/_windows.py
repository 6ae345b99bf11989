"""Windows has no keeper and no rlimits: only the wall limit and the bound on output hold there."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from typing import IO

from governor._client.box_arguments import Arguments
from governor._client.output import OnOutput, Output
from governor._client.streams import Stream
from governor._isolation.tools import is_isolated
from governor._policy.limits import CGROUP_LIMITS, in_force
from governor._pool.request import PoolRequest
from governor._text.warnings import warn_of
from governor._verdict.evidence import Evidence, Hits
from governor._verdict.judge import judge
from governor.errors import SandboxNotAvailable
from governor.result import SandboxResult, result_from

_HELD = ("wall_seconds", "output_bytes")
_PIPE_WAIT_S = 1  # The wait is bounded, because a process that was left behind can hold a pipe open.


def run_on_windows(
    arguments: Arguments,
    stdin: bytes | None,
    stdout: Stream,
    stderr: Stream,
    pool: PoolRequest | None,
    on_output: OnOutput | None = None,
) -> SandboxResult:
    policy = arguments.policy
    limits = in_force(vars(policy))
    if is_isolated(policy):
        raise SandboxNotAvailable("use_bubblewrap and use_landlock need Linux. Run in a Linux VM, or do without them.")
    needs_cgroup = policy.require_cgroup and any(name in limits for name in CGROUP_LIMITS)
    if needs_cgroup or arguments.backend not in ("auto", "portable"):
        raise SandboxNotAvailable("Only Linux has cgroups. Use the portable backend, without require_cgroup.")
    names = [name for name in limits if name != "grace_seconds"]
    warn_of({name: f"{name} is not enforced on Windows." for name in names if name not in _HELD and limits[name]})

    ticket = pool.ticket(policy, "", arguments.agent, []) if pool else None
    output = Output(policy.output_bytes, lambda *_: None)
    output.on_output = on_output
    try:
        if ticket:
            ticket.wait()
        returncode, duration_s = _run(arguments, stdin, stdout, stderr, output)
    finally:
        if ticket:
            ticket.leave()
    hits = Hits().with_count("wall_time", "agent", returncode is None, duration_s)
    evidence = Evidence(
        os.urandom(8).hex(),
        arguments.agent,
        "portable",
        limits,
        {name: "watchdog" if name in _HELD else "none" for name in names},
        policy.kill_on,
        returncode=-9 if returncode is None else returncode,
        duration_s=duration_s,
        stopped_for="wall_time" if returncode is None else None,
        hits=hits.with_count("output", "agent", sum(map(bool, output.dropped)), duration_s),
        dropped=output.dropped,
    )
    return result_from(judge(evidence), output.streams[1].value(), output.streams[2].value())


def _run(
    arguments: Arguments, stdin: bytes | None, stdout: Stream, stderr: Stream, output: Output
) -> tuple[int | None, float]:
    """The return code, or None after a timeout, and the duration."""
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
    failures: list[Exception] = []

    def read(pipe: IO[bytes], number: int) -> None:
        with pipe:
            try:
                while chunk := pipe.read(65536):
                    output.add(number, chunk)
            except Exception as error:  # The caller's on_output raised this.
                failures.append(error)
                process.kill()

    jobs = ((_feed, process.stdin, stdin), (read, process.stdout, 1), (read, process.stderr, 2))
    threads = [threading.Thread(target=job, args=(pipe, data), daemon=True) for job, pipe, data in jobs if pipe]
    try:
        for thread in threads:
            thread.start()
        returncode = process.wait(arguments.policy.wall_seconds)
    except subprocess.TimeoutExpired:
        returncode = None
    finally:
        duration_s = time.monotonic() - began
        if process.poll() is None:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
            process.kill()
            process.wait()
    for thread in threads:
        thread.join(_PIPE_WAIT_S)
    if failures:
        raise failures[0]
    return returncode, duration_s


def _feed(pipe: IO[bytes], data: bytes) -> None:
    rest = memoryview(data)
    try:
        with pipe:
            while rest:
                rest = rest[pipe.write(rest) :]
    except OSError:
        pass  # The program has closed its input.
