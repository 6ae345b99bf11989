"""Fork and exec, with everything in force before the program's first instruction."""

from __future__ import annotations

import fcntl
import os
import resource
import termios
import time

from governor._kernel import calls
from governor.errors import SandboxNotAvailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ctypes
    from collections.abc import Callable
    from typing import NoReturn

    Rlimits = list[tuple[int, tuple[int, int]]]

_oom_score: tuple[int, bytes] | None = None  # the open file, and our own value
_last_env: dict[bytes, bytes] = {}
_last_env_array = calls.string_array([])


class Child:
    """A program ready to start. All is worked out beforehand, since each page that a fork touches must be copied."""

    def __init__(self, path: bytes, argv: list[bytes], env: dict[bytes, bytes]) -> None:
        self.path = path
        self._argv = calls.string_array(argv)
        self._env = _env_array(env)
        self.name = os.fsdecode(argv[0])
        self.fds: dict[int, int] = {}  # the number in the child: ours. A standard stream left out is /dev/null
        self.umask = 0o022
        self.released_at = 0.0  # on the monotonic clock
        self.cwd_fd: int | None = None
        self.rlimits: Rlimits = []
        self.process_group: int | None = None  # None is a session of its own
        self.terminal_fd: int | None = None  # in the child: its controlling terminal

    def start_in(self, cgroup_fd: int | None, admit: Callable[[int], None] | None = None) -> int:
        """Start it, in a cgroup if one is given. `admit` moves it there where clone3 can't."""
        return self._start(cgroup_fd, None) or self.start_after(admit)

    def start_after(self, admit: Callable[[int], None] | None) -> int:
        """Fork, and hold the child back until `admit` has returned."""
        return self._start(None, admit or _admit_anywhere)

    def _start(self, cgroup_fd: int | None, admit: Callable[[int], None] | None) -> int:
        """The pid, once the exec has succeeded. 0 if, with no `admit`, clone3 was refused."""
        self._has_high_fds = max(self.fds, default=0) > 2
        failure_read, failure_write = os.pipe()
        gate_read, gate_write = os.pipe() if admit else (-1, -1)
        try:
            self.released_at = time.monotonic()
            _be_first_oom_victim(True)
            try:
                pid = os.fork() if admit else calls.clone(cgroup_fd)
                if pid == 0:
                    self._become_agent(failure_write, gate_read, gate_write)
            finally:
                _be_first_oom_victim(False)
            os.close(failure_write)
            failure_write = -1
            if pid is None:
                return 0
            try:
                if admit:
                    admit(pid)
                    self.released_at = time.monotonic()
                    os.write(gate_write, b"!")
                if failure := os.read(failure_read, 500):
                    raise self._error(failure.decode())
            except BaseException:
                os.kill(pid, 9)
                os.waitpid(pid, 0)
                raise
            return pid
        finally:
            for fd in (failure_read, failure_write, gate_read, gate_write):
                if fd >= 0:
                    os.close(fd)

    def _become_agent(self, failure_fd: int, gate_read: int, gate_write: int) -> NoReturn:
        try:
            calls.die_with_parent()
            if self.process_group is None:
                os.setsid()
            else:
                os.setpgid(0, self.process_group)
            if self.cwd_fd is not None:
                os.fchdir(self.cwd_fd)
            os.umask(self.umask)
            if gate_read >= 0:
                os.close(gate_write)
                if not os.read(gate_read, 1):
                    os._exit(127)
            fds = self.fds
            if self._has_high_fds:  # a number wanted for one descriptor may hold another: step clear of them all
                clear = max(fds) + 1
                failure_fd = fcntl.fcntl(failure_fd, fcntl.F_DUPFD_CLOEXEC, clear)
                fds = {number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, clear) for number, fd in fds.items()}
            for number, fd in fds.items():
                os.dup2(fd, number)
            if self.terminal_fd is not None:
                fcntl.ioctl(self.terminal_fd, termios.TIOCSCTTY, 0)
            for which, bounds in self.rlimits:
                resource.setrlimit(which, bounds)
            os.write(failure_fd, b"%d" % calls.execve(self.path, self._argv, self._env))
        except BaseException as error:
            os.write(failure_fd, repr(error).encode())
        finally:
            os._exit(127)

    def _error(self, failure: str) -> Exception:
        if failure.isdigit():
            return OSError(int(failure), os.strerror(int(failure)), self.name)
        return SandboxNotAvailable(f"The process for {self.name!r} could not be set up: {failure}.")


def _be_first_oom_victim(first: bool) -> None:
    """For the child to inherit, so that a host short of memory takes an agent before its supervisor or its anchor."""
    global _oom_score
    try:
        if _oom_score is None:
            fd = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            _oom_score = fd, os.read(fd, 16)
        os.write(_oom_score[0], b"1000" if first else _oom_score[1])
    except OSError:
        pass  # not Linux, or a container forbids it


def _admit_anywhere(pid: int) -> None:
    """For a child that may stay in our own cgroup."""


def _env_array(env: dict[bytes, bytes]) -> ctypes.Array[ctypes.c_char_p]:
    global _last_env, _last_env_array
    if env != _last_env:
        _last_env, _last_env_array = env, calls.string_array(list(map(b"=".join, env.items())))
    return _last_env_array
