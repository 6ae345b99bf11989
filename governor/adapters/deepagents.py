"""A sandbox backend for deepagents."""

from __future__ import annotations

import errno
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from subprocess import STDOUT
from typing import Any, ParamSpec, Self, TypeVar

from governor.adapters import _replies
from governor.adapters._extras import needs_extra
from governor.adapters._settings import check_options, policy_named, with_agent, within_wall_limit
from governor.policy import SandboxPolicy
from governor.result import Outcome
from governor.sandbox import Sandbox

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
    def marked(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        token = _in_file_tool.set(True)
        try:
            return method(*arguments, **keywords)
        finally:
            _in_file_tool.reset(token)

    return marked


def _async_file_tool(method: Callable[_P, Awaitable[_T]]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def marked(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        token = _in_file_tool.set(True)
        try:
            return await method(*arguments, **keywords)
        finally:
            _in_file_tool.reset(token)

    return marked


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
            self._sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        sandbox = self.sandbox
        try:
            # To deepagents, a timeout of 0 is none.
            result = sandbox.run(
                command, stderr=STDOUT, timeout=within_wall_limit(timeout or None, self._policy.wall_seconds)
            )
        except OSError as error:
            status, complaint = _replies.failed_start(error)
            return ExecuteResponse(complaint, status)
        _replies.raise_unless_agents_doing(result)
        output = _replies.text(result.stdout)
        if _in_file_tool.get() and result.outcome is Outcome.EXITED:
            self._held.hold(result)
        else:
            output = _replies.followed_by(output, self._held.take() + _replies.verdict(result))
        status = _TIMED_OUT if result.timed_out else _replies.exit_status(result)
        return ExecuteResponse(output, status, truncated=result.stdout_dropped > 0)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        sandbox = self.sandbox
        return [FileUploadResponse(path, _attempt(sandbox.write, path, data)[1]) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        sandbox = self.sandbox
        return [FileDownloadResponse(path, *_attempt(sandbox.read, path)) for path in paths]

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
