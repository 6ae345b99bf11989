"""Starting a program, with everything in force before its first instruction.

Forking Python is most of the cost of a launch. So where a child can inherit all that it needs from this process, we
take that on for a moment and call posix_spawn, which copies nothing. Any other child is forked, and sets itself up.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import resource
import signal
import stat
import termios
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from governor._linux import calls, job_control, posix_spawn
from governor._policy.limits import RLIMIT_NAMES
from governor.errors import SandboxNotAvailable

Rlimits = Mapping[int, tuple[int, int]]

INHERITED = posix_spawn.INHERITED
RLIMIT_KINDS: tuple[int, ...] = tuple(getattr(resource, name) for name in RLIMIT_NAMES if hasattr(resource, name))
FIRST_VICTIM = 1000  # This is the highest oom_score_adj.
_UNSAFE_FOR_US = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
_FILES_THAT_WE_NEED = 256
# Until its exec, a child of posix_spawn shares our memory, so the OOM killer won't kill it, and we are blocked. In a
# cgroup with less room than this the launch could hang, so the child is forked instead.
ROOM_TO_SPAWN_BYTES = 4 << 20

_oom_score: tuple[int, bytes] | None = None  # This holds the descriptor of oom_score_adj, and our own value.
_own_rlimits: dict[int, tuple[int, int]] = {}
_last_env: Mapping[bytes, bytes] = {}
_last_env_array = calls.string_array([])


class Child:
    """A program that is ready to start."""

    def __init__(self, path: bytes, argv: list[bytes], env: Mapping[bytes, bytes]) -> None:
        self.path = path
        self._argv = argv
        self._env = env
        self.name = os.fsdecode(argv[0])
        # Each number in the child maps to a descriptor of ours. A standard stream that is left out is /dev/null.
        self.fds: dict[int, int] = {}
        self.umask = 0o022
        self.released_at = 0.0  # This is when the child was let run, on the monotonic clock.
        self.cwd_fd: int | None = None
        self.rlimits: Rlimits = {}
        self.oom_score: int | None = FIRST_VICTIM  # With None, the child inherits our score.
        # None gives the child a session of its own, and INHERITED keeps it in our group.
        self.process_group: int | None = None
        self.terminal_fd: int | None = None  # This is the number, in the child, of its controlling terminal.
        self.is_job = False  # Our session has that terminal already, and the child is to be its foreground job.
        self.ignores_hangup = False  # This applies only to a child with a terminal.
        # This is set when our effective uid is root only so that we can put the child in a cgroup.
        self.as_real_user = False
        # The child's cgroup may have less than ROOM_TO_SPAWN_BYTES to give, or may share its memory limit with us.
        self.needs_fork = False
        self.forbids_new_privileges = False  # A setuid program then runs as an ordinary one.
        self.user_namespace_fd: int | None = None

    def start_in(self, cgroup_fd: int | None, admit: Callable[[int], None] | None = None) -> int:
        """Start the child, in a cgroup if one is given. Where clone3 can't put it there, `admit` moves it."""
        self.rlimits = {which: bounds for which, bounds in self.rlimits.items() if bounds != own_rlimit(which)}
        if cgroup_fd is None:
            if self._can_inherit():
                return self._spawn(None)
        elif not stat.S_ISDIR(os.fstat(cgroup_fd).st_mode):
            # It is the cgroup's cgroup.procs. clone3 would refuse it only after using up a pid, and in an image a
            # one-off run's command must have the first one after the init's.
            return self.start_after(admit)
        elif posix_spawn.CAN_ENTER_CGROUP and not self.needs_fork and self._can_inherit():
            try:
                return self._spawn(cgroup_fd)
            except OSError as error:
                # The error may be the cgroup's or the program's. Trying again with a fork tells which.
                if error.errno == errno.EAGAIN:  # A second clone3 would be counted as a second refused fork.
                    return self.start_after(admit)
        return self._fork(cgroup_fd, None) or self.start_after(admit)

    def start_after(self, admit: Callable[[int], None] | None) -> int:
        """Fork, and hold the child back until `admit` has returned."""
        return self._fork(None, admit or _admit_anywhere)

    def _can_inherit(self) -> bool:
        if self.terminal_fd is not None or self.forbids_new_privileges or self.user_namespace_fd is not None:
            return False
        if not self.fds.keys().isdisjoint(self.fds.values()):
            return False
        for which, (_, hard) in self.rlimits.items():
            # We couldn't raise a hard limit again afterwards, and might not survive a limit on our own memory.
            if hard != own_rlimit(which)[1] or which in _UNSAFE_FOR_US:
                return False
        most_files = self.rlimits.get(resource.RLIMIT_NOFILE, own_rlimit(resource.RLIMIT_NOFILE))[0]
        return calls.IS_LINUX and max((2, *self.fds, *self.fds.values())) < most_files

    def _spawn(self, cgroup_fd: int | None) -> int:
        argv, env = calls.string_array(self._argv), _env_array(self._env)
        umask = os.umask(self.umask)
        set_oom_score(self.oom_score)
        try:
            for which, bounds in self.rlimits.items():
                resource.setrlimit(which, bounds)
            if self.cwd_fd is not None:
                os.fchdir(self.cwd_fd)
            self.released_at = time.monotonic()
            return posix_spawn.spawn(self.path, argv, env, self.fds, self.process_group, cgroup_fd, self.as_real_user)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None
        finally:
            for which in self.rlimits:
                resource.setrlimit(which, own_rlimit(which))
            set_oom_score(None)
            os.umask(umask)
            os.chdir("/")

    def _fork(self, cgroup_fd: int | None, admit: Callable[[int], None] | None) -> int:
        """Fork and exec, and return the pid once the exec has succeeded.

        Without `admit` this uses clone3, and returns 0 if that is refused. Either way the child waits at a gate until
        we have our own OOM score back. Before that, a child that used up a limit of ours could have us killed.
        """
        # Everything is prepared before the fork, because each page that the child writes to must be copied.
        self._has_high_fds = max(self.fds, default=0) > 2
        self._arrays = calls.string_array(self._argv), _env_array(self._env)
        failure_read, failure_write = os.pipe()
        gate_read, gate_write = os.pipe()
        try:
            set_oom_score(self.oom_score)
            try:
                pid = os.fork() if admit else calls.clone(cgroup_fd)
                if pid == 0:
                    self._become_agent(failure_write, gate_read, gate_write)
            finally:
                set_oom_score(None)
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
            if self.as_real_user:
                os.seteuid(os.getuid())
            if self.user_namespace_fd is not None:
                calls.setns(self.user_namespace_fd)
            calls.die_with_parent()
            if self.is_job:
                os.setpgid(0, 0)
            elif self.process_group is None:
                os.setsid()
            elif self.process_group != INHERITED:
                os.setpgid(0, self.process_group)
            if self.cwd_fd is not None:
                os.fchdir(self.cwd_fd)
            os.umask(self.umask)
            os.close(gate_write)
            if not os.read(gate_read, 1):
                os._exit(127)
            if self.forbids_new_privileges:
                calls.forbid_new_privileges()
            fds = self.fds
            # A target number may still hold another source, so all the sources are first moved above the targets.
            if self._has_high_fds:
                clear = max(fds) + 1
                failure_fd = fcntl.fcntl(failure_fd, fcntl.F_DUPFD_CLOEXEC, clear)
                fds = {number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, clear) for number, fd in fds.items()}
            for number, fd in fds.items():
                os.dup2(fd, number)
            if self.terminal_fd is not None:
                if self.is_job:
                    job_control.take_foreground(self.terminal_fd)
                else:
                    fcntl.ioctl(self.terminal_fd, termios.TIOCSCTTY, 0)
                if self.ignores_hangup:
                    signal.signal(signal.SIGHUP, signal.SIG_IGN)
            for which, bounds in self.rlimits.items():
                resource.setrlimit(which, bounds)
            os.write(failure_fd, b"%d" % calls.execve(self.path, *self._arrays))
        except BaseException as error:
            os.write(failure_fd, repr(error).encode())
        finally:
            os._exit(127)

    def _error(self, failure: str) -> Exception:
        if failure.isdigit():
            return OSError(int(failure), os.strerror(int(failure)), self.name)
        return SandboxNotAvailable(f"The process for {self.name!r} could not be set up: {failure}.")


