"""Files below a folder that an agent can write. No symlink is followed, and what is made belongs to the owner."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from governor._files.cursor import Cursor
from governor._linux.constants import O_PATH
from governor._policy.binds import holds

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_MOST_BYTES = 256 << 20


class File(NamedTuple):
    mode: int
    content: bytes  # For a symlink, its target.


class OwnedFolder(NamedTuple):
    """`root` is a real path that the agent can't replace, such as a bind. Names are relative to `below`, in it."""

    root: str
    below: str
    owner: tuple[int, int]

    def path(self, name: str = "") -> str:
        return os.path.normpath(os.path.join(self.root, self.below, name))

    def at(self, name: str) -> OwnedFolder:
        return self._replace(below=os.path.join(self.below, name))

    def status(self, name: str = "") -> os.stat_result | None:
        with _unless_absent(), self._parent(name) as (fd, last):
            return os.lstat(last, dir_fd=fd)
        return None

    def is_folder(self, name: str = "") -> bool:
        status = self.status(name)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def entries(self, name: str = "") -> dict[str, os.stat_result]:
        with _unless_absent(), Cursor(self.root, follows_root=False) as cursor:
            return self._entries(cursor, name)
        return {}

    def walk(self, name: str) -> dict[str, os.stat_result]:
        """All that is below a folder, at any depth."""
        found = {}
        pending = [name]
        with _unless_absent(), Cursor(self.root, follows_root=False) as cursor:
            while pending:
                entries = self._entries(cursor, pending.pop())
                found.update(entries)
                pending += [entry for entry, status in entries.items() if stat.S_ISDIR(status.st_mode)]
        return found

    def open(self, name: str) -> BinaryIO:
        with self._parent(name) as (fd, last):
            opened = os.open(last, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
        if not stat.S_ISREG(os.fstat(opened).st_mode):
            os.close(opened)
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", self.path(name))
        return open(opened, "rb")

    def read(self, name: str) -> File | None:
        """Anything but a regular file or a symlink has a mode and no content."""
        with _unless_absent(), self._parent(name) as (fd, last):
            status = os.lstat(last, dir_fd=fd)
            if stat.S_ISLNK(status.st_mode):
                return File(status.st_mode, os.fsencode(os.readlink(last, dir_fd=fd)))
            if not stat.S_ISREG(status.st_mode):
                return File(status.st_mode, b"")
            with self.open(name) as file:
                return File(status.st_mode, file.read(min(status.st_size, _MOST_BYTES)))
        return None

    def make(self, name: str = "") -> None:
        with self._parent(os.path.join(name, "*"), create=True):
            pass

    def write(self, name: str, mode: int, content: bytes | BinaryIO, replace: bool = False) -> None:
        """The file appears whole. Without `replace`, one that has appeared there meanwhile stays."""
        with self._parent(name, create=True) as (fd, last):
            draft = f"governor-{os.urandom(6).hex()}.lock"  # git passes over such a name, even among refs.
            try:
                if stat.S_ISLNK(mode) and isinstance(content, bytes):
                    os.symlink(content, draft, dir_fd=fd)
                else:
                    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=fd), "wb") as file:
                        file.write(content) if isinstance(content, bytes) else shutil.copyfileobj(content, file)
                        os.fchmod(file.fileno(), mode & 0o777)
                self._hand_over(draft, fd)
                if replace or not self.status(name):
                    os.rename(draft, last, src_dir_fd=fd, dst_dir_fd=fd)
            finally:
                with _unless_absent():
                    os.unlink(draft, dir_fd=fd)

    def link_to(self, name: str, target: str) -> None:
        with self._parent(name) as (fd, last):
            os.link(last, target, src_dir_fd=fd, follow_symlinks=False)

    def move_aside(self, name: str, into: str | None = None) -> str:
        """Give it a name that means nothing to git, beside it or in the folder `into`. Returns its new path."""
        aside = self.aside_name(name, into)
        with self._parent(name) as (fd, last), self._parent(aside, create=True) as (new_fd, new_last):
            os.rename(last, new_last, src_dir_fd=fd, dst_dir_fd=new_fd)
        return self.path(aside)

    def aside_name(self, name: str, into: str | None = None) -> str:
        stem = self.path(name) if into is None else os.path.join(into, os.path.basename(name))
        return f"{stem}.aside-{os.urandom(3).hex()}"

    def give_access(self, name: str) -> bool:
        """Let the owner read a file, or use a folder. False if there was no need."""
        status = self.status(name)
        needed = 0o700 if status and stat.S_ISDIR(status.st_mode) else 0o400
        if not status or status.st_mode & needed == needed:
            return False
        with self._parent(name) as (fd, last):
            held = os.open(last, O_PATH | os.O_NOFOLLOW, dir_fd=fd)
        try:
            os.chmod(f"/proc/self/fd/{held}", stat.S_IMODE(status.st_mode) | needed)
        finally:
            os.close(held)
        return True

    def _entries(self, cursor: Cursor, name: str) -> dict[str, os.stat_result]:
        found = {}
        with _unless_absent():
            fd = os.open(".", os.O_RDONLY, dir_fd=cursor.go_to(self._below_root(name)))
            try:
                for entry in os.listdir(fd):
                    with _unless_absent():
                        found[os.path.join(name, entry)] = os.lstat(entry, dir_fd=fd)
            finally:
                os.close(fd)
        return found

    def _below_root(self, name: str) -> str:
        path = self.path(name)
        if not holds(self.root, path):
            raise FileNotFoundError(errno.ENOENT, "Outside the folder", path)
        return path[len(self.root) :].lstrip("/")

    @contextlib.contextmanager
    def _parent(self, name: str, create: bool = False) -> Iterator[tuple[int, str]]:
        folder, last = os.path.split(self._below_root(name))
        with Cursor(self.root, follows_root=False) as cursor:
            if create and folder:
                self._make_way(cursor, folder)
            yield cursor.go_to(folder), last or "."

    def _make_way(self, cursor: Cursor, folder: str) -> None:
        reached = ""
        for part in folder.split("/"):
            fd = cursor.go_to(reached)
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, dir_fd=fd)
                self._hand_over(part, fd)
            reached = os.path.join(reached, part)

    def _hand_over(self, name: str, fd: int) -> None:
        if os.geteuid() == 0:
            os.chown(name, *self.owner, dir_fd=fd, follow_symlinks=False)


def folder_at(path: str, roots: list[str]) -> OwnedFolder | None:
    """For a path in one of the roots. Its owner is that of the nearest folder that exists."""
    root = max((root for root in roots if holds(root, path)), key=len, default=None)
    if root is None:
        return None
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    status = os.lstat(nearest)
    return OwnedFolder(root, os.path.relpath(path, root), (status.st_uid, status.st_gid))


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
