"""The process that starts a lasting box's commands and opens its files, from inside the view.

It is a fork of the keeper with a command's rights and no more. Under bubblewrap it stays outside the PID namespace, so
commands can neither see nor signal it, and it gets the true wait status of each. In the view it can import nothing.
"""

from __future__ import annotations

import os
import resource
import select
from functools import partial

from governor import errors
from governor._keeper import opening
from governor._kernel import calls, files, mark, procfs, program, signals, spawn
from governor._kernel.tree import kill_all, reap
from governor._protocol.connection import Connection
from governor._protocol.messages import Error, Value
from governor._protocol.spawning import Enter, OpenInView, Reaped, Spawn, Spawned
from governor._values.names import SPAWNER_NAME

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import TypeVar

    from governor._isolation.base import Isolation
    from governor._protocol.connection import Message

    Result = TypeVar("Result")
else:
    import _signal as signal

_SHELLS = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/usr/bin/sh")


def fork_spawner(isolation: Isolation) -> tuple[int, Connection]:
    ours, their_fd = Connection.pair()
    try:
        if not (pid := os.fork()):
            try:
                signal.set_wakeup_fd(-1)
                files.close_all_above(2, keep=their_fd)
                Spawner(Connection.adopt(their_fd), isolation).serve()
            finally:
                os._exit(1)
    except OSError as error:
        ours.close()
        raise errors.SandboxNotAvailable(
            f"Governor's helper could not fork: {error.strerror}. Raise this user's or service's limit on processes."
        ) from None
    finally:
        os.close(their_fd)
    return pid, ours


class Spawner:
    def __init__(self, keeper: Connection, isolation: Isolation) -> None:
        self._keeper = keeper
        self._isolation = isolation
        self._has_holder = False
        self._io_fd = os.open("/proc/self/io", os.O_RDONLY) if procfs.COUNTS_WRITES else None
        self._io = (0, 0)
        os.setsid()
        os.umask(isolation.spec.umask)
        calls.become_subreaper(SPAWNER_NAME)
        spawn.open_oom_score()

    def serve(self) -> None:
        """Until the keeper has gone."""
        keeper, wakeup_fd = self._keeper, signals.wakeup_fd()
        poller = select.poll()
        poller.register(keeper.fd, select.POLLIN)
        poller.register(wakeup_fd, select.POLLIN)
        try:
            while keeper.is_open:
                for fd, _ in poller.poll():
                    if fd == wakeup_fd:
                        signals.drain(fd)
                        self._reap()
                    else:
                        for request in keeper.hear():
                            self._answer(request)
        finally:
            while not self._has_holder and kill_all([one for one in procfs.Descendants().find() if one.is_alive]):
                pass

    def _answer(self, request: Message) -> None:
        fds: list[int] = []
        try:
            if isinstance(request, Spawn):
                fds = self._keeper.take_fds(len(request.numbers) + request.has_cgroup_fd)
                self._keeper.tell_whole(self._spawn(request, fds))
            elif isinstance(request, OpenInView):
                fds = self._keeper.take_fds(request.has_cgroup_fd)
                fds.append(self._open(request))
                if request.has_cgroup_fd and request.size_to_write and calls.is_in_memory(fds[-1]):
                    size_bytes = request.size_to_write
                    self._as_cgroups_owner(lambda: opening.charge(fds[-1], size_bytes, fds[0]))
                self._keeper.tell_whole(Value(), fds[-1:])
            elif isinstance(request, Enter):
                self._keeper.tell_whole(self._enter(request))
        except errors.EXPECTED as error:
            self._keeper.tell_whole(Error.of(error))
        finally:
            for fd in fds:
                os.close(fd)

    def _open(self, request: OpenInView) -> int:
        try:
            return opening.open_regular(request.path, request.size_to_write is not None)
        except OSError as error:
            if request.path.startswith((workdir := os.fsencode(self._isolation.workdir)) + b"/"):
                opening.check_workdir(workdir, error)
            raise

    def _enter(self, request: Enter) -> Value:
        if own_mark := request.rlimits.get(mark.RLIMIT_LOCKS):
            resource.setrlimit(mark.RLIMIT_LOCKS, own_mark)
        spawn.keep_rlimits(request.rlimits, least_file_bytes=0)
        self._isolation.enter(request.holder_pid)
        self._has_holder = request.holder_pid is not None
        calls.hide_from_peers()
        return Value(next((shell for shell in _SHELLS if os.access(shell, os.X_OK)), None))

    def _spawn(self, request: Spawn, fds: list[int]) -> Spawned:
        env = self._isolation.env | request.extra_env if request.extra_env else self._isolation.env
        cgroup_fd = fds[-1] if request.has_cgroup_fd else None
        try:
            if request.makes_folder:
                os.makedirs(request.folder, exist_ok=True)
            folder_fd = os.open(request.folder + "/.", getattr(os, "O_PATH", os.O_RDONLY))
        except OSError as error:
            raise OSError(error.errno, error.strerror, request.folder) from None
        fds.append(folder_fd)
        child = spawn.Child(next(program.candidates(request.argv[0], env, folder_fd)), request.argv, env)
        child.fds, child.terminal_fd = dict(zip(request.numbers, fds, strict=False)), request.terminal_number
        child.cwd_fd, child.umask = folder_fd, self._isolation.spec.umask
        child.rlimits, child.oom_score = request.rlimits, request.oom_score
        child.ignores_hangup = request.ignores_hangup
        try:
            if cgroup_fd is None:
                pid = child.start_in(None)
            else:
                child.as_real_user, child.is_short_of_memory = bool(self._isolation.owner), request.is_short_of_memory
                pid = self._as_cgroups_owner(
                    lambda: child.start_in(cgroup_fd, partial(opening.admit, cgroup_fd=cgroup_fd))
                )
        except FileNotFoundError as error:
            raise program.explained(error, child.path, folder_fd) from None
        return Spawned(pid, child.released_at)

    def _as_cgroups_owner(self, action: Callable[[], Result]) -> Result:
        """Under `as_owner` we act as a user, who may not put a process in root's cgroups."""
        if not (owner := self._isolation.owner):
            return action()
        os.seteuid(0)
        try:
            return action()
        finally:
            os.seteuid(owner[0])

    def _reap(self) -> None:
        try:
            while ended := calls.ended_child():
                number = mark.mark_on(ended[0])  # Only a process that has yet to be reaped can be asked.
                self._keeper.tell_whole(Reaped(number, *reap(*ended), *self._new_writes()))
        except ChildProcessError:
            pass

    def _new_writes(self) -> tuple[int, int]:
        """A reaped child's figures are added to ours, and we write next to nothing ourselves."""
        if self._io_fd is None:
            return 0, 0
        words, before = os.pread(self._io_fd, 512, 0).split(), self._io
        self._io = int(words[11]), int(words[3])
        return self._io[0] - before[0], self._io[1] - before[1]
