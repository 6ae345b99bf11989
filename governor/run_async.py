"""Run a program to its end, on the event loop itself."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from governor._client import on_loop
from governor._client.arguments import Arguments
from governor._client.pump import checked_input
from governor._client.session import Session
from governor._client.streams import DEVNULL, PIPE, Streams
from governor._named_pool import pool_named
from governor.policy import SANDBOX_DEFAULT, SandboxPolicy

if TYPE_CHECKING:
    from governor._client.arguments import Argv, Env, Path
    from governor._client.streams import Stream
    from governor.pool import Pool
    from governor.result import SandboxResult


async def run_sandboxed_async(
    argv: Argv,
    policy: SandboxPolicy = SANDBOX_DEFAULT,
    *,
    stdin: bytes | None = None,
    env: Env | None = None,
    cwd: Path | None = None,
    extra_env: Env | None = None,
    stdout: Stream = PIPE,
    stderr: Stream = PIPE,
    pass_fds: Iterable[int] = (),
    agent: str | None = None,
    pool: Pool | str | None = None,
    backend: str | None = None,
) -> SandboxResult:
    """As `run_sandboxed`. Cancelling the task kills the tree, which is gone before the cancellation goes on."""
    arguments = Arguments(argv, policy, env, cwd, extra_env, agent, backend)
    data = checked_input(stdin, "stdin")
    if sys.platform == "win32":
        from governor._windows import run_on_windows

        given = None if stdin is None else bytes(data)
        return await asyncio.to_thread(run_on_windows, arguments, given, stdout, stderr, pool_named(pool))
    session = Session(
        arguments, Streams(DEVNULL if stdin is None else PIPE, stdout, stderr, pass_fds), pool_named(pool)
    )
    try:
        await on_loop.launch(session, captures=True)
        await on_loop.pump_until_over(session, data)
    except (Exception, asyncio.CancelledError):
        await on_loop.abandon(session)
        raise
    finally:
        session.close()
        session.streams.close()
    return session.result()
