"""What a host's folder was like at a sandbox's first opening. `apply` needs that, and an overlay records none of it.

That a file has changed since then shows in its ctime, so the time of the opening is nearly all that is needed. But a
file that has been deleted leaves no trace. So the names in each folder are listed as well, and each repository's refs
and index are kept. For a large folder that goes on in the background, so opening takes no longer.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import signal
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from governor._files.trees import Entry, Tree, joined
from governor._kernel import children, files
from governor._store.copying import copy_content
from governor._store.layout import Holder, Store, write_whole
from governor._store.merged import Overlaid
from governor._store.refs import packed_refs_in, refs_in

_AT_ONCE_S = 0.002
_SECOND_NS = 10**9


class Listing(NamedTuple):
    inode: int
    mode: int
    names: frozenset[str]


def record(holder: Holder, folder: str, worktree: str | None) -> str:
    """Gives the new layer. `worktree` is as in a `Volume`."""
    layer = holder.new_layer()
    where = holder.store.files_of(layer)
    opened_at_ns, deadline = time.time_ns(), time.monotonic() + _AT_ONCE_S
    write_whole(f"{where}/opened", b"%d" % opened_at_ns)
    with Tree(folder, may_unlock=False) as host, open(f"{where}/opened", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A lock on the layer's token would make closing wait for the listing.
        keepers_fds = files.open_fds() - {host.folder(""), lock.fileno(), 0, 1, 2}
        steps = _scan(host, where, opened_at_ns, worktree)
        with contextlib.closing(steps):
            if all(time.monotonic() < deadline for _ in steps):
                return layer
            if pid := os.fork():
                children.helpers.add(pid)
                return layer
            try:
                signal.set_wakeup_fd(-1)
                for fd in keepers_fds:
                    os.close(fd)
                os.nice(10)
                all(os.fstat(lock.fileno()).st_nlink for _ in steps)  # It stops once the layer has been dropped.
            finally:
                os._exit(0)


def _scan(host: Tree, where: str, opened_at_ns: int, worktree: str | None) -> Generator[None, None, None]:
    listings: dict[str, list[object] | None] = {}
    pending = [""] if worktree is None else []
    if worktree is not None:
        yield from _keep_repository(host, "", worktree, where)
    while pending:
        folder = pending.pop()
        listings[folder] = None
        with contextlib.suppress(OSError):
            found = list(os.scandir(f"/proc/self/fd/{host.folder(folder)}"))
            inner = [joined(folder, one.name) for one in found if one.is_dir(follow_symlinks=False)]
            # If the folder has changed before we came to it, nothing can be said of it.
            if (entry := host.entry(folder)) and entry.ctime_ns <= opened_at_ns:
                listings[folder] = [entry.inode, entry.mode, "/".join(one.name for one in found)]
            if (git_folder := joined(folder, ".git")) in inner:
                inner.remove(git_folder)
                for each in (git_folder, *submodules_in(Overlaid(host), git_folder, host.names)):
                    yield from _keep_repository(host, each, each, where)
            pending += inner
        yield
    write_whole(f"{where}/folders", zlib.compress(json.dumps(listings).encode(), 1))


def await_scan(where: str) -> None:
    """`where` is the folder of the layer's files, which may be gone."""
    with contextlib.suppress(FileNotFoundError), open(f"{where}/opened", "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)


def submodules_in(view: Overlaid, git_folder: str, names_in: Callable[[str], Iterable[str]]) -> Iterator[str]:
    """The git folders that are kept inside this one, at any depth. A submodule's name may have slashes."""
    pending = [joined(git_folder, "modules")]
    while pending:
        folder = pending.pop()
        for path in (joined(folder, name) for name in names_in(folder)):
            is_one = view.locate(f"{path}/HEAD") is not None
            pending.append(f"{path}/modules" if is_one else path)
            yield from [path] * is_one


def _keep_repository(host: Tree, git_folder: str, own_folder: str, where: str) -> Iterator[None]:
    stem = _stem(where, git_folder)
    refs = [refs_in(Overlaid(host), git_folder, own_folder), packed_refs_in(Overlaid(host), git_folder)]
    with contextlib.suppress(FileNotFoundError), host.open(joined(own_folder, "index")) as index:
        yield  # git replaces an index whole, so the open file stays as it is.
        with open(f"{stem}.index", "wb") as copy:
            copy_content(index, copy.fileno())
    write_whole(f"{stem}.refs", json.dumps(refs).encode())


def _stem(where: str, git_folder: str) -> str:
    return f"{where}/{hashlib.sha256(os.fsencode(git_folder)).hexdigest()[:16]}"


class Origin:
    def __init__(self, store: Store, layer: str, folder: str) -> None:
        self._folder = folder
        self._where = store.files_of(layer)
        self._opened_at_ns = int(files.read(f"{self._where}/opened") or 0)

    def is_recent(self, entry: Entry) -> bool:
        """Whether it has changed since the opening. Some file systems round a time down by up to two seconds."""
        may_be_rounded = not entry.ctime_ns % _SECOND_NS and not self._keeps_fractions
        return entry.ctime_ns + 2 * _SECOND_NS * may_be_rounded > self._opened_at_ns

    @functools.cached_property
    def _keeps_fractions(self) -> bool:
        """One whole second proves nothing, since some kernels' clocks tick in whole milliseconds."""
        parts = self._folder.split("/")
        own, *above = (os.stat("/".join(parts[:end]) or "/") for end in range(len(parts), 0, -1))
        times = ((one.st_ctime_ns, one.st_atime_ns) for one in (own, *above) if one.st_dev == own.st_dev)
        return any(time_ns % _SECOND_NS for pair in times for time_ns in pair)

    def listing(self, folder: str) -> Listing | None:
        """None if it was no folder, or nothing is known."""
        stored = (self._listings or {}).get(folder)
        if isinstance(stored, list) and self._listings:
            stored = self._listings[folder] = Listing(stored[0], stored[1], frozenset(stored[2].split("/")))
        return stored

    def had(self, path: str) -> bool | None:
        """None if that is not known."""
        folder = ""
        for name in path.split("/"):
            if self._listings is not None and folder not in self._listings:
                return False
            if (listing := self.listing(folder)) and name not in listing.names:
                return False
            folder = joined(folder, name)
        return True if listing else None

    def repository(self, git_folder: str) -> tuple[dict[str, str], dict[str, str], str]:
        """Its refs, those in `packed-refs`, and the path of a copy of its index. All are empty if it was not there."""
        stem = _stem(self._where, git_folder)
        if not os.path.exists(f"{stem}.refs"):
            await_scan(self._where)
        refs, packed = json.loads(files.read(f"{stem}.refs") or "[{}, {}]")
        return refs, packed, f"{stem}.index"

    @functools.cached_property
    def _listings(self) -> dict[str, Any] | None:
        """Reading these takes as long as the folder is large, so it is done only where the host has changed it."""
        await_scan(self._where)
        try:
            with open(f"{self._where}/folders", "rb") as file:
                listings: dict[str, Any] = json.loads(zlib.decompress(file.read()))
        except (FileNotFoundError, zlib.error):
            return None
        return listings
