"""What the processes that queue for a pool know of each other.

Each process that waits for a pool, or holds places in it, keeps one locked file, its *share*. The file starts with a
summary, which the others read to take turns, and goes on with the waiters, for operators. A share that nobody has
locked is a dead process's, and counts for nothing. Only its owner writes a share, and nobody waits for a lock, so a
process that is stopped can't hold up a reader.

    POOL.TOKEN.share    the file
    POOL.TOKEN.bell     a FIFO, while that process has waiters: a byte tells it to look again

They are opened as file objects, since a bare descriptor would leak if an interrupt came before it was stored.
"""

from __future__ import annotations

import fcntl
import os
import time
from io import FileIO
from typing import Any, NamedTuple

from governor._pool.forks import Waiter
from governor._protocol import wire
from governor._state import shelves
from governor._state.location import state_dir
from governor._text.names import escaped

_PART = "queues"
_SUMMARY_BYTES = 256
_MOST_DETAILS_BYTES = 64 << 20
_PRIME = 2**61 - 1
_READS = 5  # A read that overlaps a write fails its checksum, and is tried up to this many times.
_STALLED_AFTER_S = 5
_SHELVES_KEPT_S = 0.1

_known: dict[str, tuple[object, list[str]]] = {}


class QueueSummary(NamedTuple):
    """One process's part in a queue."""

    path: str
    # These are the memory, tasks and number of the runs that the process has admitted and that have yet to start.
    used: tuple[float, ...]
    # This time ranks the process's first waiter, if that waiter takes turns with other processes.
    first_at: float | None
    written_at: float
    headroom_bytes: float = 0  # This is the most that any one of the admitted runs may borrow.

    @property
    def turn(self) -> tuple[float, str] | None:
        """The process's rank in the queue, or None.

        One that is stopped, as by Ctrl-Z, is passed over until it resumes.
        """
        if self.first_at is None or time.monotonic() - self.written_at > _STALLED_AFTER_S:
            return None
        return self.first_at, self.path


class Share:
    """This process's files for one pool."""

    def __init__(self, pool: str) -> None:
        self._pool = pool
        self.path = ""
        self._file: FileIO | None = None
        self._bell: FileIO | None = None

    @property
    def is_open(self) -> bool:
        """Whether the file is open and still exists. Deleting the state folder makes this false."""
        return self._file is not None and not self._file.closed and os.fstat(self._file.fileno()).st_nlink > 0

    def open(self) -> None:
        """Raises OSError if neither the state folder nor its spare takes the file."""
        try:
            self._open_on(shelf_to_write(is_spare=False))
        except OSError:
            self._open_on(shelf_to_write(is_spare=True))

    def summarize(self, used: tuple[float, ...], headroom_bytes: float, first_at: float | None) -> None:
        self._write(_sealed((used, first_at, time.monotonic(), headroom_bytes)), 0)

    def describe(self, settings: dict[str, Any], waiters: list[dict[str, Any]], line: list[Waiter]) -> None:
        """`waiters` are for operators, and `line` is for the other processes' forks."""
        details = {"pool": self._pool, "pid": os.getpid(), "settings": settings, "waiters": waiters}
        details["line"] = [tuple(waiter) for waiter in line]
        self._write(_sealed(details), _SUMMARY_BYTES)

    def silenced_bell(self) -> int | None:
        """Empty the bell, and return its descriptor, or None if the FIFO can't be made.

        The descriptor turns readable when the queue may have moved.
        """
        try:
            if self._bell is None and self.path:
                os.mkfifo(_bell_of(self.path), 0o600)
                self._bell = FileIO(_bell_of(self.path), "rb+")
                os.set_blocking(self._bell.fileno(), False)
        except OSError:
            pass
        if self._bell is None or self._bell.closed:
            return None
        self._bell.read(65536)
        return self._bell.fileno()

    def close(self) -> None:
        if self.path:
            _remove(self.path)
        self.forget()

    def forget(self) -> None:
        """Let go of the files and leave them in place, as the child of a fork must."""
        for file in (self._file, self._bell):
            if file is not None:
                file.close()
        self.path = ""
        self._file = None
        self._bell = None

    def _open_on(self, shelf: str) -> None:
        while not self.is_open:  # This is a loop because a sweep may delete the new file before it is locked.
            self.close()
            self.path = f"{shelf}{escaped(self._pool)}.{os.urandom(6).hex()}.share"
            file = FileIO(self.path, "xb+")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.pwrite(file.fileno(), _sealed(((0, 0, 0), None, 0.0)), 0)
                self._file = file
            except BlockingIOError:
                pass
            finally:
                if self._file is not file:
                    file.close()
                    self.close()

    def _write(self, data: bytes, offset: int) -> None:
        if self._file is not None:
            os.pwrite(self._file.fileno(), data, offset)


