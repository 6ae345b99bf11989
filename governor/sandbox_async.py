"""A lasting sandbox, for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from governor._client.arguments import Command, Env, Path, User
from governor._client.entering import also_for_async_with
from governor._client.events import Event, OnEvent
from governor._client.handle import dispatch_async
from governor._client.output import OnOutput
from governor._client.sandbox_core import RunSteps, SandboxCore, review_of
from governor._client.secrets import handed_on
from governor._client.steps import drive_async
from governor._client.streams import PIPE, Stream
from governor._named_pool import pool_request
from governor.policy import SANDBOX_WORKSPACE, SandboxPolicy
from governor.pool import Pool
from governor.process_async import AsyncSandboxedProcess
from governor.result import Change, SandboxResult, Usage
from governor.shell import AsyncShell
from governor.snapshot import Snapshot, draft_in, snapshot_at, stored_snapshot


class AsyncSandbox(SandboxCore):
    """As `Sandbox`, but it opens in `async with` or on `await box.open()`, and its methods are coroutines.

    Cancelling a `run` kills that command, which is gone before the cancellation goes on.
    """

    def __init__(
        self,
        policy: SandboxPolicy = SANDBOX_WORKSPACE,
        *,
        env: Env | None = None,
        cwd: Path | None = None,
        extra_env: Env | None = None,
        agent: str | None = None,
        pool: Pool | str | None = None,
        backend: str | None = None,
        on_event: OnEvent | None = None,
        idle_seconds: float | str | None = None,
        snapshot: Snapshot | str | None = None,
        keep_changes: bool = True,
    ) -> None:
        self._prepare(
            policy,
            None if snapshot is None else stored_snapshot(snapshot),
            keep_changes,
            env=env,
            cwd=cwd,
            extra_env=extra_env,
            agent=agent,
            pool=pool_request(pool),
            backend=backend,
            on_event=on_event,
            idle_seconds=idle_seconds,
        )

    @classmethod
    @also_for_async_with
    async def attach(cls, id: str) -> Self:
        box = cls.__new__(cls)
        await drive_async(box._attaching(id))
        return box

    async def open(self) -> Self:
        await drive_async(self._opening())
        return self

    async def __aenter__(self) -> Self:
        return await self.open() if self._request else self

    async def __aexit__(self, *error: object) -> None:
        await drive_async(self._leaving())

    async def run(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        cwd: Path | None = None,
        extra_env: Env | None = None,
        timeout: float | str | None = None,
        on_output: OnOutput | None = None,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        user: User = None,
        **limits: float | str | None,
    ) -> SandboxResult:
        return await self._run(
            partial(
                self._running, command, stdin, cwd, extra_env, timeout, on_output, stdout, stderr, limits, user=user
            )
        )

    def shell(self, *, user: User = None) -> AsyncShell:
        return AsyncShell(self, self._run, user)

    async def _run(self, steps_for: RunSteps) -> SandboxResult:
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        steps = steps_for(events.put_nowait if self._on_event else None)
        if not self._on_event:
            return await drive_async(steps)
        dispatcher = asyncio.create_task(dispatch_async(events.get, self._on_event))
        try:
            result = await drive_async(steps)
            events.put_nowait(None)
            await dispatcher
            return result
        finally:
            dispatcher.cancel()

    @also_for_async_with
    async def start(
        self,
        command: Command,
        *,
        stdin: Stream = None,
        cwd: Path | None = None,
        extra_env: Env | None = None,
        stdout: Stream = PIPE,
        stderr: Stream = PIPE,
        pty: bool = False,
        user: User = None,
        **limits: float | str | None,
    ) -> AsyncSandboxedProcess:
        """Await it for a live handle, or use it in `async with`, which ends the command on leaving."""
        process = AsyncSandboxedProcess.__new__(AsyncSandboxedProcess)
        process._adopt(
            self._session_to_start(command, stdin, cwd, extra_env, stdout, stderr, pty, limits, user), self._on_event
        )
        await process._start()
        return process

    async def read(self, path: Path, *, max_bytes: int | str | None = 100 << 20, user: User = None) -> bytes:
        return await drive_async(self._reading(path, max_bytes, user))

    async def write(self, path: Path, data: bytes | str, *, user: User = None) -> None:
        await drive_async(self._writing(path, data, user))

    async def publish(self, port: int, *, host_port: int | None = None) -> int:
        return await drive_async(self._publishing(port, host_port))

    async def set_secret(self, name: str, value: str) -> None:
        await drive_async(self._setting_secret(name, value))

    async def changes(self) -> list[Change]:
        return await drive_async(review_of(self).changes())

    async def diff(self, bind: Path | None = None, *, ignored: bool = False) -> bytes:
        return await drive_async(review_of(self).diff(bind, ignored))

    async def apply(
        self, paths: Iterable[Path] | None = None, *, force: bool = False, ignored: bool = False
    ) -> list[Change]:
        return await drive_async(review_of(self).apply(paths, force, ignored))

    async def branch(self, name: str | None = None) -> str:
        return await drive_async(review_of(self).branch(name))

    async def discard(self) -> None:
        await drive_async(self._discarding())

    async def snapshot(self, name: str | None = None) -> Snapshot:
        return snapshot_at(await drive_async(self._snapshotting(name)))

    async def restore(self, snapshot: Snapshot | str) -> None:
        await drive_async(self._restoring(stored_snapshot(snapshot)))

    @also_for_async_with
    async def fork(self, **arguments: Any) -> Self:
        """Await it for an open fork, or use it in `async with`, which closes the fork on leaving."""
        arguments = await drive_async(self._fork_arguments(arguments))
        arguments["pool"] = pool_request(arguments.get("pool"), parent=self.id)
        with draft_in(await drive_async(self._asking("draft", "fork"))) as draft:
            with handed_on(self._lease.secrets):
                fork = type(self)(snapshot=draft, **arguments)
            return await fork.open()

    async def usage(self) -> Usage:
        return await drive_async(self._measuring())

    async def update(self, **fields: Any) -> None:
        await drive_async(self._updating(fields))

    async def pause(self) -> None:
        await drive_async(self._asking("pause"))

    async def resume(self) -> None:
        await drive_async(self._asking("resume"))

    async def close(self) -> None:
        await drive_async(self._closing())
