"""One walk over a folder of the host's, which notes enough about each file to tell later whether it has changed."""

from __future__ import annotations

import marshal
import os
import stat
from collections.abc import Collection

from governor._files.trees import ABSENT, Tree, joined, split
from governor._policy.hidden import HiddenPaths

# A file's mode, inode, size, mtime and ctime. Every change to the file gives it a new stamp.
Stamp = tuple[int, int, int, int, int]
# The stamp of each entry of a folder. The folder's own is under the empty name.
Listing = dict[str, Stamp]

SUBFOLDER: Stamp = (stat.S_IFDIR, 0, 0, 0, 0)  # Its true stamp is in its own listing.
# An empty file or folder stands where something is left out, so that it can be mounted over.
EMPTY_FILE: Stamp = (stat.S_IFREG | 0o644, 0, 0, 0, 0)
EMPTY_FOLDER: Stamp = (stat.S_IFDIR | 0o755, 0, 0, 0, 0)

_COPIED_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO)
_MARSHAL_VERSION = 2  # Later versions can write equal values in different ways.


def packed(listing: Listing) -> bytes:
    """Equal listings give equal bytes, so the folders that haven't changed are never unpacked."""
    return marshal.dumps(listing, _MARSHAL_VERSION)


def unpacked(data: bytes | None) -> Listing:
    listing: Listing = marshal.loads(data) if data else {}
    return listing


def stamp_of(status: os.stat_result) -> Stamp:
    return (status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Survey:
    """The `covered` paths have mounts on them in the sandbox. A change from `since_ns` on counts as under way."""

    def __init__(self, host: Tree, covered: Collection[str], hidden: HiddenPaths, since_ns: int) -> None:
        self.listings: dict[str, bytes] = {}  # Each folder comes before those that it holds.
        self.bytes_in: dict[str, int] = {}  # For each folder, the size of the files that are directly in it.
        self.unreadable: list[str] = []
        self.changing: list[str] = []
        self._host = host
        self._hidden = hidden
        self._since_ns = since_ns
        self._covered = frozenset(covered)
        self._with_covered = {split(path)[0] for path in covered}
        self._pending = [""]
        while self._pending:
            folder = self._pending.pop()
            self.listings[folder] = packed(self._listing_of(folder))

    def _listing_of(self, folder: str) -> Listing:
        if folder in self._covered:
            return {"": EMPTY_FOLDER}
        try:
            fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._host.folder(folder))
        except (*ABSENT, PermissionError) as error:
            if not folder:
                raise
            (self.unreadable if isinstance(error, PermissionError) else self.changing).append(folder)
            return {"": EMPTY_FOLDER}
        try:
            return self._read(folder, fd)
        finally:
            os.close(fd)

    def _read(self, folder: str, fd: int) -> Listing:
        listing: Listing = {}
        size_bytes = 0
        names = sorted(os.listdir(fd))
        left_out = self._left_out(folder, names)
        for name in names:
            try:
                status = os.lstat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            kind = stat.S_IFMT(status.st_mode)
            if name in left_out and joined(folder, name) not in self._covered:
                continue
            if kind == stat.S_IFDIR:
                listing[name] = SUBFOLDER
                self._pending.append(joined(folder, name))
            elif name in left_out:
                listing[name] = EMPTY_FILE
            elif kind in _COPIED_KINDS:
                listing[name] = stamp_of(status)
                size_bytes += status.st_size if status.st_size < 65536 else min(status.st_size, status.st_blocks * 512)
        # The folder's own stamp is read last, so that it shows any entry that came or went during the listing.
        listing[""] = stamp_of(os.fstat(fd))
        self.changing += [joined(folder, name) for name, stamp in listing.items() if stamp[4] >= self._since_ns]
        self.bytes_in[folder] = size_bytes
        return listing

    def _left_out(self, folder: str, names: list[str]) -> set[str]:
        left_out = set(self._hidden.names_in(f"{self._host.root}/{folder}", names))
        if folder in self._with_covered:
            left_out.update(name for name in names if joined(folder, name) in self._covered)
        if "/.git/" in f"{self._host.root}/{folder}/":
            # The git that holds such a lock is on the host, so in the sandbox it would never be released.
            left_out.update(name for name in names if name.endswith(".lock"))
        return left_out
