"""A live bwrap, and getting true results through it.

    bwrap (our child)  ->  init (pid 1 in there)  ->  the agent's main process (pid 2)

bwrap is held twice. Its last set-up step copies a pipe to /dev/null, and it waits there while we open each private
tmpfs, so that a full one can be seen after the sandbox has gone. Then the outer process is kept stopped until we have
counted what the main process left behind, because its exit tears everything down.
"""

from __future__ import annotations

import fcntl
import os
import select
import time

from governor._isolation.bubblewrap.diagnosis import diagnose
from governor._kernel import calls, files
from governor._kernel.tree import kill
from governor._kernel.waiting import wait_until

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal

    from governor._isolation.bubblewrap.command import Command
    from governor._kernel.tree import Tree
    from governor.errors import SandboxNotAvailable
else:
    import _signal as signal

_SET_UP_WAIT_S = 120
_FIRST_LOOK_MS = 4
_F_SETPIPE_SZ = 1031
_SETSID = "/usr/bin/setsid"
_INODE_BYTES = 1024  # what the kernel itself reckons an empty tmpfs file to cost
_NEARLY_FULL = 0.99
_NEVER_FATAL = {
    getattr(signal, "SIG" + name) for name in ("CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH")
}


class Sandbox:
    def __init__(self, bwrap: str, command: Command, argv: list[bytes], first_free_fd: int) -> None:
        self._bwrap = bwrap
        self._command = command
        self._agent_argv = argv
        self._next_fd = first_free_fd
        self._status_fd = self._gate_fd = -1
        self._status = b""
        self._tmpfs_fds: dict[str, int] = {}
        self._arguments: list[str] = []
        self.child_fds: dict[int, int] = {}  # the number in bwrap: ours
        self.main_pid: int | None = None
        self.main_ended_fd: int | None = None
        self.released_at = 0.0  # on the monotonic clock
        self._outer_pid = 0
        self._is_holding = False

    def argv(self, new_session: bool, terminal_fd: int | None) -> tuple[list[bytes], bool]:
        """bwrap's whole command line, and whether the agent will take the terminal for itself."""
        # Ctrl-C on a terminal that bwrap shares would kill bwrap, and the sandbox with it.
        takes_terminal = terminal_fd == 0 and os.path.exists(_SETSID) and not self._command.view.hidden_part(_SETSID)
        self._arguments = self._command.arguments(new_session and terminal_fd is None)
        # bwrap itself gets no environment, or LD_PRELOAD would run code outside the sandbox. Nor may `ps` show it.
        settings = b"".join([b"--setenv\0%s\0%s\0" % variable for variable in self._command.env.items()])
        extras = ["--args", self._pass_data(settings)]
        for path, content in self._command.own_files().items():
            extras += ["--perms", "0644", "--file", self._pass_data(content), path]
        self._status_fd, status_fd = os.pipe()
        extras += ["--json-status-fd", self._pass(status_fd)]
        gate_fd, self._gate_fd = os.pipe()
        extras += ["--file", self._pass(gate_fd), "/dev/null"]
        fcntl.fcntl(self._gate_fd, _F_SETPIPE_SZ, 1)  # one slot, so it is writable again just when bwrap has read it
        os.write(self._gate_fd, b".")
        os.set_blocking(self._status_fd, False)
        words = [self._bwrap, *self._arguments, *extras, "--", *[_SETSID, "--ctty", "--"] * takes_terminal]
        return [*map(os.fsencode, words), *self._agent_argv], takes_terminal

    def attach(self, tree: Tree) -> bool:
        """See bwrap through its set-up. False if it did not get as far as starting the agent."""
        self._outer_pid = tree.root
        tree.helpers = (tree.root,)
        _close_all(self.child_fds)
        poller = select.poll()
        poller.register(self._gate_fd, select.POLLOUT)
        at_gate = [events for _, events in poller.poll(_SET_UP_WAIT_S * 1000)] == [select.POLLOUT]
        init_pid = self._reported(b'"child-pid":')
        if not at_gate or not init_pid:
            return False
        tree.helpers = (tree.root, init_pid)
        for path in self._command.view.tmpfs_paths:
            try:
                self._tmpfs_fds[path] = os.open(f"/proc/{init_pid}/root/newroot{path}", os.O_RDONLY | os.O_DIRECTORY)
            except OSError:
                pass  # a setuid bwrap keeps us out
        init_ended_fd = calls.open_pidfd(init_pid)
        self._is_holding = init_ended_fd is not None
        if self._is_holding:
            kill(self._outer_pid, signal.SIGSTOP)
        self.released_at = time.monotonic()
        os.close(self._gate_fd)
        self._gate_fd = -1
        if init_ended_fd is not None:  # the quickest programs are over before a search for them would be
            has_ended = _is_readable(init_ended_fd, _FIRST_LOOK_MS)
            os.close(init_ended_fd)
            if has_ended:
                return True
        wait_until(lambda: self._find_main(tree, init_pid), _SET_UP_WAIT_S)
        self.main_ended_fd = calls.open_pidfd(self.main_pid) if self.main_pid else None
        return True

    def has_main_ended(self) -> bool:
        """Always False on a kernel without pidfds: there, bwrap's own exit says so."""
        return self._is_holding if self.main_ended_fd is None else _is_readable(self.main_ended_fd, 0)

    def release(self) -> None:
        """Let bwrap exit, once the main process has."""
        kill(self._outer_pid, signal.SIGCONT)

    def returncode(self, outer_returncode: int) -> int | None:
        """The agent's, as in `subprocess`. None if bwrap gave up before it ran."""
        code = self._reported(b'"exit-code":')
        if code is None:
            return outer_returncode if outer_returncode < 0 else None
        return 128 - code if 128 < code <= 128 + 64 and code - 128 not in _NEVER_FATAL else code

    def failure(self) -> SandboxNotAvailable:
        return diagnose(self._bwrap, self._arguments, os.fsdecode(self._agent_argv[0]))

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

    def writable_folders(self) -> dict[str, str]:
        """Where the agent can have written: our path to each place, and the agent's."""
        private = {f"/proc/self/fd/{fd}": path for path, fd in self._tmpfs_fds.items()}
        return private | {path: path for path in self._command.view.writable}

    def close(self) -> None:
        _close_all(self.child_fds)
        _close_all(self._tmpfs_fds)
        for fd in (self._status_fd, self._gate_fd, self.main_ended_fd):
            if fd is not None and fd >= 0:
                os.close(fd)
        self._status_fd, self._gate_fd, self.main_ended_fd = -1, -1, None

    def _pass(self, fd: int) -> str:
        self._next_fd += 1
        self.child_fds[self._next_fd - 1] = fd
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
        children = [member.pid for member in members if member.parent == init_pid]
        for pid in children:
            if (
                (files.read(f"/proc/{pid}/status") or b"")
                .partition(b"\nNSpid:")[2]
                .partition(b"\n")[0]
                .endswith(b"\t2")
            ):
                self.main_pid = pid
        return bool(children) or not any(member.pid == init_pid and member.is_alive for member in members)


def _is_readable(fd: int, timeout_ms: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(timeout_ms))


def _close_all(fds: dict[int, int] | dict[str, int]) -> None:
    while fds:
        os.close(fds.popitem()[1])
