"""The spawner, which starts a box's commands and opens its files from inside the view, and the init beside it.

The spawner is a fork of the keeper with a command's rights and no more. It is the parent of every main process, and
so it gets the true wait status of each. Orphans fall to it too, except under bubblewrap: there they fall to the init,
the first process of the PID namespace, which no signal from inside can harm. Both report each process that they reap.
In the view they can import nothing.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NoReturn

from governor import errors
from governor._images.users import User
from governor._isolation.base import Isolation
from governor._isolation.renames import questions
from governor._keeper.processes import opening
from governor._keeper.processes.users import acting_as, find_user
from governor._linux import calls, children, files, job_control, mark, program, signals, spawn
from governor._linux.command_line import rewrite_command_line
from governor._linux.constants import O_PATH
from governor._linux.descendants import all_below
from governor._linux.namespaces import join
from governor._protocol.connection import Connection, Message
from governor._protocol.messages import Crashed, Error, Value
from governor._protocol.spawning import (
    Enter,
    JobStopped,
    ListenToRenames,
    MakeInit,
    OpenInView,
    OpenMount,
    Reaped,
    ReapNow,
    Spawn,
    Spawned,
)
from governor._protocol.specs import BoxSpec
from governor._text.names import INIT_NAME, SPAWNER_NAME, printable

_SHELLS = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/usr/bin/sh")


def child_for(request: Spawn, fds: list[int], env: Mapping[bytes, bytes], folder_fd: int | None) -> spawn.Child:
    """Raises as `subprocess` does if there is no such program."""
    env = {**env, **request.extra_env} if request.extra_env else env
    child = spawn.Child(next(program.candidates(request.argv[0], env, folder_fd)), request.argv, env)
    child.fds = dict(zip(request.numbers, fds, strict=False))
    child.terminal_fd = request.terminal_number
    child.cwd_fd = folder_fd
    child.rlimits = request.rlimits
    child.oom_score = request.oom_score
    child.ignores_hangup = request.ignores_hangup
    child.needs_fork = request.needs_fork
    return child


def become_spawner(spec: BoxSpec, isolation: Isolation, fds: list[int], kept_fds: list[int], has_tty: bool) -> NoReturn:
    """In a fork of the keeper. `fds` are its end of its connection, and then the init's if there is to be one."""
    try:
        connections = [Connection.adopt(fd) for fd in fds]
        with _reporting_bugs(connections[0]):
            signal.set_wakeup_fd(-1)
            files.close_all_above(2, keep=[*fds, *kept_fds])
            if spec.is_lasting or spec.policy.new_session or has_tty:
                os.setsid()
            else:  # A command can join the caller's process group only from the caller's session.
                os.setpgid(0, 0)
            os.umask(spec.umask)
            _Spawner(spec, isolation, *connections).serve()
    finally:
        os._exit(1)


@contextlib.contextmanager
def _reporting_bugs(keeper: Connection) -> Iterator[None]:
    """A helper has no stderr, so it sends the keeper the traceback of whatever ends it."""
    try:
        yield
    except Exception as error:
        keeper.tell_whole(Crashed(errors.traceback_of(error)))


