"""Which of the host's files an agent may use. They keep their paths, and all others are refused."""

from __future__ import annotations

import os
from collections.abc import Collection, Container, Mapping

from governor._isolation.git import linked_worktree
from governor._isolation.landlock.ruleset import CONNECT, READ, USE_DEVICE, WRITE, Ruleset
from governor._isolation.links import check_binds
from governor._isolation.system_files import system_files
from governor._linux.constants import O_PATH
from governor._linux.files import entries_of
from governor._linux.program import candidates, interpreter_of, missing_interpreter
from governor._policy.binds import SYSTEM_BINDS, folder_to_bind
from governor._protocol.specs import Policy
from governor.errors import OutsideViewError, SandboxNotAvailable

_SHARED_MEMORY = "/dev/shm"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
# A runtime sizes its heap and its threads from the cgroup files.
_KERNEL_FILES = ("/proc", "/sys/fs/cgroup", "/sys/kernel/mm/transparent_hugepage")
# bubblewrap makes these up. Here the host's are there in any case, and a refusal would be an error to their readers.
_NAME_FILES = ("passwd", "group", "hosts", "nsswitch.conf", "host.conf", "gai.conf", "profile", "bash.bashrc")
_NEED_NAMESPACES = ("hide", "bind_at", "secrets", "allow_hosts", "host_ports", "hostname")
_MOST_INTERPRETERS = 5
_MOST_ENTRIES = 200


