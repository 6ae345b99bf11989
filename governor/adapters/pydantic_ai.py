"""A workspace backend for pydantic-ai."""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from governor._client.sandbox_core import lease_of
from governor.adapters import _replies
from governor.adapters._extras import needs_extra
from governor.adapters._settings import check_options, policy_named, with_agent, within_wall_limit
from governor.errors import SandboxGone, SandboxNotAvailable
from governor.policy import SandboxPolicy
from governor.result import Outcome, SandboxResult
from governor.sandbox_async import AsyncSandbox

with needs_extra("pydantic-ai"):
    import anyio
    from pydantic_ai._run_context import get_current_run_context
    from pydantic_ai.workspaces import (
        CommandResult,
        FileEntry,
        Workspace,
        WorkspaceOutputLimitError,
        WorkspaceRef,
        WorkspaceTimeoutError,
        WorkspaceUnavailableError,
    )

__all__ = ["GovernorWorkspace"]

_PROVIDER = "governor"
_MOVE = 'mv -f -- "$0" "$1"'
_COPY = 'new="${1%/*}/.copy-$$" && { cp -RPp -- "$0" "$new" && mv -f -- "$new" "$1" || ! rm -rf -- "$new"; }'
# A ref must stay good when the backend that made its sandbox has been dropped.
_MADE_HERE: dict[str, AsyncSandbox] = {}