class _Helper:
    """What the spawner and the init share."""

    def __init__(self, name: bytes, isolation: Isolation, keeper: Connection) -> None:
        self._isolation = isolation
        self._plan = isolation.plan
        self._keeper = keeper
        self._fds: list[int] = []  # Those of the request in hand.
        self._poller = select.poll()
        self._duties: dict[int, Callable[[], None]] = {}
        self._wakeup_fd = signals.wakeup_fd()
        self._take_on({keeper.fd: self._hear, self._wakeup_fd: self._reap})
        children.adopt_orphans(name)

    def serve(self) -> None:
        """Until the keeper has gone."""
        while self._keeper.is_open:
            for fd, _ in self._poller.poll():
                self._duties[fd]()

    def _take_on(self, duties: dict[int, Callable[[], None]]) -> None:
        self._duties.update(duties)
        for fd in duties:
            self._poller.register(fd, select.POLLIN)

    def _hear(self) -> None:
        for request in self._keeper.hear():
            try:
                self._answer(request)
            except errors.EXPECTED as error:
                self._keeper.tell_whole(Error.of(error))
            finally:
                while self._fds:
                    os.close(self._fds.pop())

    def _answer(self, request: Message) -> None:
        if isinstance(request, ReapNow):
            self._reap()
            self._keeper.tell_whole(Value())
        elif isinstance(request, Enter):
            own_mark = request.rlimits.get(mark.RLIMIT_LOCKS)
            if own_mark:
                resource.setrlimit(mark.RLIMIT_LOCKS, own_mark)
            shell = self._enter(self._namespaces_of(request), request.rlimits)
            calls.hide_from_peers()  # Our memory is a copy of the keeper's, which has served other boxes.
            self._keeper.tell_whole(Value(shell))

    def _namespaces_of(self, request: MakeInit | Enter) -> dict[str, int]:
        self._fds = self._keeper.take_fds(len(request.namespaces))
        return dict(zip(request.namespaces, self._fds, strict=True))

    def _enter(self, namespaces: dict[str, int], rlimits: spawn.Rlimits) -> str | None:
        raise NotImplementedError

    def _reap(self) -> None:
        signals.drain(self._wakeup_fd)
        for ending in children.reap():
            self._report(ending)

    def _report(self, ending: children.Ending) -> None:
        self._keeper.tell_whole(Reaped(tuple(ending)))


class _Init(_Helper):
    def _enter(self, namespaces: dict[str, int], rlimits: spawn.Rlimits) -> None:
        self._isolation.enter_as_init(namespaces)


