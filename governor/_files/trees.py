"""Files below a folder that an agent has written. Paths are relative to that folder, and no symlink is followed."""

from __future__ import annotations

import contextlib
import enum
import errno
import os
import stat
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple, Self

from governor._files import attributes, content
from governor._files.cursor import O_PATH, Cursor
from governor._linux import writeback

ABSENT = (FileNotFoundError, NotADirectoryError)
OPAQUE = "user.overlay.opaque"  # On a folder of a layer, it hides what the lower layers have at that path.

# The kernel looks for whiteouts only in a folder that it merges from several layers, or that has this attribute. In any
# other folder, it lists a whiteout as a file that can't be opened or removed.
_HAS_WHITEOUTS = "user.overlay.origin"
_MOST_SYNCED_ONE_BY_ONE = 100


class Entry(NamedTuple):
    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int
    device: int
    uid: int
    gid: int
    links: int
    is_whiteout: bool  # The overlay's mark for a deleted path, which is the character device 0:0.
    allocated: int = 0  # The bytes that it takes on disk, which for a sparse file are fewer than its size.

    @classmethod
    def of(cls, status: os.stat_result) -> Entry:
        return cls(
            status.st_mode,
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
            status.st_ino,
            status.st_dev,
            status.st_uid,
            status.st_gid,
            status.st_nlink,
            stat.S_ISCHR(status.st_mode) and not status.st_rdev,
            status.st_blocks * 512,
        )

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def can_be_copied(self) -> bool:
        """Sockets and devices can't."""
        return self.is_folder or self.is_file or self.is_link or stat.S_ISFIFO(self.mode)

    @property
    def stamp(self) -> list[int]:
        """It differs once the file has been changed in any way."""
        return [self.inode, self.size, self.mtime_ns, self.ctime_ns]


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def split(path: str) -> tuple[str, str]:
    folder, _, name = path.rpartition("/")
    return folder, name


def ancestors(path: str) -> Iterator[str]:
    """From the nearest up to the root, which is the empty path."""
    while path:
        path = split(path)[0]
        yield path