class GovernorWorkspace:
    """One sandbox, for `agent.run(..., workspace=...)`. It opens on first use, or attaches to the one that `ref` names.

    It outlasts the run, and ends on `close()`, on leaving `async with`, after `idle_seconds`, or with this process.
    """

    def __init__(
        self, policy: SandboxPolicy | str = "workspace", *, ref: WorkspaceRef | None = None, **options: Any
    ) -> None:
        check_options(options)
        if ref is not None and ref.provider != _PROVIDER:
            raise ValueError(f"This ref belongs to the provider {ref.provider!r}, and names no Governor sandbox.")
        self._policy = policy_named(policy)
        self._options = options
        self._ref = ref
        self._is_attached = ref is not None
        self._sandbox: AsyncSandbox | None = None
        self._opening = asyncio.Lock()
        self._working_dir: str | None = None
        self._held = _replies.HeldVerdicts()
        # From commands alone, pydantic-ai derives the file operations that a sandbox has no call for.
        self._derived = Workspace(_OwnCommands(self))

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def working_dir(self) -> str:
        async with self._open() as sandbox:
            if self._working_dir is None:
                self._working_dir = await self._derived.realpath(sandbox.workdir)
        return self._working_dir

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self._run(command, None, shell, env, timeout, is_for_model=True)

    async def run_in_directory(
        self,
        command: str | Sequence[str],
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self._run(command, cwd, shell, env, timeout, is_for_model=True)

    async def read_bytes(self, path: str) -> bytes:
        async with self._open() as sandbox:
            return await sandbox.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._open() as sandbox:
            await sandbox.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        return await self._derived.stat(path)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return await self._derived.list_dir(path)

    async def make_dir(self, path: str) -> None:
        await self._derived.make_dir(path)

    async def remove(self, path: str) -> None:
        await self._derived.remove(path)

    async def move(self, src: str, dst: str) -> None:
        await self._transfer(_MOVE, src, dst)

    async def copy(self, src: str, dst: str) -> None:
        await self._transfer(_COPY, src, dst)

    async def exists(self, path: str) -> bool:
        return await self._derived.exists(path)

    async def realpath(self, path: str) -> str:
        return await self._derived.realpath(path)

    async def close(self) -> None:
        """End the sandbox, for every backend that is attached to it."""
        if self._ref is None:
            return
        _MADE_HERE.pop(self._ref.id, None)
        try:
            with anyio.CancelScope(shield=True):
                async with self._open() as sandbox:
                    await sandbox.close()
        except WorkspaceUnavailableError:
            pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """As with `Sandbox.attach`, one that was only attached is left open."""
        if not self._is_attached:
            await self.close()

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[AsyncSandbox]:
        try:
            if self._sandbox is None:
                async with self._opening:
                    self._sandbox = self._sandbox or await self._make_or_attach()
            yield self._sandbox
        except SandboxGone as error:
            if self._ref is not None:
                _MADE_HERE.pop(self._ref.id, None)
            raise WorkspaceUnavailableError(str(error)) from error

    async def _make_or_attach(self) -> AsyncSandbox:
        if self._ref is not None:
            return await AsyncSandbox.attach(self._ref.id)
        context = get_current_run_context()
        name = context.agent.name if context and context.agent else None
        sandbox = AsyncSandbox(self._policy, **with_agent(self._options, name or "pydantic-ai"))
        try:
            await sandbox.open()
        except SandboxNotAvailable as error:
            raise WorkspaceUnavailableError(str(error)) from error
        self._ref = WorkspaceRef(provider=_PROVIDER, id=sandbox.id)
        _MADE_HERE[sandbox.id] = sandbox
        return sandbox

    async def _transfer(self, script: str, src: str, dst: str) -> None:
        """Left to itself, pydantic-ai would read and write each file, which loses modes and links."""
        argv = ["sh", "-c", f'mkdir -p -- "${{1%/*}}/" && {script}', src, dst]
        result = await self._run(argv, None, False, {"LC_ALL": "C"}, None, is_for_model=False)
        if result.exit_code:
            complaint = result.stderr.strip().partition("\n")[0]
            number = next((one for one in errno.errorcode if complaint.endswith(os.strerror(one))), errno.EIO)
            raise OSError(errno.ENOTDIR if number == errno.EEXIST else number, complaint, dst)

    async def _run(
        self,
        command: str | Sequence[str],
        cwd: str | None,
        shell: bool,
        env: Mapping[str, str] | None,
        timeout: float | None,
        is_for_model: bool,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("A command is a string with shell=True, or a list of arguments without it.")
        async with self._open() as sandbox:
            policy = lease_of(sandbox).opened.policy  # An attached sandbox has its maker's.
            try:
                result = await sandbox.run(
                    command, cwd=cwd, extra_env=env, timeout=within_wall_limit(timeout, policy.wall_seconds)
                )
            except OSError as error:
                status, complaint = _replies.failed_start(error)
                return CommandResult(exit_code=status, stdout="", stderr=complaint)
            if result.outcome in (Outcome.CANCELLED, Outcome.LOST):
                await sandbox.usage()  # This raises if the whole sandbox has ended, and not just the command.
        _replies.raise_unless_agents_doing(result)
        if is_for_model:
            return _reply(result, self._held.take() + _replies.verdict(result), policy.output_bytes)
        if result.outcome is Outcome.EXITED:
            self._held.hold(result)
            return _reply(result, "", policy.output_bytes)
        return _reply(result, _replies.verdict(result), policy.output_bytes)


def _reply(result: SandboxResult, verdict: str, output_bytes: int | None) -> CommandResult:
    stdout, stderr = _replies.text(result.stdout), _replies.followed_by(_replies.text(result.stderr), verdict)
    if result.timed_out:
        raise WorkspaceTimeoutError(result.message, stdout=stdout, stderr=stderr)
    if output_bytes is not None and (result.stdout_dropped or result.stderr_dropped):
        raise WorkspaceOutputLimitError(result.message, limit=output_bytes, stdout=stdout, stderr=stderr)
    return CommandResult(exit_code=_replies.exit_status(result), stdout=stdout, stderr=stderr)


class _OwnCommands:
    """The workspace as a backend that has only commands, for those that no model sees."""

    def __init__(self, workspace: GovernorWorkspace) -> None:
        self._workspace = workspace

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._workspace.ref

    async def working_dir(self) -> str:
        return await self._workspace.working_dir()

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self._workspace._run(command, None, shell, env, timeout, is_for_model=False)
