"""A sandbox backend for deepagents."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextvars import ContextVar
from subprocess import STDOUT
from typing import Any, ParamSpec, Self, TypeVar

from governor._client.pump import checked_input
from governor._client.sandbox_core import lease_of, twin_of
from governor._client.steps import Steps, drive, drive_async
from governor.adapters import _replies
from governor.adapters._extras import needs_extra
from governor.adapters._settings import check_options, policy_named, with_agent, within_wall_limit
from governor.adapters._spill import Spill
from governor.errors import SandboxPolicyError
from governor.policy import SandboxPolicy
from governor.result import Outcome, SandboxResult
from governor.sandbox import Sandbox
from governor.sandbox_async import AsyncSandbox

with needs_extra("deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox
    from langchain_core.runnables import ensure_config

__all__ = ["GovernorSandbox"]

_TIMED_OUT = 124  # the status that deepagents' own backends give, after timeout(1)
_FILE_ERRORS = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "permission_denied"),
    **dict.fromkeys((errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG), "invalid_path"),
}

# The file tools run scripts through `execute` and parse the output, which a verdict must not be added to.
_in_file_tool = ContextVar("in_file_tool", default=False)
_P = ParamSpec("_P")
_T = TypeVar("_T")


def _file_tool(method: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(method)
    def adapted(*arguments: Any, **keywords: Any) -> _T:
        with _adapted_call(method, arguments, keywords) as (call, spill):
            drive(_masking_edit(call))
            return spill.shown(method(*call.args, **call.kwargs))

    return adapted


def _async_file_tool(method: Callable[_P, Awaitable[_T]]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def adapted(*arguments: Any, **keywords: Any) -> _T:
        await arguments[0]._opened()
        with _adapted_call(method, arguments, keywords) as (call, spill):
            await drive_async(_masking_edit(call))
            return spill.shown(await method(*call.args, **call.kwargs))

    return adapted


def _masking_edit(call: inspect.BoundArguments) -> Steps[None]:
    """deepagents sends the texts of an edit in base64, where no secret's value could be found."""
    for name in ("old_string", "new_string"):
        if name in call.arguments:
            masker = lease_of(call.args[0].sandbox).masker
            data = checked_input(call.arguments[name], name)
            data = yield from masker.data(data, name)
            call.arguments[name] = bytes(data).decode(errors="surrogateescape")


@contextlib.contextmanager
def _adapted_call(
    method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Iterator[tuple[inspect.BoundArguments, Spill]]:
    call, spill = inspect.signature(method).bind(*arguments, **keywords), arguments[0]._spill
    for name in ("path", "file_path"):
        if call.arguments.get(name):
            call.arguments[name] = spill.path(call.arguments[name])
    token = _in_file_tool.set(True)
    try:
        yield call, spill
    finally:
        _in_file_tool.reset(token)


class GovernorSandbox(BaseSandbox):
    """One sandbox, for `create_deep_agent(backend=...)`. The file tools need `python3` in its view.

    It opens on first use, and ends on `close()`, on leaving the `with` block, or with this process.
    """

    def __init__(self, policy: SandboxPolicy | str = "workspace", **options: Any) -> None:
        check_options(options)
        self._policy = policy_named(policy)
        self._options = options
        self._sandbox: Sandbox | None = None
        self._opening = threading.Lock()
        self._held = _replies.HeldVerdicts()
        self._spill = Spill(lambda: self.sandbox)

    @property
    def sandbox(self) -> Sandbox:
        with self._opening:
            if self._sandbox is None:
                name = ensure_config()["metadata"].get("lc_agent_name")
                self._sandbox = Sandbox(self._policy, **with_agent(self._options, name or "deepagents"))
            return self._sandbox

    @property
    def id(self) -> str:
        return self.sandbox.id

    def close(self) -> None:
        if self._sandbox is not None:
            self._spill.remove()
            self._sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        sandbox = self.sandbox
        try:
            return self._response(sandbox.run(self._text(command), stderr=STDOUT, timeout=self._timeout_s(timeout)))
        except OSError as error:
            return ExecuteResponse(*reversed(_replies.failed_start(error)))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """It takes no thread, and cancelling it ends the command."""
        sandbox = twin_of(await self._opened(), AsyncSandbox)
        try:
            result = await sandbox.run(self._text(command), stderr=STDOUT, timeout=self._timeout_s(timeout))
        except OSError as error:
            return ExecuteResponse(*reversed(_replies.failed_start(error)))
        return self._response(result)

    async def _opened(self) -> Sandbox:
        return self._sandbox or await asyncio.to_thread(lambda: self.sandbox)

    def _text(self, command: str) -> str:
        return self._spill.command(command, is_own=_in_file_tool.get())

    def _timeout_s(self, timeout: int | None) -> float | None:
        return within_wall_limit(timeout or None, self._policy.wall_seconds)  # To deepagents, a timeout of 0 is none.

    def _response(self, result: SandboxResult) -> ExecuteResponse:
        _replies.raise_unless_agents_doing(result)
        output = _replies.text(result.stdout)
        if _in_file_tool.get() and result.outcome is Outcome.EXITED:
            self._held.hold(result)
        else:
            output = _replies.followed_by(output, self._held.take() + _replies.verdict(result))
        status = _TIMED_OUT if result.timed_out else _replies.exit_status(result)
        return ExecuteResponse(output, status, truncated=result.stdout_dropped > 0)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        write = self.sandbox.write
        return [FileUploadResponse(path, _attempt(write, self._spill.path(path), data)[1]) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        sandbox = self.sandbox
        return [FileDownloadResponse(path, *_attempt(sandbox.read, self._spill.path(path))) for path in paths]

    ls, als = _file_tool(BaseSandbox.ls), _async_file_tool(BaseSandbox.als)
    read, aread = _file_tool(BaseSandbox.read), _async_file_tool(BaseSandbox.aread)
    write, awrite = _file_tool(BaseSandbox.write), _async_file_tool(BaseSandbox.awrite)
    edit, aedit = _file_tool(BaseSandbox.edit), _async_file_tool(BaseSandbox.aedit)
    grep, agrep = _file_tool(BaseSandbox.grep), _async_file_tool(BaseSandbox.agrep)
    glob, aglob = _file_tool(BaseSandbox.glob), _async_file_tool(BaseSandbox.aglob)
    delete = _file_tool(BaseSandbox.delete)


def _attempt(transfer: Callable[..., _T], path: str, *data: bytes) -> tuple[_T | None, str | None]:
    """What one transfer gave, or the name of its error: one file's failure must not stop the others."""
    if not os.path.isabs(path) or "\0" in path:
        return None, "invalid_path"
    try:
        return transfer(path, *data), None
    except OSError as error:
        return None, _FILE_ERRORS.get(error.errno or 0) or _replies.file_error(error)
    except SandboxPolicyError as error:
        return None, str(error)