def with_ancestors(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = split(path)[0]
    return found


def is_at_or_below(path: str, tops: Collection[str]) -> bool:
    return bool(tops) and (path in tops or any(folder in tops for folder in ancestors(path)))


class _Doomed(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    EMPTIED_FOLDER = enum.auto()


class Tree:
    """With `may_unlock`, it lifts a mode that shuts out the file's own owner, and puts that back as it closes."""

    def __init__(self, root: str, may_unlock: bool = True) -> None:
        self.root = root
        self._may_unlock = may_unlock and os.geteuid() != 0
        self._cursor = Cursor(root, before_entering=self._unlock if self._may_unlock else None)
        self._true_modes: dict[str, int] = {}  # Of the folders that are unlocked.
        self._last_unlocked: tuple[str, int] | None = None  # A folder, and the rights that it is known to give.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._true_modes:  # Reaching one folder may unlock another.
            # In this order, each folder comes after all that it holds.
            for path in sorted(self._true_modes, reverse=True):
                with contextlib.suppress(OSError):
                    os.chmod(_by_fd(self._cursor.go_to(path)), self._true_modes[path])
                del self._true_modes[path]
                self._last_unlocked = None
        self._cursor.close()

    def folder(self, path: str, to_write: bool = False) -> int:
        """A descriptor that stays good until the next call."""
        fd = self._cursor.go_to(path)
        if self._may_unlock:
            self._unlock(path, fd, 0o700 if to_write else 0o500)
        return fd

    def locate(self, path: str, to_write: bool = False) -> tuple[int, str]:
        """Its folder's descriptor, and its name in there."""
        folder, _, name = path.rpartition("/")
        return self.folder(folder, to_write), name or "."

    def entry(self, path: str) -> Entry | None:
        try:
            fd, name = self.locate(path)
            entry = Entry.of(os.lstat(name, dir_fd=fd))
        except ABSENT:
            return None
        if path in self._true_modes:
            return entry._replace(mode=stat.S_IFDIR | self._true_modes[path])
        return entry

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(_by_fd(self.folder(path)))
        except ABSENT:
            return []

    def walk(self, top: str = "", skipped: Container[str] = ()) -> Iterator[tuple[str, Entry]]:
        """All that is below `top`, each folder before what it holds."""
        pending = [top]
        while pending:
            folder = pending.pop()
            try:
                names = self.names(folder)
            except PermissionError:  # It is another user's, so a command could not read it either.
                continue
            for name in names:
                path = joined(folder, name)
                entry = None if path in skipped else self.entry(path)
                if entry is None:
                    continue
                yield path, entry
                if entry.is_folder:
                    pending.append(path)

    def open(self, path: str) -> BinaryIO:
        fd, name = self.locate(path)
        held = os.open(name, O_PATH | os.O_NOFOLLOW, dir_fd=fd)
        try:
            if not stat.S_ISREG(os.fstat(held).st_mode):
                raise self._no_longer_a_file(path)
            with self._readable(held):
                return open(_by_fd(held), "rb")
        finally:
            os.close(held)

    def open_listed(self, path: str) -> tuple[int, os.stat_result]:
        """A descriptor and the status of what was a regular file when it was listed. It takes fewer calls than `open`.

        If something else has taken the file's place, that is opened and closed again, without waiting for it.
        """
        folder_fd, name = self.locate(path)
        try:
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder_fd)
        except OSError:  # It may have to be unlocked, or be under a lease.
            with self.open(path) as file:
                fd = os.dup(file.fileno())
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(fd)
            raise self._no_longer_a_file(path)
        return fd, status

    def has_same_bytes(self, path: str, other: Tree, other_path: str | None = None) -> bool:
        with contextlib.suppress(*ABSENT):
            fd = self.open_listed(path)[0]
            try:
                other_fd = other.open_listed(other_path or path)[0]
                try:
                    return content.is_same(fd, other_fd)
                finally:
                    os.close(other_fd)
            finally:
                os.close(fd)
        return False

    def sync(self, entries: Mapping[str, Entry]) -> None:
        """See that these files and folders are on disk."""
        # The whole file system is synced sooner than many files, unless another program is writing to it.
        if len(entries) > _MOST_SYNCED_ONE_BY_ONE:
            sync(_by_fd(self.folder("")), writeback.sync_file_system)
            return
        for path, entry in entries.items():
            with contextlib.suppress(*ABSENT):
                if entry.is_file:
                    with self.open(path) as file:
                        os.fsync(file.fileno())
                elif entry.is_folder:
                    sync(_by_fd(self.folder(path)))

    def target(self, link: str) -> str:
        fd, name = self.locate(link)
        return os.readlink(name, dir_fd=fd)

    def is_opaque(self, folder: str) -> bool:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return os.getxattr(_by_fd(self.folder(folder)), OPAQUE) == b"y"
        return False

    def make_opaque(self, folder: str) -> None:
        if sys.platform == "linux":
            os.setxattr(_by_fd(self.folder(folder, to_write=True)), OPAQUE, b"y")

    def make_whiteout(self, path: str) -> None:
        fd, name = self.locate(path, to_write=True)
        os.mknod(name, stat.S_IFCHR, 0, dir_fd=fd)
        if sys.platform == "linux" and name != path:  # The roots of the layers are always merged.
            with contextlib.suppress(OSError):  # A file system without attributes holds no overlay.
                os.setxattr(_by_fd(fd), _HAS_WHITEOUTS, b"")

    def attributes(self, path: str) -> dict[str, bytes]:
        """The extended attributes of a file or a folder that go with a copy of it."""
        try:
            fd, name = self.locate(path)
            held = os.open(name, O_PATH | os.O_NOFOLLOW, dir_fd=fd)
        except ABSENT:
            return {}
        try:
            if not attributes.names(_by_fd(held)):
                return {}
            with self._readable(held):
                return attributes.read(_by_fd(held))
        finally:
            os.close(held)

    def make_folder(self, path: str) -> None:
        fd, name = self.locate(path, to_write=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=fd)

    def set_folder(
        self, path: str, like: Entry, with_time: bool = True, with_attributes: Mapping[str, bytes] | None = None
    ) -> None:
        """Give it that one's owner and mode."""
        name = _by_fd(self.folder(path, to_write=with_attributes is not None))
        give_owner(name, like)
        if with_attributes is not None:
            attributes.replace(name, with_attributes)
        if with_time:
            os.utime(name, ns=(like.mtime_ns, like.mtime_ns))
        self._true_modes.pop(path, None)
        self._last_unlocked = None
        os.chmod(name, stat.S_IMODE(like.mode))

    def rename(self, path: str, new_name: str) -> None:
        """Within its folder. It replaces a file of that name."""
        unlocked = [each for each in self._true_modes if f"{each}/".startswith(f"{path}/")]
        for folder in sorted(unlocked, reverse=True):
            os.chmod(_by_fd(self._cursor.go_to(folder)), self._true_modes.pop(folder))
            self._last_unlocked = None
        fd, name = self.locate(path, to_write=True)
        os.rename(name, new_name, src_dir_fd=fd, dst_dir_fd=fd)

    def remove_one(self, path: str, is_folder: bool) -> None:
        fd, name = self.locate(path, to_write=True)
        if not is_folder:
            os.unlink(name, dir_fd=fd)
            return
        os.rmdir(name, dir_fd=fd)
        self._cursor.leave(path)
        self._true_modes.pop(path, None)
        self._last_unlocked = None

    def remove(self, path: str, kept: Container[str] = ()) -> None:
        """With all that it holds, but for the `kept` paths and the folders on the way to them. The root stays.

        It removes all that it can before it raises, and it enters no mount of this process's.
        """
        entry = self.entry(path)
        if entry is None:
            return
        failure = None
        pending = [(path, _Doomed.FOLDER if entry.is_folder else _Doomed.FILE)]
        while pending:
            each, kind = pending.pop()
            try:
                is_gone = self._remove_unless_filled(each, is_folder=kind is not _Doomed.FILE)
                if kind is _Doomed.FOLDER and not is_gone:
                    pending.append((each, _Doomed.EMPTIED_FOLDER))
                    pending += self._doomed_in(each, kept)
            except OSError as error:
                failure = failure or error
        if failure:
            raise failure

    def _remove_unless_filled(self, path: str, is_folder: bool) -> bool:
        """Whether it is gone."""
        if not path:
            return False
        try:
            self.remove_one(path, is_folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise
            return error.errno == errno.ENOENT
        return True

    def _doomed_in(self, folder: str, kept: Container[str]) -> list[tuple[str, _Doomed]]:
        doomed = []
        with contextlib.suppress(*ABSENT, PermissionError), os.scandir(_by_fd(self.folder(folder))) as listing:
            for found in listing:
                path = joined(folder, found.name)
                if path not in kept:
                    doomed.append((path, _Doomed.FOLDER if found.is_dir(follow_symlinks=False) else _Doomed.FILE))
        return doomed

    def _no_longer_a_file(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, "It is no longer a regular file", f"{self.root}/{path}")

    @contextlib.contextmanager
    def _readable(self, fd: int) -> Iterator[None]:
        status = os.fstat(fd)
        if status.st_mode & 0o400 or not self._may_unlock or status.st_uid != os.geteuid():
            yield
            return
        os.chmod(_by_fd(fd), status.st_mode | 0o400)
        try:
            yield
        finally:
            os.chmod(_by_fd(fd), status.st_mode)

    def _unlock(self, path: str, fd: int, needed: int = 0o500) -> None:
        if self._last_unlocked in ((path, needed), (path, 0o700)):
            return
        status = os.fstat(fd)
        if status.st_mode & needed != needed and status.st_uid == os.geteuid():
            self._true_modes.setdefault(path, stat.S_IMODE(status.st_mode))
            os.chmod(_by_fd(fd), status.st_mode | 0o700)
        self._last_unlocked = (path, needed)


def remove_all(path: str) -> None:
    """Remove a file or a folder, with all that it holds. Links are followed only on the way to it."""
    parent, name = os.path.split(path)
    with contextlib.suppress(FileNotFoundError), Tree(parent) as tree:
        tree.remove(name)


def give_owner(path: str | int, like: Entry, folder_fd: int | None = None) -> None:
    """Only root can, and only where its user namespace has those ids. With `folder_fd`, no link is followed."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.chown(path, like.uid, like.gid, dir_fd=folder_fd, follow_symlinks=folder_fd is None)


def sync(path: str, how: Callable[[int], None] = os.fsync) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        how(fd)
    finally:
        os.close(fd)


def _by_fd(fd: int) -> str:
    return f"/proc/self/fd/{fd}"
