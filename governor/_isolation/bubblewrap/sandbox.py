"""A live bwrap, and getting true results through it.

    a one-off run:   bwrap (our child)  ->  init (pid 1 in there)  ->  the agent's main process (pid 2)
    a lasting box:   bwrap (our child)  ->  the holder (pid 1 in there), whose namespaces the spawner joins

A one-off run's bwrap is held twice. Its last set-up step copies a pipe to /dev/null, and it waits there while we open
each private tmpfs, so that a full one can be seen after the sandbox has gone. Then the outer process is kept stopped
until we have counted what the main process left behind, because its exit tears everything down.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import resource
import select
import time

from governor._isolation.base import Isolation
from governor._isolation.bubblewrap.abilities import Abilities, abilities_of
from governor._isolation.bubblewrap.command import Command
from governor._isolation.bubblewrap.diagnosis import diagnose
from governor._isolation.bubblewrap.mending import Mender
from governor._isolation.owner import give_up_rights
from governor._isolation.python import may_start_python
from governor._isolation.unisolated import SYSTEM_TEMPORARY
from governor._kernel import calls, files, namespaces
from governor._kernel.spawn import Child, own_rlimit
from governor._kernel.tree import kill
from governor._kernel.waiting import Steps, wait_until
from governor.errors import SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable

    from governor._kernel.tree import Tree
    from governor._protocol.specs import BoxSpec, CommandSpec
else:
    import _signal as signal

_SET_UP_WAIT_S = 120
_FIRST_LOOK_MS = 4
_F_SETPIPE_SZ = 1031
_SETSID = "/usr/bin/setsid"
# As pid 1, no signal from inside can reach it. With SIGCHLD ignored the kernel reaps orphans for it, and it ends with
# its input, which the keeper holds.
_HOLDER = (b"/usr/bin/env", b"--ignore-signal=CHLD", b"/bin/cat")
_LEAST_PASSED_FD = 96  # Well above the keeper's own, so that posix_spawn can put each in place with one dup2.
_ROOMY_FILE_LIMIT = 256
_INODE_BYTES = 1024  # What the kernel itself reckons an empty tmpfs file to cost.
_NEARLY_FULL = 0.99
_NEVER_FATAL = {
    getattr(signal, "SIG" + name) for name in ("CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH")
}


class Bubblewrap(Isolation):
    name = "bubblewrap"
    helper_tasks = 2
    hides_signals = True
    explains_errors = True

    def __init__(self, spec: BoxSpec, scratch: Callable[[], str]) -> None:
        super().__init__(spec)
        assert spec.bwrap
        self._bwrap = spec.bwrap
        abilities = abilities_of(spec.bwrap)
        # A setuid bwrap makes namespaces that belong to root, which the spawner could not join.
        self._sheds_setuid = abilities.is_setuid and spec.is_lasting
        abilities = Abilities(abilities.version) if self._sheds_setuid else abilities
        self._is_setuid = abilities.is_setuid
        self._command = Command(
            spec.policy, spec.env, spec.home_is_given, scratch() if spec.is_lasting else None, abilities
        )
        self._command.start_in(spec.folder, spec.callers_folder)
        self.env, self.workdir = self._command.env, self._command.folder
        self.enforced, self.unenforced = self._command.enforced()
        self.owner = self._command.identity.switch_to
        self._mender: Mender | None = None
        self._program = b""
        self._passed: dict[int, int] = {}  # Our descriptors, by their number in bwrap.
        self._next_fd = 3
        self._status_fd = self._gate_fd = -1
        self._status = b""
        self._tmpfs_fds: dict[str, int] = {}
        self._outer_pid = 0
        self._init_ended_fd: int | None = None  # With it, the outer process is held.

    def check_program(self, name: bytes, env: dict[bytes, bytes], folder: str) -> None:
        command = self._command
        before, (command.env, command.folder) = (command.env, command.folder), (env, folder)
        try:
            command.check_program(name)
        except SandboxPolicyError:
            raise
        except OSError:
            pass  # The spawner, which is in the view, knows better.
        finally:
            command.env, command.folder = before

    def warnings_for(self, argv: list[bytes]) -> dict[str, str]:
        warning = may_start_python(argv) and self._command.python_warning()
        return {"python": warning} if warning else {}

    def explain(self, output_tail: bytes, folder: str) -> list[str]:
        return self._command.explain(output_tail, folder)

    def tmpfs_bytes(self) -> int:
        return sum(
            (use.f_blocks - use.f_bfree) * use.f_frsize + (use.f_files - use.f_ffree) * _INODE_BYTES
            for use in map(os.fstatvfs, self._tmpfs_fds.values())
        )

    def full_tmpfs(self) -> tuple[str, int] | None:
        for path, fd in self._tmpfs_fds.items():
            use = os.fstatvfs(fd)
            if use.f_blocks - use.f_bfree >= _NEARLY_FULL * use.f_blocks:
                return ("root folder" if path == "/" else path), self._command.view.tmpfs_bytes
        return None

    def writable_folders(self, argv: list[bytes], folder: str) -> tuple[dict[str, str], list[str]]:
        private = {f"/proc/self/fd/{fd}": path for path, fd in self._tmpfs_fds.items()}
        return private | self._command.view.writable, list(SYSTEM_TEMPORARY)

    def close(self) -> None:
        _close_all(self._passed)
        _close_all(self._tmpfs_fds)
        for fd in (self._status_fd, self._gate_fd, self._init_ended_fd, self.main_ended_fd, self.lost_fd):
            if fd is not None and fd >= 0:
                os.close(fd)
        self._status_fd = self._gate_fd = -1
        self._init_ended_fd = self.main_ended_fd = self.lost_fd = None

    def child(self, command: CommandSpec, fds: dict[int, int], folder_fd: int | None) -> Child:
        self._command.check_program(command.argv[0])
        self.unenforced |= self.warnings_for(command.argv)
        self._show_cgroup(at=self.commands_cgroup)  # Under systemd, the limits are on the folder above the run's own.
        terminal = command.streams.terminal_number
        # Ctrl-C on a terminal that bwrap shares would kill bwrap, and the sandbox with it.
        takes_terminal = terminal == 0 and os.path.exists(_SETSID) and not self._command.view.hidden_part(_SETSID)
        self._next_fd = max([2, *fds, _highest_own_fd()]) + 1
        words = self._set_up(self.spec.policy.new_session and terminal is None, self._command.env)
        gate_fd, self._gate_fd = os.pipe()
        words += ["--file", self._pass(gate_fd), "/dev/null", "--", *[_SETSID, "--ctty", "--"] * takes_terminal]
        words += self._command.identity.prefix()
        fcntl.fcntl(self._gate_fd, _F_SETPIPE_SZ, 1)  # With one slot, it is writable again just when bwrap has read it.
        os.write(self._gate_fd, b".")
        child = self._bwrap_child(words, command.argv, fds)
        child.terminal_fd = None if takes_terminal else terminal
        return child

    def attach(self, tree: Tree, before_start: Callable[[int], None]) -> bool:
        self._outer_pid = tree.root
        tree.helpers = (tree.root,)
        _close_all(self._passed)
        poller = select.poll()
        poller.register(self._gate_fd, select.POLLOUT)
        at_gate = [events for _, events in poller.poll(_SET_UP_WAIT_S * 1000)] == [select.POLLOUT]
        init_pid = self._reported(b'"child-pid":')
        if not at_gate or not init_pid:
            return False
        tree.helpers = (tree.root, init_pid)
        self._take_over(f"/proc/{init_pid}/root/newroot")
        before_start(init_pid)
        self._init_ended_fd = calls.open_pidfd(init_pid)
        if self._init_ended_fd is not None:
            kill(self._outer_pid, signal.SIGSTOP)
        self.released_at = time.monotonic()
        os.close(self._gate_fd)
        self._gate_fd = -1
        if self.is_deserted(_FIRST_LOOK_MS):  # The quickest programs are over before a search for them would be.
            return True
        wait_until(lambda: self._find_main(tree, init_pid), _SET_UP_WAIT_S)
        self.main_ended_fd = calls.open_pidfd(self.main_pid) if self.main_pid else None
        return True

    def has_main_ended(self) -> bool:
        """Always False on a kernel without pidfds: there, bwrap's own exit says so."""
        return self._init_ended_fd is not None if self.main_ended_fd is None else _is_readable(self.main_ended_fd, 0)

    def is_deserted(self, timeout_ms: int = 0) -> bool:
        return self._init_ended_fd is not None and _is_readable(self._init_ended_fd, timeout_ms)

    def holds_exit_status(self) -> bool:
        return True

    def release(self) -> None:
        kill(self._outer_pid, signal.SIGCONT)

    def returncode(self, childs: int) -> int | None:
        code = self._reported(b'"exit-code":')
        if code is None:
            return childs if childs < 0 else None
        return 128 - code if 128 < code <= 128 + 64 and code - 128 not in _NEVER_FATAL else code

    def failure(self) -> Exception:
        arguments = self._command.arguments(False, is_holder=self.spec.is_lasting)
        return diagnose(self._bwrap, arguments, os.fsdecode(self._program), self._sheds_setuid)

    def open(self, tree: Tree) -> None:
        for program in (_HOLDER[0], _HOLDER[-1]):
            self._command.view.require(os.fsdecode(program), "A lasting sandbox is kept open by env and cat, and")
        self._show_cgroup(at=self.cgroup)
        self._next_fd = _highest_own_fd() + 1
        words = [*self._set_up(True, {}), "--as-pid-1", "--"]
        # A socket, unlike a pipe, can't be opened again through /proc/1/fd.
        self.lost_fd, theirs = (end.detach() for end in _socket.socketpair())
        self._passed[0] = theirs
        child = self._bwrap_child(words, list(_HOLDER), {1: theirs})
        child.oom_score = None
        child.before_exec = calls.forbid_new_privileges if self._sheds_setuid else None
        os.write(self.lost_fd, b".")
        tree.helpers += (child.start_in(None),)
        _close_all(self._passed)
        try:
            has_echoed = _is_readable(self.lost_fd, _SET_UP_WAIT_S * 1000) and os.read(self.lost_fd, 1)
        except ConnectionError:
            has_echoed = False
        self.holder_pid = self._reported(b'"child-pid":')
        if not has_echoed or not self.holder_pid:
            raise self.failure()
        tree.helpers += (self.holder_pid,)
        self._take_over(f"/proc/{self.holder_pid}/root")
        view = self._command.view
        self._mender = Mender(view.before_hiding, view.to_keep_hidden, self.spec.policy.bind_rw)

    def mend_view(self, tree: Tree) -> Steps[None]:
        if self._mender and self.holder_pid:
            yield from self._mender.mend(self.holder_pid, tree)

    def enter(self, holder_pid: int | None) -> None:
        assert holder_pid
        namespaces.join(holder_pid)
        give_up_rights(self.owner)

    def _set_up(self, new_session: bool, env: dict[bytes, bytes]) -> list[str]:
        """bwrap's command line, as far as both kinds of box share it."""
        arguments = self._command.arguments(new_session, self._pass, is_holder=self.spec.is_lasting)
        # bwrap itself gets no environment, or LD_PRELOAD would run code outside the sandbox. Nor may `ps` show it.
        settings = b"".join([b"--setenv\0%s\0%s\0" % variable for variable in env.items()])
        words = [self._bwrap, *arguments, "--args", self._pass_data(settings)]
        self._status_fd, status_fd = os.pipe()
        os.set_blocking(self._status_fd, False)
        return [*words, "--json-status-fd", self._pass(status_fd)]

    def _bwrap_child(self, words: list[str], argv: list[bytes], fds: dict[int, int]) -> Child:
        self._program = argv[0]
        child = Child(os.fsencode(self._bwrap), [*os.fsencode("\0".join(words)).split(b"\0"), *argv], {})
        child.fds = fds | self._passed
        return child

    def _show_cgroup(self, at: str | None) -> None:
        if self.cgroup and at:
            self._command.view.show_cgroup(self.cgroup, at)

    def _take_over(self, root: str) -> None:
        """The view is built, and nothing of the agent's has run in it yet."""
        if self.owner:
            for folder in self._command.own_folders():
                os.chown(root + folder, *self.owner, follow_symlinks=False)
        for path in self._command.view.tmpfs_paths:
            try:
                self._tmpfs_fds[path] = os.open(root + path, os.O_RDONLY | os.O_DIRECTORY)
            except OSError:
                pass  # A setuid bwrap keeps us out.

    def _pass(self, fd: int) -> str:
        self._next_fd += 1
        self._passed[self._next_fd - 1] = fd
        return str(self._next_fd - 1)

    def _pass_data(self, data: bytes) -> str:
        number = self._pass(fd := calls.memory_file())
        os.pwrite(fd, data, 0)
        return number

    def _reported(self, key: bytes) -> int | None:
        try:
            self._status += os.read(self._status_fd, 4096)
        except BlockingIOError:
            pass
        _, found, rest = self._status.partition(key)
        return int(rest.split(None, 1)[0].rstrip(b",}")) if found else None

    def _find_main(self, tree: Tree, init_pid: int) -> bool:
        """True once there is no more to wait for: it is found, or it has come and gone."""
        members = tree.members()
        children = {_pid_inside(member.pid): member.pid for member in members if member.parent == init_pid}
        if self._is_setuid:  # It sets up in an unprivileged child, which takes the number 2.
            children.pop(2, None)
            children.pop(None, None)
        self.main_pid = children.get(3 if self._is_setuid else 2)
        return bool(children) or not any(member.pid == init_pid and member.is_alive for member in members)


def _pid_inside(pid: int) -> int | None:
    """Its number in the innermost PID namespace. None if it has gone."""
    numbers = (files.read(f"/proc/{pid}/status") or b"").partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return int(numbers[-1]) if numbers else None


def _highest_own_fd() -> int:
    """A guess. Under a low limit there is no room to step clear, and the child is forked instead."""
    soft = own_rlimit(resource.RLIMIT_NOFILE)[0]
    return _LEAST_PASSED_FD - 1 if soft >= _ROOMY_FILE_LIMIT else 2


def _is_readable(fd: int, timeout_ms: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout_ms))


def _close_all(fds: dict[int, int] | dict[str, int]) -> None:
    while fds:
        os.close(fds.popitem()[1])