class _Spawner(_Helper):
    def __init__(
        self, spec: BoxSpec, isolation: Isolation, keeper: Connection, inits: Connection | None = None
    ) -> None:
        super().__init__(SPAWNER_NAME, isolation, keeper)
        self._spec = spec
        self._inits_connection = inits
        self._renames_fd: int | None = None
        self._job: job_control.Job | None = None
        spawn.open_oom_score()

    def serve(self) -> None:
        try:
            super().serve()
        finally:  # An init takes its namespace with it. Without one, nobody else may be left to end the commands.
            while not self._isolation.has_init and children.kill_all([p for p in all_below(os.getpid()) if p.is_alive]):
                pass

    def _answer(self, request: Message) -> None:
        if isinstance(request, Spawn):
            self._fds = self._keeper.take_fds(len(request.numbers) + request.has_cgroup_fd)
            with self._as_user(request.user) as user:
                spawned = self._spawn(request, user)
            self._keeper.tell_whole(spawned)
        elif isinstance(request, OpenInView):
            self._fds = self._keeper.take_fds(request.has_cgroup_fd)
            with self._as_user(request.user) as user:
                fd = self._open(request._replace(path=_expanded(request.path, user)))
            self._keeper.tell_whole(Value(), [fd])
        elif isinstance(request, OpenMount):
            self._fds = [os.open(request.path, O_PATH)]
            self._keeper.tell_whole(Value(), self._fds)
        elif isinstance(request, ListenToRenames):
            self._fds = [self._renames_fd or questions.listen()]
            self._keeper.tell_whole(Value(), self._fds)
        elif isinstance(request, MakeInit):
            self._keeper.tell_whole(Value(self._fork_init(self._namespaces_of(request))))
        else:
            super()._answer(request)

    def _reap(self) -> None:
        super()._reap()
        if self._job and self._job.has_stopped():
            self._keeper.tell_whole(JobStopped(self._job.pid))

    def _report(self, ending: children.Ending) -> None:
        if self._job and self._job.pid == ending.pid:
            self._job.close()
            self._job = None
        super()._report(ending)

    def _enter(self, namespaces: dict[str, int], rlimits: spawn.Rlimits) -> str | None:
        spawn.keep_rlimits(rlimits, least_file_bytes=0)
        if self._plan.ids:  # Setuid programs work in an image, so there a filter takes a capability that we soon drop.
            with contextlib.suppress(OSError):
                self._renames_fd = questions.listen()
        self._isolation.enter(namespaces)
        self._take_on(self._isolation.duties())
        if self._plan.ids:
            find_user(self._plan.user, self._plan.ids, self._plan.user_ids)
            if not os.path.isdir(self._plan.workdir):
                raise errors.SandboxPolicyError(
                    f"The working folder {printable(self._plan.workdir)} is not in the image. Name another."
                )
        return next((shell for shell in _SHELLS if os.access(shell, os.X_OK)), None)

    def _fork_init(self, namespaces: dict[str, int]) -> int:
        connection = self._inits_connection
        assert connection
        join(namespaces)
        calls.unshare(calls.NEW_PIDS)
        pid = os.fork()
        if pid:
            connection.close()
            return pid
        try:
            with _reporting_bugs(connection):
                signal.set_wakeup_fd(-1)
                files.close_all_above(2, keep=[connection.fd])
                os.setsid()
                rewrite_command_line(lambda _: [INIT_NAME])  # Or a command's `pgrep -f python` would find it.
                _Init(INIT_NAME, self._isolation, connection).serve()
        finally:
            os._exit(1)

    def _open(self, request: OpenInView) -> int:
        try:
            fd = opening.open_regular(request.path, request.size_to_write is not None)
        except OSError as error:
            workdir = os.fsencode(self._plan.workdir)
            if request.path.startswith(workdir + b"/"):
                opening.check_workdir(workdir, error)
            raise
        self._fds.append(fd)
        if request.has_cgroup_fd and request.size_to_write and calls.is_in_memory(fd):
            with self._as_cgroups_owner():
                opening.charge(fd, request.size_to_write, self._fds[0])
        return fd

    def _spawn(self, request: Spawn, user: User | None) -> Spawned:
        fds = self._fds
        folder = _expanded(os.fsencode(request.folder), user)
        cgroup_fd = fds[-1] if request.has_cgroup_fd else None
        try:
            if request.makes_folder:
                os.makedirs(request.folder, exist_ok=True)
            folder_fd = os.open(folder + b"/.", O_PATH)
        except OSError as error:
            raise OSError(error.errno, error.strerror, request.folder) from None
        fds.append(folder_fd)
        child = child_for(request, fds, {b"HOME": user.home, **self._plan.env} if user else self._plan.env, folder_fd)
        child.umask = self._spec.umask
        if user and user.uid and self._isolation.own_users_fd is not None:
            child.user_namespace_fd = self._isolation.own_users_fd
            child.forbids_new_privileges = True  # Entering a user namespace lifts the bound on capabilities.
        try:
            if request.joins_callers_group:
                os.setpgid(0, self._spec.process_group)
                child.process_group = spawn.INHERITED
            if request.has_job_control and not self._job and job_control.leads_session():
                pid = self._start_job(child, cgroup_fd)
            else:
                pid = self._start(child, cgroup_fd)
        except FileNotFoundError as error:
            raise program.explained(error, child.path, folder_fd) from None
        finally:
            if request.joins_callers_group:
                os.setpgid(0, 0)
        return Spawned(pid=pid, released_at=child.released_at)

    def _start(self, child: spawn.Child, cgroup_fd: int | None) -> int:
        if cgroup_fd is None:
            return child.start_in(None)
        child.as_real_user = self._is_root_in_disguise()
        with self._as_cgroups_owner():
            return child.start_in(cgroup_fd, partial(opening.admit, cgroup_fd=cgroup_fd))

    def _start_job(self, child: spawn.Child, cgroup_fd: int | None) -> int:
        assert child.terminal_fd is not None
        job = job_control.Job(child.fds[child.terminal_fd])
        child.is_job = True
        try:
            job.pid = self._start(child, cgroup_fd)
        except BaseException:
            job.close()
            raise
        self._job = job
        return job.pid

    @contextlib.contextmanager
    def _as_user(self, name: str | None) -> Iterator[User | None]:
        """In an image, act as that user, or as the image's own."""
        if not self._plan.ids:
            yield None
            return
        user = find_user(name or self._plan.user, self._plan.ids, self._plan.user_ids)
        with acting_as(user):
            yield user

    def _is_root_in_disguise(self) -> bool:
        return bool(self._plan.owner or (self._plan.ids and os.getuid()))

    @contextlib.contextmanager
    def _as_cgroups_owner(self) -> Iterator[None]:
        """The user that we act as may not put a process in the caller's cgroups."""
        is_disguised = self._is_root_in_disguise()
        if is_disguised:
            os.seteuid(0)
        try:
            yield
        finally:
            if is_disguised:
                os.seteuid(os.getuid())


def _expanded(path: bytes, user: User | None) -> bytes:
    """The keeper leaves `~` to us if HOME depends on the user."""
    return user.home + path[1:] if user and path.startswith(b"~") else path
