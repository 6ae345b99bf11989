"""A shell in a sandbox, whose folder, variables and functions last from call to call."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from governor._client.arguments import User, checked_user
from governor._client.output import OnOutput
from governor._client.sandbox_core import RunSteps, SandboxCore, lease_of
from governor._client.shell import State, calling
from governor._client.steps import Steps
from governor.result import SandboxResult


class Shell:
    """From `Sandbox.shell()`. No process is kept between calls, so nothing that a call does can hang or end it.

    The folder, all variables, functions, aliases, `shopt` options and the umask last. The options of `set`, traps and
    jobs last for one call. Without bash, only the folder and exported variables last.
    """

    def __init__(self, sandbox: SandboxCore, run: Callable[[RunSteps], SandboxResult], user: User) -> None:
        self._calling = _new_shell_in(sandbox, user)
        self._run = run
        self._turns: dict[int, threading.Lock] = {}  # By pid, since a fork can inherit a lock that is taken.

    def run(
        self,
        text: str,
        *,
        stdin: bytes | str | None = None,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        **limits: float | str | None,
    ) -> SandboxResult:
        """Calls take turns, and each is one run. One that is killed, or that `exec`s, changes only the folder."""
        with self._turns.setdefault(os.getpid(), threading.Lock()):
            return self._run(partial(self._calling, text, stdin, timeout, on_output, limits))


class AsyncShell:
    """As `Shell`, from `AsyncSandbox.shell()`."""

    def __init__(self, sandbox: SandboxCore, run: Callable[[RunSteps], Awaitable[SandboxResult]], user: User) -> None:
        self._calling = _new_shell_in(sandbox, user)
        self._run = run
        self._turns: dict[int, AbstractAsyncContextManager[None]] = {}

    async def run(
        self,
        text: str,
        *,
        stdin: bytes | str | None = None,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        **limits: float | str | None,
    ) -> SandboxResult:
        import asyncio

        async with self._turns.setdefault(os.getpid(), asyncio.Lock()):
            return await self._run(partial(self._calling, text, stdin, timeout, on_output, limits))


def _new_shell_in(sandbox: SandboxCore, user: User) -> Callable[..., Steps[SandboxResult]]:
    """Return the function that gives the steps of each call."""
    lease = lease_of(sandbox)
    state = State(lease.opened.shell, sandbox.workdir)
    return partial(calling, lease, state, checked_user(user, lease.opened))