class LandlockView:
    """Raises for a policy that Landlock can't hold. `unmade` has the writable binds that don't exist yet."""

    def __init__(self, policy: Policy, scratch: str, unmade: Collection[str] = (), home: str | None = None) -> None:
        def real_bind(path: str) -> str:
            return os.path.realpath(path) if unmade and _holder(path, unmade) else _real_bind(path)

        for name in _NEED_NAMESPACES:
            if getattr(policy, name):
                raise SandboxNotAvailable(
                    f"{name} needs bubblewrap, and the isolation here is Landlock. "
                    f"Leave {name} out, or set use_bubblewrap=True on a host where that works."
                )
        check_binds(policy)
        self._is_online = not policy.deny_network
        writable = dict.fromkeys(map(real_bind, policy.bind_rw))
        self._read_only = tuple(path for path in map(real_bind, policy.bind_ro) if path not in writable)
        for path in self._read_only:
            if above := _holder(path, writable) or _holder(path, (_SHARED_MEMORY,)):
                raise SandboxNotAvailable(
                    f"Landlock can't keep {path} read-only inside {above}, which is writable. Leave it out of "
                    "bind_ro, since it is in view anyway, or use bubblewrap."
                )
        if policy.protect_git:
            worktrees = filter(None, map(linked_worktree, list(writable)))
            writable |= dict.fromkeys(git_folder for git_folder, _ in worktrees)
        if home:
            writable[home] = None
        self._home = home
        self.writable = (*writable, scratch)
        self._bound = frozenset((*writable, *self._read_only))
        self._system = tuple(system_files()[0]) if _holder("/usr", self._bound) else ()
        self._readable = frozenset((*self._bound, *self._system, scratch, _SHARED_MEMORY, *_KERNEL_FILES))

    def add_rules(self, ruleset: Ruleset) -> None:
        for path in self._read_only:
            ruleset.allow(path, READ)
        for path in self.writable:
            ruleset.allow(path, WRITE | CONNECT)
        ruleset.allow_if_present(_SHARED_MEMORY, WRITE)
        for name in _DEVICES:
            ruleset.allow_if_present(f"/dev/{name}", USE_DEVICE)
        names = (*_NAME_FILES, *["resolv.conf"] * self._is_online) if self._system else ()
        for path in (*_KERNEL_FILES, *self._system, *(f"/etc/{name}" for name in names)):
            ruleset.allow_if_present(path, READ)

    def hidden_part(self, path: str) -> str | None:
        """Where the path leads, if that is outside the view. The symlinks on the way need not be in it."""
        real = _real(path)
        return None if _holder(real, self._readable) else real

    def bound_sockets(self) -> list[str]:
        """Those that are bound read-only, by themselves or at the top of a folder."""
        from pathlib import Path

        binds = [path for path in self._read_only if path not in SYSTEM_BINDS]
        paths = [*binds, *(entry.path for path in binds for entry in entries_of(path)[:_MOST_ENTRIES])]
        return [path for path in paths if Path(path).is_socket()]

    def is_bound(self, path: str) -> bool:
        return _holder(_real(path), self._bound) is not None

    def is_writable(self, path: str) -> bool:
        return self.holds_writable(_real(path))

    def holds_writable(self, real_path: str) -> bool:
        return _holder(real_path, (*self.writable, _SHARED_MEMORY)) is not None

    def shows_python(self, python: str) -> bool:
        """A venv's interpreter may be the system's, and is of no use without the venv's own folder."""
        return not (self.hidden_part(python) or self.hidden_part(os.path.dirname(python)))

    def on_host(self, path: str) -> str:
        return path

    def provide(self, folder: str) -> bool:
        """No folder can be made to appear at a path of the host's."""
        return False

    def require(self, path: str, what: str, hint: str = "") -> None:
        if real := self.hidden_part(path):
            through = "" if real == path else f" leads to {real}, which"
            to_bind = folder_to_bind(real)
            raise OutsideViewError(
                f"{what} {path}{through} is outside the sandbox's view. "
                f"Bind {to_bind} with bind_ro or bind_rw (--ro or --rw){hint}."
            )

    def check_reachable_by(self, owner: tuple[int, int]) -> None:
        """Commands use the host's paths, so their user must be able to enter every folder above a writable bind."""
        for path in self._bound.intersection(self.writable):
            if not os.path.lexists(path) and path != self._home:  # Whoever makes this bind lets its owner reach it.
                continue
            folder = path
            while (folder := os.path.dirname(folder)) != "/":
                if not os.path.exists(folder):
                    continue
                status = os.stat(folder)
                shift = 6 if status.st_uid == owner[0] else 3 if status.st_gid == owner[1] else 0
                if not status.st_mode >> shift & 1:
                    raise SandboxNotAvailable(
                        f"With as_owner, commands act as uid {owner[0]}, who may not enter {folder} on the way to "
                        f"{path}, and Landlock keeps the host's paths. Run `chmod o+x {folder}`, or move the bind."
                    )

    def check_program(self, name: bytes, env: Mapping[bytes, bytes], folder: str) -> None:
        """Raises unless the program and its interpreter are in view, since exec would say only "Permission denied"."""
        folder_fd = os.open(folder, O_PATH)
        try:
            found = next(candidates(name, env, folder_fd))
        finally:
            os.close(folder_fd)
        path, what = os.path.join(folder, os.fsdecode(found)), "The program"
        for _ in range(_MOST_INTERPRETERS):
            is_python = os.path.basename(path).startswith("python")
            self.require(path, what, ", or use policy.with_python()" if is_python else "")
            if not (words := interpreter_of(path)):
                break
            path, what = os.path.join(folder, words[0]), "The interpreter"
            if not os.path.exists(path):
                raise missing_interpreter(words[0], os.fsdecode(name))


def _real_bind(path: str) -> str:
    """Where the path leads. The kernel answers several times as fast as os.path.realpath."""
    fd = os.open(path, O_PATH)
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


def _real(path: str) -> str:
    try:
        return _real_bind(path)
    except OSError:
        return os.path.realpath(path)


def _holder(path: str, folders: Container[str]) -> str | None:
    """The nearest of the folders that is this real path, or is above it."""
    while path not in folders:
        if path == "/":
            return None
        path = path.rpartition("/")[0] or "/"
    return path
