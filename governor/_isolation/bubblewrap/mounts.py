"""The table of a sandbox's mounts and symlinks, and where a path leads in it. It knows nothing of policies."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Mapping, Sequence, Set

from governor._policy.binds import holds
from governor._policy.links import trace

# What a mount is. The first three show the host's files, and are named after bwrap's options.
READ_ONLY, WRITABLE, DEVICES = "ro-bind", "bind", "dev-bind"
COW = "copy-on-write"  # It shows the host's files too. bwrap binds them read-only, and the keeper swaps that mount.
TMPFS, PROC, DEV = "tmpfs", "proc", "dev"
ON_DISK = "on disk"  # A private folder that the keeper made on the host.
SEALED = "sealed"  # A read-only folder that holds only what is mounted in it.
BLANK = "blank"  # An empty, read-only file.
FOLDER = "dir"  # No mount, but a plain folder in a private one.
BINDS = (READ_ONLY, WRITABLE, DEVICES, COW)
MADE_BY_BWRAP = (TMPFS, ON_DISK, SEALED)  # In these, bwrap may make folders and symlinks.


class Mounts:
    """Keyed by the path in the sandbox. The deepest mount over a path decides what is there."""

    table: Mapping[str, tuple[str, str]]  # Each value is the kind and the host's path.
    links: Mapping[str, str]
    parents: Set[str]  # The folders on the way to a mount or a symlink.
    _points_of: Mapping[str, Sequence[str]]

    def point_over(self, path: str) -> str:
        while path not in self.table:
            path = path.rpartition("/")[0] or "/"
        return path

    def kind_at(self, path: str) -> str:
        return self.table[self.point_over(path)][0]

    def host_path(self, path: str) -> str | None:
        """The host's file that is at this path of the sandbox, which has no symlink among its folders."""
        kind, source = self.table[point := self.point_over(path)]
        return _moved(path, point, source) if kind in BINDS else None

    def places_of(self, host_path: str) -> list[str]:
        """Each path at which the sandbox shows this real path of the host."""
        places = (
            _moved(host_path, source, point)
            for source in (host_path, *parents_of(host_path))
            for point in self._points_of.get(source, ())
        )
        return [place for place in dict.fromkeys(places) if self.host_path(place) == host_path]

    def mounts_on(self, point: str) -> tuple[str, ...]:
        """The points of the mounts that lie directly on this one."""
        return tuple(path for path in self.table if path != "/" and self.point_over(os.path.dirname(path)) == point)

    def follow(self, path: str) -> tuple[dict[str, str], str]:
        """As `trace`, in the sandbox. Past the edge of the view it goes on over the host, to name what is missing."""
        return trace(path, self._read_link)

    def in_order(self) -> list[tuple[str, tuple[str, str]]]:
        """Parents first, so that a nested bind wins whatever the order given.

        The folders on the way are listed too: left to itself, bwrap closes them to all but the caller.
        """
        folders = {path: (FOLDER, "") for path in self.parents if self.kind_at(path) in MADE_BY_BWRAP}
        return sorted({**folders, **self.table}.items(), key=lambda mount: mount[0].rstrip("/").count("/"))

    def _read_link(self, path: str) -> str:
        if host_path := self.host_path(path):
            return os.readlink(host_path)
        if path in self.links:
            return self.links[path]
        if path in self.parents or path in self.table:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), path)
        return os.readlink(path)


class MountsDraft(Mounts):
    """A table that is being built."""

    def __init__(self) -> None:
        self.table: dict[str, tuple[str, str]] = {"/": (TMPFS, "")}
        self.links: dict[str, str] = {}
        self.parents: set[str] = set()
        self._points_of: dict[str, list[str]] = {}

    def add(self, point: str, kind: str, source: str = "") -> None:
        self.table[point] = (kind, source)
        self._points_of.setdefault(source, []).append(point)
        self.parents.update(parents_of(point))

    def finished(self) -> Mounts:
        """A copy that can only be read."""
        other = Mounts()
        other.table, other.links, other.parents = dict(self.table), dict(self.links), frozenset(self.parents)
        other._points_of = {source: tuple(points) for source, points in self._points_of.items()}
        return other

    def add_links(self, links: dict[str, str]) -> None:
        self.links |= links
        for link in links:
            self.parents.update(parents_of(link))

    def drop_needless_binds(self) -> None:
        """Each mount is a border that `rename` and `link` can't cross, and slows the launch."""
        for point, (kind, source) in list(self.table.items()):
            if kind in BINDS and point != "/":
                del self.table[point]
                if (self.kind_at(point), self.host_path(point)) != (kind, source):
                    self.table[point] = (kind, source)

    def remove_below(self, folder: str) -> None:
        if folder in self.parents:
            for paths in (self.table, self.links):
                for path in [path for path in paths if holds(folder, path)]:
                    del paths[path]
            self.parents = {path for path in self.parents if not holds(folder, path)}

    def cover(self, place: str, kind: str, source: str = "") -> None:
        """Mount over part of a bind. The writable folders above become mounts too, so that none can be renamed."""
        for parent in parents_of(place):
            if parent not in self.table and self.kind_at(parent) == WRITABLE:
                self.add(parent, WRITABLE, self.host_path(parent) or "")
        self.add(place, kind, source)


def parents_of(path: str) -> Iterator[str]:
    """From the nearest up to the root."""
    while path != "/":
        path = path.rpartition("/")[0] or "/"
        yield path


def _moved(path: str, old_folder: str, new_folder: str) -> str:
    return (new_folder.rstrip("/") + path[len(old_folder.rstrip("/")) :]).rstrip("/") or "/"
