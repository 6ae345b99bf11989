"""The agent's descriptors: what it gets, and the ends that the caller keeps."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable, Mapping
from typing import IO, Any, TypeAlias

from governor._protocol.wire import MOST_FDS
from governor.errors import SandboxPolicyError

Stream: TypeAlias = int | IO[Any] | None

# These have the same values as in `subprocess`, which is slow to import.
PIPE = -1
STDOUT = -2
DEVNULL = -3
_NAMES = ("stdin", "stdout", "stderr")
# These are our ends of the agents' stdin pipes. The status shows whether a number still means the same pipe.
_inputs: dict[int, os.stat_result] = {}


class Streams:
    """`open` may be called again, for a second try at a launch."""

    def __init__(
        self,
        stdin: Stream,
        stdout: Stream,
        stderr: Stream,
        pass_fds: Iterable[int] | Mapping[int, int],
        pty: bool = False,
    ) -> None:
        self.is_terminal = pty
        self._wishes = [_checked(number, wish, pty) for number, wish in enumerate((stdin, stdout, stderr))]
        self._passed = dict(pass_fds) if isinstance(pass_fds, dict) else {fd: fd for fd in _checked_pass_fds(pass_fds)}
        self.passed = len(self._passed)
        self.terminal_fd: int | None = None  # This is the agent's number for its controlling terminal.
        self.has_job_control = False  # See `StreamSpec`.
        self.theirs: dict[int, int] = {}  # This maps each of the agent's numbers to our descriptor for it.
        self.ours: dict[int, int] = {}  # This maps 0, 1 or 2 to our end of that stream.
        self._made: list[int] = []
        given = dict(enumerate(self._wishes)) | self._passed
        self.file_numbers = [number for number, fd in given.items() if fd >= 0 and stat.S_ISREG(os.fstat(fd).st_mode)]

    def open(self) -> None:
        self.close()
        terminal = self._open_terminal() if self.is_terminal else None
        for number, wish in enumerate(self._wishes):
            if wish == PIPE and terminal is not None:
                self.theirs[number] = terminal
            elif wish == PIPE:
                read_fd, write_fd = os.pipe()
                self.theirs[number] = write_fd if number else read_fd
                self.ours[number] = read_fd if number else write_fd
                self._made.append(self.theirs[number])
                if number == 0:
                    _inputs[write_fd] = os.fstat(write_fd)
            elif wish == STDOUT and 1 in self.theirs:
                self.theirs[number] = self.theirs[1]
            elif wish >= 0:
                self.theirs[number] = wish
        self.theirs.update(self._passed)

    def close_theirs(self) -> None:
        self.theirs = {}
        while self._made:
            os.close(self._made.pop())

    def close(self) -> None:
        self.close_theirs()
        while self.ours:
            os.close(self.ours.popitem()[1])

    def _open_terminal(self) -> int:
        import termios

        if PIPE not in self._wishes:
            raise SandboxPolicyError("pty=True needs a stream for the terminal. Leave stdin or stdout at its default.")
        self.ours[1], terminal = os.openpty()
        self._made.append(terminal)
        self.ours[0] = os.dup(self.ours[1])
        termios.tcsetwinsize(terminal, (24, 80))
        self.terminal_fd = self._wishes.index(PIPE)
        return terminal


def _checked(number: int, wish: Any, pty: bool) -> int:
    name = _NAMES[number]
    if wish is None:
        if pty and number == 0:
            return PIPE
        return number if _is_open(number) else DEVNULL
    if type(wish) is int and (wish in (PIPE, DEVNULL) or (wish == STDOUT and number == 2)):
        return wish
    try:
        fd: int = wish if type(wish) is int else wish.fileno()
    except (AttributeError, OSError, ValueError):
        fd = -1
    if fd < 0 or not _is_open(fd):
        raise SandboxPolicyError(
            f"{name} must be PIPE, DEVNULL, None, an open file or its descriptor, not {wish!r:.80}."
        )
    return fd


def _checked_pass_fds(pass_fds: Any) -> list[int]:
    fds: list[Any] = list(pass_fds) if hasattr(pass_fds, "__iter__") else [None]
    if not all(isinstance(fd, int) and fd >= 0 and _is_open(fd) for fd in fds):
        raise SandboxPolicyError(f"pass_fds must list open descriptors, not {pass_fds!r:.80}.")
    if len(fds) > MOST_FDS - 4:
        raise SandboxPolicyError(f"pass_fds can hold at most {MOST_FDS - 4} descriptors, not {len(fds)}.")
    return [int(fd) for fd in fds if fd > 2]


def _is_open(fd: int) -> bool:
    try:
        os.get_inheritable(fd)
    except (OSError, OverflowError):
        return False
    return True


def _let_go_of_inputs() -> None:
    """In a fork of the caller, or an agent would see no end of its input while that lives. The numbers stay taken."""
    while _inputs:
        fd, status = _inputs.popitem()
        try:
            if os.path.samestat(os.fstat(fd), status):
                unwritable_fd = os.open(os.devnull, os.O_RDONLY)
                os.dup2(unwritable_fd, fd, inheritable=False)
                os.close(unwritable_fd)
        except OSError:
            pass


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_of_inputs)
