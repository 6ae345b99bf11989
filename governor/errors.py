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


class OutsideViewError(SandboxPolicyError, FileNotFoundError):
    """A program exists on the host but not in the sandbox: a fault of the policy, and a missing file to the agent."""


_BY_NAME = {kind.__name__: kind for kind in (OutsideViewError, SandboxPolicyError, SandboxNotAvailable, SandboxGone)}

EXPECTED = (SandboxPolicyError, SandboxNotAvailable, OSError)


def pack(error: Exception) -> tuple[Any, ...]:
    if isinstance(error, OSError) and error.errno is not None:
        return ("OSError", error.errno, error.strerror, error.filename)
    return (type(error).__name__, str(error))


def unpack(packed: tuple[Any, ...]) -> Exception:
    name, *arguments = packed
    return _BY_NAME.get(name, OSError)(*arguments)
