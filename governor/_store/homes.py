"""Lasting homes: the folders that a policy's `home` names. They are in the state folder, and in no snapshot.

    homes/NAME/         Every box that uses the home holds a shared lock on this folder, which no command can reach.
    homes/NAME/files/   The box's HOME.
    homes/NAME/links    The symlinks that Governor has put in HOME, which the last box to leave takes out again.

What is in `files` is an agent's work, so no symlink in it is followed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Mapping
from typing import NamedTuple

from governor._files.owned import OwnedFolder
from governor._files.trees import Tree
from governor._policy.homes import is_home_name
from governor._state.location import subfolder
from governor._store.disk import new_id, remove_folder
from governor._text.names import printable, quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

_REMOVED = ".removed-"  # No home's name starts with a dot.


class Home(NamedTuple):
    name: str
    path: str
    used_at: float
    size_bytes: int
    in_use: bool


def files_of(name: str) -> str:
    """The real path of the folder that is the HOME. It may not exist yet."""
    return os.path.join(os.path.realpath(subfolder("homes")), name, "files")


class HomeInUse:
    """One box's hold on a home, which is made if it is new. `owner` has the ids that commands have on the host."""

    def __init__(self, name: str, owner: tuple[int, int]) -> None:
        self._name = name
        self._files = OwnedFolder(files_of(name), "", owner)
        self._folder = os.path.dirname(self._files.root)
        try:
            self._lock_fd = self._make_and_lock()
        except OSError as error:
            raise SandboxNotAvailable(
                f"The home {name} can't be kept in {printable(self._folder)} ({error.strerror}). "
                "Make room there, or set GOVERNOR_STATE_DIR to a folder that you can write to."
            ) from None

    def prepare(self, links: Mapping[str, str]) -> None:
        """`links` has the target of each symlink to make, by its path below HOME. A file that is there stays."""
        self._make_files()
        os.utime(self._folder)
        for path, target in links.items():
            # The agent may have put a file in the place of a folder on the way.
            with contextlib.suppress(OSError):
                if not self._files.status(path):
                    with open(f"{self._folder}/links", "ab") as record:
                        record.write(os.fsencode(f"{path}\0{target}\0"))
                    self._files.write(path, stat.S_IFLNK, os.fsencode(target))

    def release(self) -> None:
        """The last box to leave removes a home that holds nothing, so a run that never started leaves none."""
        with contextlib.suppress(OSError):
            os.utime(self._folder)
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._remove_links()
            os.rmdir(self._files.root)
            os.rmdir(self._folder)
        fcntl.flock(self._lock_fd, fcntl.LOCK_UN)  # A fork that has yet to exit may have the descriptor too.
        os.close(self._lock_fd)

    def _make_and_lock(self) -> int:
        subfolder("homes", create=True)
        while True:  # The folder may be removed before we have locked it.
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder, 0o711)
            fd = _locked(self._folder, fcntl.LOCK_SH)
            if fd is not None:
                return fd
            if os.path.islink(self._folder):
                raise SandboxNotAvailable(
                    f"The home {self._name} is a symlink that leads nowhere. "
                    f"Bring back its target, or remove {printable(self._folder)}."
                )

    def _make_files(self) -> None:
        uid, gid = self._files.owner
        # Another box may be making it too, and must not see it before it has its owner.
        with open(f"{self._folder}/links", "ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if not os.path.exists(self._files.root):
                os.mkdir(self._files.root, 0o700)
                if os.geteuid() == 0:
                    os.chown(self._files.root, uid, gid)
        found_uid = os.stat(self._files.root).st_uid
        if found_uid != uid:
            raise SandboxPolicyError(
                f"The home {self._name} belongs to uid {found_uid}, and these commands act as uid {uid}, who can't "
                f"use it. Name another home (--home), or remove that one with `governor home rm {self._name}`."
            )

    def _remove_links(self) -> None:
        """A later box may not bind what they lead to, and a link that leads nowhere is in a program's way."""
        with open(f"{self._folder}/links", "rb") as record:
            words = os.fsdecode(record.read()).split("\0")
        with Tree(self._files.root) as tree:
            for path, target in zip(words[::2], words[1::2], strict=False):
                entry = tree.entry(path)
                if entry and entry.is_link and tree.target(path) == target:
                    tree.remove(path)
                    _remove_empty_folders(tree, os.path.dirname(path))
        os.unlink(f"{self._folder}/links")


def listed() -> list[Home]:
    homes = []
    for name in sorted(filter(is_home_name, _entries())):
        with contextlib.suppress(FileNotFoundError):  # It has just been removed.
            homes.append(_described(name))
    return homes


def remove(name: str) -> None:
    parent = subfolder("homes")
    try:
        fd = _locked(f"{parent}/{name}", fcntl.LOCK_EX | fcntl.LOCK_NB) if is_home_name(name) else None
    except BlockingIOError:
        raise SandboxPolicyError(
            f"The home {name} is in use. End the runs and sandboxes that have it, which `governor ps` lists."
        ) from None
    if fd is None:
        raise SandboxPolicyError(f"There is no home {quoted(name)}. `governor home list` shows them.")
    try:
        os.rename(f"{parent}/{name}", f"{parent}/{_REMOVED}{new_id()}")
    finally:
        os.close(fd)
    for entry in _entries():  # This also finishes a removal that was cut short.
        if entry.startswith(_REMOVED):
            remove_folder(f"{parent}/{entry}")


def _entries() -> list[str]:
    try:
        return os.listdir(subfolder("homes"))
    except FileNotFoundError:
        return []


def _described(name: str) -> Home:
    path = files_of(name)
    folder = os.path.dirname(path)
    in_use = False
    try:
        fd = _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if fd is not None:
            os.close(fd)
    except BlockingIOError:
        in_use = True
    with Tree(path, may_unlock=False) as tree:
        size_bytes = sum(min(entry.size, entry.allocated) for _, entry in tree.walk() if entry.is_file)
    return Home(name, path, os.stat(folder).st_mtime, size_bytes, in_use)


def _locked(folder: str, how: int) -> int | None:
    """A descriptor that holds the lock, or None if the folder is gone."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_locked:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        unless_locked.callback(os.close, fd)
        fcntl.flock(fd, how)
        if os.path.samestat(os.fstat(fd), os.stat(folder)):
            unless_locked.pop_all()
            return fd
    return None


def _remove_empty_folders(tree: Tree, path: str) -> None:
    while path and not tree.names(path):
        tree.remove(path)
        path = os.path.dirname(path)
