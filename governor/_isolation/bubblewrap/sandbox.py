"""Having bwrap build a view, and moving a spawner into it.

bwrap runs none of the agent's programs, so it can't blur their exit statuses, and the view need hold nothing for it.

1. The keeper starts bwrap with `--block-fd`. It builds the namespaces, drops its capabilities and waits.
2. Meanwhile the spawner joins bwrap's user namespace, makes a PID namespace, and forks the init into it. The spawner
   itself stays outside, where no command can see or signal it.
3. The keeper opens the finished namespaces and the view's root, and lets bwrap exit. The descriptors keep them alive.
4. The spawner and the init join them. The init mounts its own /proc, and from then on only reaps orphans.
"""

from __future__ import annotations

import json
import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from governor._isolation import seccomp
from governor._isolation.base import Isolation, Plan
from governor._isolation.bubblewrap.abilities import abilities_of
from governor._isolation.bubblewrap.diagnosis import diagnose
from governor._isolation.bubblewrap.mending import Mender
from governor._isolation.bubblewrap.mounts import COW, ON_DISK, PROC, TMPFS
from governor._isolation.bubblewrap.options import options_for
from governor._isolation.bubblewrap.plan import BubblewrapPlan
from governor._isolation.bubblewrap.repositories import make_hooks_folders
from governor._isolation.bubblewrap.trial import start_bwrap
from governor._isolation.owner import give_up_rights
from governor._linux import calls, children, files
from governor._linux.mounting import mount_own_proc, protect_hosts_nodes
from governor._linux.namespaces import Namespaces, join, open_namespaces, open_nested_user_namespace
from governor._linux.network_options import open_to_every_user
from governor._linux.waiting import Steps

_SET_UP_WAIT_S = 120
_USUAL_SET_UP_S = 0.05
_FIRST_PAUSE_S = 0.00005  # bwrap's last steps take less time than the first pause of `wait_until`.


class Bubblewrap(Isolation):
    plan: BubblewrapPlan
    has_init = True

    def __init__(self, plan: Plan, bwrap: str) -> None:
        super().__init__(plan)
        self._bwrap = bwrap
        self._user_namespace_fd: int | None = None  # One for bwrap to start in.
        self._channels: dict[str, socket.socket] = {}  # Our ends of bwrap's streams, from `start` until `open` ends.
        self._mender = Mender(self.plan.view.before_hiding, self.plan.view.to_keep_hidden, plan.policy.writable)

    def start(self) -> None:
        make_hooks_folders(self.plan.view)
        with ExitStack() as theirs:

            def pass_fd(fd: int) -> str:
                theirs.callback(os.close, fd)
                os.set_inheritable(fd, True)
                return str(fd)

            def channel(name: str) -> str:
                self._channels[name], far = socket.socketpair()
                return pass_fd(far.detach())

            status_fd, block_fd, gate_fd, errors_fd = map(channel, ("status", "block", "gate", "errors"))
            # bwrap's last step is to copy this empty stream, and to close it.
            self._channels["gate"].shutdown(socket.SHUT_WR)
            options = [*options_for(self.plan, pass_fd), "--file", gate_fd, "/dev/null", "--chdir", "/"]
            options += ["--json-status-fd", status_fd, "--block-fd", block_fd]
            bwrap_pid = start_bwrap(self._bwrap, options, int(errors_fd), self.console_fd, self._user_namespace_fd)
        children.helpers.add(bwrap_pid)

    def open(self, make_init: Callable[[Namespaces], None]) -> None:
        try:
            pid = _pid_in(self._channels["status"])
            open_namespaces(pid, self.namespaces)
            make_init({kind: fd for kind, fd in self.namespaces.items() if kind == "owner"})
            _await_view(pid, self._channels["gate"])
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            errors = self._channels["errors"]
            complaint = errors.recv(500) if _is_readable(errors, 1) else b""
            raise diagnose(complaint, abilities_of(self._bwrap)) from None
        else:
            self._take_over(pid)
        finally:
            self._let_bwrap_exit()

    def close(self) -> None:
        if self._channels:
            # The box failed before `open`. bwrap would die of a status that nobody reads, and leave its child waiting.
            with suppress(ProcessLookupError):
                _pid_in(self._channels["status"])
        self._let_bwrap_exit()
        super().close()

    def _let_bwrap_exit(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def mend_view(self) -> Steps[None]:
        root_fd = self._followed_fds.get("/", self.namespaces["root"])
        return self._mender.mend(self.namespaces, f"/proc/self/fd/{root_fd}", self.places())

    def writable_mounts(self) -> dict[str, tuple[str | None, tuple[str, ...]]]:
        view = self.plan.view
        return {
            point: (None if kind == TMPFS else source, view.mounts.mounts_on(point))
            for point, (kind, source) in view.mounts.table.items()
            if kind in (COW, ON_DISK, TMPFS) and point != "/dev/shm" and view.is_writable(point)
        }

    def hidden_points(self) -> frozenset[str]:
        return frozenset(self.plan.view.hidden)

    def points_in_cow_folders(self) -> list[str]:
        mounts = self.plan.view.mounts
        folders = [point for point, (kind, _) in mounts.table.items() if kind == COW]
        return [point for folder in folders for point in mounts.mounts_on(folder) if os.path.dirname(point) != folder]

    def enter_as_init(self, namespaces: Namespaces) -> None:
        join(namespaces)
        if self.plan.view.mounts.table["/proc"][0] == PROC:
            mount_own_proc()
            if "net" in namespaces:
                open_to_every_user()
            if not self.plan.owner:
                protect_hosts_nodes()
        give_up_rights(self.plan.owner)

    def enter(self, namespaces: Namespaces) -> None:
        join(namespaces)
        if "user" in namespaces:
            calls.setns(namespaces["user"])
        give_up_rights(self.plan.owner)
        if self.plan.filter:
            seccomp.install(self.plan.filter)

    def _take_over(self, pid: int) -> None:
        """The view is built, and nothing of the agent's has run in it yet."""
        open_nested_user_namespace(pid, self.namespaces)
        self.namespaces["root"] = os.open(root := f"/proc/{pid}/root", os.O_RDONLY | os.O_DIRECTORY)
        for folder in self.plan.own_folders() if self.plan.owner else ():
            os.chown(root + folder + "/.", *self.plan.owner or ())
        for path in self.plan.view.tmpfs_paths:
            self.tmpfs_fds[path] = os.open(root + path, os.O_RDONLY | os.O_DIRECTORY)


def _pid_in(status: socket.socket) -> int:
    """That of the child in which bwrap builds the view."""
    with status.makefile("rb") as lines:
        if not _is_readable(status, _SET_UP_WAIT_S) or not (line := lines.readline()):
            raise ProcessLookupError
    return int(json.loads(line)["child-pid"])


def _await_view(pid: int, gate: socket.socket) -> None:
    """bwrap drops its capabilities as the last thing before it waits."""

    def capabilities() -> bytes:
        text = files.read(f"/proc/{pid}/status") or b""
        return b"" if b"\nState:\tZ" in text else text.partition(b"\nCapPrm:\t")[2][:16]

    _is_readable(gate, _USUAL_SET_UP_S)  # This saves polling through the mounts, which take most of the time.
    deadline = time.monotonic() + _SET_UP_WAIT_S
    pause_s = _FIRST_PAUSE_S
    held = capabilities()
    while held.strip(b"0") and time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.3, _USUAL_SET_UP_S)
        held = capabilities()
    if held != b"0" * 16:
        raise ProcessLookupError


def _is_readable(sock: socket.socket, timeout_s: float) -> bool:
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))
