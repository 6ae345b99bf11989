"""Run a program to its end."""

from __future__ import annotations

import sys

from governor._client import on_thread
from governor._client.arguments import Arguments
from governor._client.pump import checked_input
from governor._client.session import Session
from governor._client.streams import DEVNULL, PIPE, Streams
from governor._named_pool import pool_named
from governor.policy import SANDBOX_DEFAULT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from governor._client.arguments import Argv, Env, Path
    from governor._client.streams import Stream
    from governor.policy import SandboxPolicy
    from governor.pool import Pool
    from governor.result import SandboxResult


def run_sandboxed(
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
    """Run a program inside the policy's limits, and say why it ended. All that it started is gone on return.

    Whatever the agent does, a result comes back. An exception means that it never started: SandboxPolicyError,
    SandboxNotAvailable, or the OSError that `subprocess` raises for a missing program or `cwd`.
    """
    arguments = Arguments(argv, policy, env, cwd, extra_env, agent, backend)
    data = checked_input(stdin, "stdin")
    if sys.platform == "win32":
        from governor._windows import run_on_windows

        return run_on_windows(arguments, None if stdin is None else bytes(data), stdout, stderr, pool_named(pool))
    session = Session(
        arguments, Streams(DEVNULL if stdin is None else PIPE, stdout, stderr, pass_fds), pool_named(pool)
    )
    try:
        on_thread.launch(session, captures=True)
        on_thread.pump_until_over(session, data)
    except BaseException:
        on_thread.abandon(session)
        raise
    finally:
        session.close()
        session.streams.close()
    return session.result()
