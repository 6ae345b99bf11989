"""Run a program to its end, on the event loop itself."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable

import governor
from governor._client.arguments import Argv, Env, Path
from governor._client.box_arguments import Arguments
from governor._client.handle import check_callable
from governor._client.one_off import OneOffSession
from governor._client.output import OnOutput
from governor._client.pump import checked_input
from governor._client.steps import drive_async
from governor._client.streams import DEVNULL, PIPE, Stream, Streams
from governor._named_pool import pool_request
from governor.policy import SANDBOX_DEFAULT, SandboxPolicy
from governor.result import SandboxResult


async def run_sandboxed_async(
    argv: Argv,
    policy: SandboxPolicy = SANDBOX_DEFAULT,
    *,
    stdin: bytes | str | None = None,
    env: Env | None = None,
    cwd: Path | None = None,
    extra_env: Env | None = None,
    stdout: Stream = PIPE,
    stderr: Stream = PIPE,
    pass_fds: Iterable[int] = (),
    agent: str | None = None,
    pool: governor.Pool | str | None = None,
    backend: str | None = None,
    timeout: float | str | None = None,
    on_output: OnOutput | None = None,
    keep_changes: bool = True,
) -> SandboxResult:
    """As `run_sandboxed`. Cancelling the task kills the tree, which is gone before the cancellation goes on."""
    arguments = Arguments(argv, policy, env, cwd, extra_env, agent, backend, timeout, keep_changes)
    check_callable("on_output", on_output, "a stream's name and some bytes")
    data = checked_input(stdin, "stdin")
    if sys.platform == "win32":
        from governor._windows import run_on_windows

        given = None if stdin is None else bytes(data)
        return await asyncio.to_thread(run_on_windows, arguments, given, stdout, stderr, pool_request(pool), on_output)
    streams = Streams(DEVNULL if stdin is None else PIPE, stdout, stderr, pass_fds)
    return await drive_async(OneOffSession(arguments, streams, pool_request(pool)).run_to_end(data, on_output))