def files_of(pool: str | None = None) -> list[str]:
    """The paths of all that is kept for one pool's queue, or for every pool's."""
    paths = []
    wanted = "" if pool is None else escaped(pool) + "."
    for shelf in _known_shelves(_PART):
        folder, _, start = shelf.rpartition("/")
        try:
            paths += [f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(start + wanted)]
        except OSError:
            pass
    return paths


def pool_files(pool: str) -> list[str]:
    """Where the pool's own file may be."""
    return [f"{shelf}{escaped(pool)}.pool" for shelf in _known_shelves("pools")]


def shelf_to_write(is_spare: bool) -> str:
    """Return the main or the spare shelf, and create its folder. Raises OSError if that fails."""
    if is_spare:
        _known.clear()
    return (shelves.spare_shelf if is_spare else shelves.main_shelf)(_PART, create=True)


def _known_shelves(part: str) -> list[str]:
    """Return `shelves.shelves(part)` from a short-lived cache.

    Checking who owns the folders takes longer than everything else that a run does in this module.
    """
    key = (state_dir(), os.geteuid(), time.monotonic() // _SHELVES_KEPT_S)
    known_for, found = _known.get(part, (None, []))
    if known_for != key:
        try:
            found = shelves.shelves(part)
        except OSError:
            found = []
        _known[part] = key, found
    return found


def summary_of(path: str) -> QueueSummary | None:
    """Read the summary of a share. Return None if its process has died or left the queue."""
    try:
        with FileIO(path, "rb") as file:
            if _is_held(file):
                # An unreadable summary is in the middle of a write. To be safe, it counts as using the whole pool for
                # now.
                return QueueSummary(path, *(_unsealed(file, 0) or ((1 << 62,) * 3, None, 0.0)))
    except (OSError, TypeError):
        pass
    return None


def summaries(paths: list[str]) -> list[QueueSummary]:
    found = [summary_of(path) for path in paths if path.endswith(".share")]
    return [summary for summary in found if summary]


def ring(path: str) -> None:
    """Have the process of this share look at the queue again."""
    try:
        # The FIFO is opened for reading too, so that the write can't raise SIGPIPE.
        with FileIO(_bell_of(path), "rb+") as bell:
            os.set_blocking(bell.fileno(), False)
            bell.write(b".")
    except OSError:
        pass


def ring_first(paths: list[str], but: str) -> None:
    """Wake the process whose turn is next, leaving out the share `but`."""
    shares = [path.removesuffix(".bell") + ".share" for path in paths if path.endswith(".bell")]
    others = summaries([path for path in shares if path != but])
    first = min(filter(None, (summary.turn for summary in others)), default=None)
    if first:
        _, path = first
        ring(path)


def line_in(paths: list[str]) -> list[Waiter]:
    """The waiters of these shares that could keep a fork from ever starting."""
    return [Waiter(*waiter) for share in described(paths) for waiter in share.get("line", ())]


def described(paths: list[str] | None = None) -> list[dict[str, Any]]:
    """For each live share: `pool`, `pid`, the `settings` of its `Pool`, its `waiters`, and how many are `starting`."""
    found = []
    for path in files_of() if paths is None else paths:
        try:
            if path.endswith(".share"):
                with FileIO(path, "rb") as file:
                    details = _unsealed(file, _SUMMARY_BYTES) if _is_held(file) else None
                    if details:
                        used = _unsealed(file, 0)[0]
                        found.append(details | {"starting": used[2]})
        except (OSError, TypeError, LookupError):
            pass
    return found


def waiting() -> list[dict[str, Any]]:
    """Who waits for any of this user's pools, the longest first."""
    waiters = [
        waiter | {"pool": share["pool"], "pid": share["pid"], "state": "waiting"}
        for share in described()
        for waiter in share["waiters"]
    ]
    return sorted(waiters, key=lambda waiter: waiter["waiting_since"])


def remove_dead() -> None:
    for path in files_of():
        try:
            if path.endswith(".share"):
                with FileIO(path, "rb") as file:
                    if not _is_held(file):
                        _remove(path)
        except OSError:
            pass


def _is_held(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _bell_of(path: str) -> str:
    return path.removesuffix(".share") + ".bell"


def _remove(path: str) -> None:
    for each in (_bell_of(path), path):
        try:
            os.unlink(each)
        except OSError:
            pass


def _checksum(data: bytes) -> bytes:
    return (int.from_bytes(data) % _PRIME).to_bytes(8)


def _sealed(value: object) -> bytes:
    data = wire.encode(value)
    return data + _checksum(data)


def _unsealed(file: FileIO, offset: int) -> Any:
    for _ in range(_READS):
        size = 4 + int.from_bytes(os.pread(file.fileno(), 4, offset), "little")
        data = os.pread(file.fileno(), min(size, _MOST_DETAILS_BYTES) + 8, offset)
        if len(data) == size + 8 and data[size:] == _checksum(data[:size]):
            try:
                return wire.decode(data)[0]
            except (ValueError, EOFError):
                break
    return None
