"""A result in the terms that frameworks share: a shell's exit status, text, and the verdict when it is news."""

from __future__ import annotations

import errno

from governor.errors import SandboxKilled
from governor.result import Outcome, SandboxResult


def exit_status(result: SandboxResult) -> int:
    """As a shell gives it: signal N is 128 + N."""
    return 128 - result.exit_code if result.exit_code < 0 else result.exit_code


def text(data: bytes) -> str:
    return data.decode(errors="replace")


def verdict(result: SandboxResult) -> str:
    """A line for the model, or nothing if the exit code says it all."""
    return f"[governor] {result.message}\n" if result._has_news() else ""


def followed_by(output: str, lines: str) -> str:
    return f"{output}\n{lines}" if lines and output and not output.endswith("\n") else output + lines


def is_agents_doing(result: SandboxResult) -> bool:
    """False for a run that the host spoiled, or that an operator killed."""
    return not result.retryable and result.outcome is not Outcome.CANCELLED


def raise_unless_agents_doing(result: SandboxResult) -> None:
    """A reply would be scored as the agent's work. An exception is how a framework learns that its sandbox failed."""
    if not is_agents_doing(result):
        raise SandboxKilled(result)


def failed_start(error: OSError) -> tuple[int, str]:
    """The status and the complaint of a shell that can't start a program. The host's own troubles are raised again."""
    if isinstance(error, FileNotFoundError):
        status = 127
    elif error.errno in _BAD_COMMAND:
        status = 126
    else:
        raise error
    return status, f"{file_error(error)}\n"


def file_error(error: OSError) -> str:
    if not error.strerror:
        return str(error)
    return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"


_BAD_COMMAND = (
    *(errno.E2BIG, errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.ENOEXEC, errno.ENOTDIR, errno.EPERM, errno.ETXTBSY),
)


class HeldVerdicts:
    """News that came with a framework's own command, such as a background server's death, kept for the model's next."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def hold(self, result: SandboxResult) -> None:
        if line := verdict(result):
            self._lines.append(line)

    def take(self) -> str:
        lines, self._lines = self._lines, []
        return "".join(lines)
