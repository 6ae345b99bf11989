"""The errors that Governor raises, and their form on the way from a keeper to its caller."""

from __future__ import annotations

from typing import Any

import governor  # Its names load on first use, so a hint can name the result without a keeper importing it.


class SandboxPolicyError(ValueError):
    """A policy or an argument is invalid. Nothing was started or changed."""


class SandboxNotAvailable(RuntimeError):
    """This host can't give what was asked for. Nothing was started or changed."""


class SandboxGone(SandboxNotAvailable):
    """The sandbox has ended. The message says why."""


class SandboxKilled(Exception):
    """Raised by `SandboxResult.raise_if_killed` for a run that did not end by itself."""

    def __init__(self, result: governor.SandboxResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.message


class ApplyConflict(RuntimeError):
    """Something on the host is in the way of some changes, such as the user's own work. `paths` are the host's."""

    def __init__(self, paths: list[str], message: str = "") -> None:
        super().__init__(paths, message)
        self.paths = paths

    def __str__(self) -> str:
        return str(self.args[1] or f"These conflict: {', '.join(map(ascii, self.paths))}")


class OutsideViewError(SandboxPolicyError, FileNotFoundError):
    """A program exists on the host but not in the sandbox: a fault of the policy, and a missing file to the agent."""


class NoSuchUser(SandboxPolicyError):
    """The image lacks the user or the group that a call named."""


_KINDS = (NoSuchUser, OutsideViewError, SandboxPolicyError, SandboxNotAvailable, SandboxGone, ApplyConflict)
_BY_NAME: dict[str, type[Exception]] = {kind.__name__: kind for kind in _KINDS}

EXPECTED = (SandboxPolicyError, SandboxNotAvailable, ApplyConflict, OSError)


def traceback_of(error: BaseException) -> str:
    """It imports nothing and reads no source file, since a helper inside a sandbox's view can do neither."""
    lines = ["Traceback (most recent call last):"]
    trace = error.__traceback__
    while trace:
        code = trace.tb_frame.f_code
        lines.append(f'  File "{code.co_filename}", line {trace.tb_lineno}, in {code.co_name}')
        trace = trace.tb_next
    lines.append(f"{type(error).__name__}: {error}")
    return "\n".join(lines)


def own_failure(traceback: str) -> SandboxNotAvailable:
    """The error that a caller gets for a bug in one of Governor's helper processes."""
    return SandboxNotAvailable(
        f"Governor itself failed. Run `governor doctor`, and report this with its output.\n{traceback}"
    )


def pack(error: Exception) -> tuple[Any, ...]:
    """An error that is not among the `EXPECTED` is a bug, and travels with its traceback."""
    if not isinstance(error, EXPECTED):
        error = own_failure(traceback_of(error))
    if isinstance(error, OSError) and error.errno is not None:
        return ("OSError", error.errno, error.strerror, error.filename)
    return (type(error).__name__, *(error.args if isinstance(error, ApplyConflict) else [str(error)]))


def unpack(packed: tuple[Any, ...]) -> Exception:
    name, *arguments = packed
    return _BY_NAME.get(name, OSError)(*arguments)
