"""The process that keepers are forked from. It lets a stopped one go on, and cleans up after one that dies."""

from __future__ import annotations

import gc
import importlib
import os
import resource
import select
import time
from typing import NoReturn

from governor import _sweep as sweep
from governor._keeper.processes.keeper import Keeper
from governor._keeper.processes.site import Site
from governor._keeper.processes.stopped import StoppedKeepers
from governor._limits.base import Backend
from governor._limits.choice import choose, remove_pool
from governor._linux import calls, files, mark, signals
from governor._linux.children import kill_all
from governor._linux.descendants import all_below
from governor._linux.process_tree import KILL_WAIT_S
from governor._linux.waiting import NEVER, wait_until
from governor._network.door import Door
from governor._pool import membership
from governor._protocol.connection import Connection
from governor._protocol.messages import NewKeeper, Unborn
from governor._text.names import TEMPLATE_NAME
from governor.errors import EXPECTED

_CALLER_FD = 3
_RETRY_S = 30  # A fallback is chosen anew after this long, since a supervisor can start before its user's bus.
_MOST_FILES = 1 << 16


def main(caller_pid: int, backend_name: str) -> NoReturn:
    gc.freeze()  # The imports ran with the collector off, since they make no garbage.
    gc.enable()
    os.set_inheritable(_CALLER_FD, False)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files.close_all_above(_CALLER_FD)
    try:
        most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    except (OSError, ValueError):
        pass
    os.chdir("/")
    os.umask(0o022)
    signals.take_over()
    calls.become_subreaper(TEMPLATE_NAME)
    Template(caller_pid, backend_name).serve()
    os._exit(0)


class Template:
    def __init__(self, caller_pid: int, backend_name: str) -> None:
        self._caller_pid = caller_pid
        self._backend_name = backend_name
        self._backend: Backend | None = None
        self._chosen_at = 0.0
        self._channel = Connection.adopt(_CALLER_FD)
        # A fork of the caller can hold its sockets open, so their end is not enough to tell that it has died.
        self._caller_ended_fd = calls.open_pidfd(caller_pid)
        self._wakeup_fd = signals.wakeup_fd()
        self._poller = select.poll()
        self._door = Door(self._poller)
        self._stopped = StoppedKeepers()
        self._keepers: dict[int, tuple[str, int]] = {}  # By pid: its name, and its end of the caller's socket.

    def serve(self) -> None:
        """Until the caller has let go and the last keeper has ended."""
        if os.getppid() != self._caller_pid:
            return
        poller = self._poller
        for fd in (self._channel.fd, self._caller_ended_fd, self._wakeup_fd):
            if fd is not None:
                poller.register(fd, select.POLLIN)
        is_wanted = True
        while is_wanted or self._keepers:
            due = self._stopped.check()
            for fd, _ in poller.poll(None if due == NEVER else max(0, due - time.monotonic()) * 1000):
                if fd == self._wakeup_fd:
                    signals.drain(fd)
                    self._reap()
                    continue
                if fd == self._door.inside.fd:
                    self._door.start_proxy()
                    continue
                if fd == self._channel.fd:
                    for request in self._channel.hear():
                        if isinstance(request, NewKeeper):
                            if request.starts_proxy and not self._door.proxy_pid:
                                self._door.start_proxy()
                            for module in request.modules:
                                importlib.import_module(module)
                            self._fork_keeper(request.name, self._channel.take_fds(1)[0])
                if fd == self._caller_ended_fd or not self._channel.is_open:
                    poller.unregister(fd)
                    is_wanted = False
        self._door.close()

    def _fork_keeper(self, name: str, socket_fd: int) -> None:
        backend: Backend | Exception
        try:
            if self._backend is None or (self._backend.is_fallback and time.monotonic() > self._chosen_at + _RETRY_S):
                self._backend = choose(self._backend_name, self._caller_pid)
                self._chosen_at = time.monotonic()
            backend = self._backend
        except EXPECTED as error:
            backend = error  # The keeper reports and records it, and the next keeper gets a fresh try.
        gc.freeze()  # Otherwise a keeper's garbage collections would copy every page that they look at.
        try:
            pid = os.fork()
        except OSError as error:
            channel = Connection.adopt(socket_fd)
            try:
                channel.tell_whole(Unborn(why=error.strerror or ""))
            except OSError:
                pass
            channel.close()
            return
        if pid:
            self._keepers[pid] = (name, socket_fd)
            return
        status = 1
        try:
            self._channel.close()
            self._door.inside.close()
            signals.close_wakeup_fd(self._wakeup_fd)
            for _, fd in self._keepers.values():
                os.close(fd)
            low_fd = os.dup(socket_fd)  # A high number would make each of the keeper's forks copy a large table.
            os.close(socket_fd)
            mark.mark_keeper(name)
            site = Site(name, Connection.adopt(low_fd), self._caller_ended_fd, self._door.outside)
            status = Keeper(site, backend).serve()
        finally:
            os._exit(status)

    def _reap(self) -> None:
        ended = self._collect()
        for pid in (pid for pid, status in ended.items() if status):
            sweep.note_seen(self._keepers[pid][0])
        if any(status for status in ended.values()):
            wait_until(lambda: not self._kill_orphans(ended), KILL_WAIT_S)
        for pid, status in ended.items():
            name, socket_fd = self._keepers.pop(pid)
            self._stopped.forget(pid)
            if status:
                sweep.sweep_after(name)
                try:
                    membership.remove_unused(remove_pool)
                except OSError:
                    pass
            os.close(socket_fd)

    def _collect(self) -> dict[int, int]:
        """Reap all that has ended, and give the status of each keeper among it."""
        ended = {}
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
                if not pid:
                    break
                if os.WIFSTOPPED(status):
                    if pid in self._keepers:
                        self._stopped.add(pid, *self._keepers[pid])
                    continue
                self._door.note_end(pid)
                if pid in self._keepers:
                    ended[pid] = status
        except ChildProcessError:
            pass
        return ended

    def _kill_orphans(self, ended: dict[int, int]) -> bool:
        """A dead keeper's tree falls to us. True while some of it is left."""
        ours = self._keepers.keys() - ended.keys() | {self._door.proxy_pid}
        in_reach = kill_all(all_below(os.getpid(), skip=ours))
        newly_ended = self._collect()
        ended.update(newly_ended)
        return bool(in_reach or newly_ended)
