"""A pool's ledger: one account for each box that is running in it, in the pool's own file.

Each keeper has a slot, which only it writes, and holds a POSIX lock on that slot's first byte. So the account of a
keeper that has died counts for nothing, and no daemon is needed. Nobody ever waits for a lock, so a process that is
stopped holds up no other. To take more, a keeper writes its new account and then reads the others again. Of two that
do so at once, at least one sees the other and takes its change back.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import os
import signal
import struct
import time
import zlib
from collections.abc import Iterable
from io import FileIO

from governor._linux.files import read
from governor._pool import queue_files
from governor._pool.lending import Account

FIRST_SLOT = 8192  # The file's first bytes are for `Membership`, and the slots start here.
RING = signal.SIGURG  # This signal tells a keeper to read the ledger. Any other process ignores it by default.

_FIELDS = struct.Struct("<16s7qbidq2d?q")
_SLOT_BYTES = _FIELDS.size + 4
_EMPTY = bytes(_SLOT_BYTES)
_READS = 5  # A read that overlaps a write fails its checksum, and is tried up to this many times.
_LIVENESS_KEPT_S = 0.1


class LedgerReader:
    """Reads ledgers. It briefly remembers which accounts are dead, since checking takes a system call for each."""

    def __init__(self) -> None:
        self._dead: set[bytes] = set()
        self._checked_at = 0.0

    def of_pool(self, name: str) -> list[Account]:
        """Return a pool's live accounts.

        A member of any pool must not call this, because closing a file drops all of the process's POSIX locks on it.
        """
        accounts = []
        is_due = self._is_check_due()
        for path in queue_files.pool_files(name):
            with contextlib.suppress(OSError), FileIO(path) as file:
                accounts += self._accounts(file.fileno(), None, is_due)
        return accounts

    def _is_check_due(self) -> bool:
        now = time.monotonic()
        is_due = now >= self._checked_at + _LIVENESS_KEPT_S
        if is_due:
            self._dead = set()
            self._checked_at = now
        return is_due

    def _accounts(self, fd: int, but: int | None, should_check: bool) -> list[Account]:
        slots = {at: data for at, data in _slots(fd).items() if at != but and data != _EMPTY}
        if should_check:
            self._dead.update(data for at, data in slots.items() if _is_abandoned(fd, at))
        return [_decoded(data) for data in slots.values() if data not in self._dead]


class Ledger(LedgerReader):
    """A keeper's slot, in a file that its `Membership` holds open. Raises OSError if the file has no room for one."""

    def __init__(self, fd: int, account: Account) -> None:
        super().__init__()
        self._fd = fd
        slots = _slots(fd)
        # Empty slots are tried first, then those of dead keepers, and then new ones at the end of the file.
        places = itertools.chain(
            sorted(slots, key=lambda at: slots[at] != _EMPTY),
            itertools.count(FIRST_SLOT + len(slots) * _SLOT_BYTES, _SLOT_BYTES),
        )
        self._at = next(at for at in places if _try_lock(fd, at, fcntl.LOCK_EX))
        os.pwrite(fd, _encoded(account), self._at)

    def post(self, account: Account | None) -> None:
        """Write the account to this keeper's slot. None empties the slot."""
        with contextlib.suppress(OSError):
            os.pwrite(self._fd, _encoded(account) if account else _EMPTY, self._at)

    def others(self) -> list[Account]:
        return self._accounts(self._fd, self._at, self._is_check_due())


def starting(shares: Iterable[queue_files.QueueSummary]) -> list[Account]:
    """Stand-ins for the boxes that their callers have admitted, and whose keepers have yet to open an account.

    Read the shares before the ledger. A box is in the ledger before it leaves its share, so then none is missed.
    """
    found = []
    for share in shares:
        reserved, tasks, boxes = share.used
        if boxes:
            ceiling = reserved + share.headroom_bytes
            found.append(expected(share.path, int(reserved), int(ceiling), int(tasks), int(boxes)))
    return found


def expected(box_id: str, reserved: int, ceiling: int, tasks: int, boxes: int = 1) -> Account:
    """Return the combined account that this many boxes are expected to open.

    Their backend is not known yet, so they are assumed to get cgroups if the host has them.
    """
    account = Account.opening(box_id, reserved, ceiling, tasks)
    return account._replace(overdraft=boxes * account.in_a_cgroup().overdraft) if _has_cgroups() else account


@functools.cache
def _has_cgroups() -> bool:
    return b"memory" in (read("/sys/fs/cgroup/cgroup.controllers") or b"")


def ring(accounts: Iterable[Account]) -> None:
    for account in accounts:
        if account.pid > 0:
            with contextlib.suppress(OSError):
                os.kill(account.pid, RING)


def _slots(fd: int) -> dict[int, bytes]:
    """Return the ledger's slots by offset. A slot that keeps failing its checksum counts as empty."""
    for _ in range(_READS):
        table = os.pread(fd, max(0, os.fstat(fd).st_size - FIRST_SLOT), FIRST_SLOT)
        slots = {FIRST_SLOT + at: table[at : at + _SLOT_BYTES] for at in range(0, len(table), _SLOT_BYTES)}
        torn = [at for at, data in slots.items() if data != _EMPTY and data[-4:] != _checksum(data[:-4])]
        if not torn:
            break
    return slots | dict.fromkeys(torn, _EMPTY)


def _try_lock(fd: int, at: int, how: int) -> bool:
    try:
        fcntl.lockf(fd, how | fcntl.LOCK_NB, 1, at)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_abandoned(fd: int, at: int) -> bool:
    is_free = _try_lock(fd, at, fcntl.LOCK_SH)
    if is_free:
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, at)
    return is_free


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _encoded(account: Account) -> bytes:
    data = _FIELDS.pack(account.id.encode(), *account[1:])
    return data + _checksum(data)


def _decoded(data: bytes) -> Account:
    box_id, *figures = _FIELDS.unpack_from(data)
    return Account(box_id.rstrip(b"\0").decode(), *figures)