def own_rlimit(which: int) -> tuple[int, int]:
    if which not in _own_rlimits:
        _own_rlimits[which] = resource.getrlimit(which)
    return _own_rlimits[which]


def keep_rlimits(rlimits: Rlimits, least_file_bytes: int) -> None:
    """Lower our own hard limits to these for good, so that children of posix_spawn can inherit them.

    A limit under which this process could not work is skipped.
    """
    floors = {resource.RLIMIT_NOFILE: _FILES_THAT_WE_NEED, resource.RLIMIT_FSIZE: least_file_bytes}
    for which, (_, hard) in rlimits.items():
        if hard != own_rlimit(which)[1] and hard >= floors.get(which, 0) and which in (*floors, resource.RLIMIT_CORE):
            resource.setrlimit(which, (hard, hard))
            _own_rlimits[which] = (hard, hard)


def set_oom_score(score: int | None) -> None:
    """Set our own oom_score_adj for a child to inherit, or restore it with None.

    A host that is short of memory then kills an agent before it kills one of Governor's helpers.
    """
    try:
        if _oom_score is None:
            open_oom_score()
        if _oom_score is not None:
            os.write(_oom_score[0], _oom_score[1] if score is None else b"%d" % score)
    except OSError:
        pass  # This is not Linux, or a container forbids it.


def open_oom_score() -> None:
    """Open our oom_score_adj. A fork that will start children calls this while /proc still shows it."""
    global _oom_score
    _oom_score = None
    try:
        fd = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        _oom_score = fd, os.read(fd, 16)
    except OSError:
        pass


def _admit_anywhere(pid: int) -> None:
    """Do nothing, for a child that may stay in our own cgroup."""


def _env_array(env: Mapping[bytes, bytes]) -> ctypes.Array[ctypes.c_char_p]:
    global _last_env, _last_env_array
    if env != _last_env:
        _last_env, _last_env_array = env, calls.string_array(list(map(b"=".join, env.items())))
    return _last_env_array
