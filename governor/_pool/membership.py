"""Who is using which pool. A pool's file holds its ceiling, the cgroups made for it, and its ledger (`accounts`).

Two bytes of the file serve as locks. The first guards changes to the file. Every member holds a shared lock on the
second, so a member that can lock it exclusively is the last one. The kernel drops the locks of a member that crashes.

While the state folder fills up or is freed, members can end up with files on different shelves (see `shelves`), or with
no file. So each member also holds a shared lock on the pool's cgroup folder, and whoever removes that cgroup locks it
exclusively first.

The file keeps the ceiling that the first member asked for. What an operator has changed is in `steering`, and lasts
while the pool has a member or anyone in its queue.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable
from typing import Any

from governor._linux.waiting import wait_until
from governor._policy.limits import Ceiling, PoolCgroup
from governor._pool import queue_files, steering
from governor._pool.accounts import FIRST_SLOT
from governor._protocol import wire
from governor._state import shelves
from governor._text.names import escaped
from governor.errors import SandboxPolicyError

# These are the offsets of the two bytes that serve as locks.
_GUARD = 0
_MEMBERS = 1
_REMOVAL_WAIT_S = 30


class Membership:
    """One process's hold on a pool. POSIX locks belong to the process, so it may hold a pool only once."""

    def __init__(self, path: str | None, tear_down: Callable[[PoolCgroup], None]) -> None:
        self._path = path
        self._tear_down = tear_down
        self._fd = -1
        self._cgroup_fd = -1
        self._ceiling: Ceiling | None = None
        self._asked: Ceiling = {}
        self._cgroups: list[PoolCgroup] = []

    @classmethod
    def join(cls, ceiling: Ceiling, tear_down: Callable[[PoolCgroup], None]) -> Membership:
        """Join a pool.

        If its file can't be written anywhere, the membership is private: only the cgroup is shared with other members.
        """
        # A pool that began on the spare shelf stays there.
        for shelf, create in ((shelves.spare_shelf, False), (shelves.main_shelf, True), (shelves.spare_shelf, True)):
            try:
                member = cls(f"{shelf('pools', create)}{escaped(ceiling['name'])}.pool", tear_down)
                member._enter(ceiling, os.O_CREAT if create else 0)
            except OSError:
                continue
            break
        else:
            member = cls(None, tear_down)
        member._asked = member._ceiling or ceiling
        return member

    @property
    def ceiling(self) -> Ceiling:
        """The ceiling that is in force now, with an operator's changes."""
        return _as_changed(self._asked)

    @property
    def fd(self) -> int:
        """The descriptor of the pool's file, or -1 for a private membership."""
        return self._fd

    def ceiling_given(self, queues_files: list[str]) -> Ceiling:
        return _as_changed(self._asked, queues_files)

    def provide(self, pool_cgroup: PoolCgroup, build: Callable[[], None]) -> None:
        """Call `build` unless a member has made this cgroup already."""
        self._lock(_GUARD, fcntl.LOCK_EX)
        try:
            self._load()
            is_pinned = self._pin(pool_cgroup, fcntl.LOCK_SH, _REMOVAL_WAIT_S)
            if pool_cgroup not in self._cgroups or not is_pinned:
                self._cgroups = list(dict.fromkeys([*self._cgroups, pool_cgroup]))
                # The cgroup is stored before it is built, so that a crash in between leaves no unlisted cgroup.
                self._store()
                build()
                if not is_pinned:
                    self._pin(pool_cgroup, fcntl.LOCK_SH, _REMOVAL_WAIT_S)
        finally:
            self._lock(_GUARD, fcntl.LOCK_UN)

    def leave(self) -> None:
        try:
            self._lock(_GUARD, fcntl.LOCK_EX)
            self._load()
            if self._is_alone():
                self._remove_cgroups()
                if self._ceiling:
                    _drop_changes_unless_queued(self._ceiling["name"])
                if self._path and not self._cgroups:
                    os.unlink(self._path)
        except OSError:
            pass  # The file stays, and a later sweep removes it.
        finally:
            self._close()

    def _enter(self, ceiling: Ceiling, flags: int) -> None:
        try:
            self._open(flags)
            if self._is_alone():
                self._remove_cgroups()  # These are left over from members that crashed.
                _drop_changes_unless_queued(ceiling["name"])
                self._ceiling = ceiling
            elif self._ceiling and ceiling != self._ceiling and ceiling != _as_changed(self._ceiling):
                raise SandboxPolicyError(
                    f"Pool {ceiling['name']!r} is in use with other limits ({_shown(self._ceiling)}). "
                    "Ask for the same ones, or choose another name."
                )
            self._ceiling = self._ceiling or ceiling
            if not self._store():
                self.leave()
                raise OSError("no room for the pool's file")
            self._lock(_MEMBERS, fcntl.LOCK_SH)
            self._lock(_GUARD, fcntl.LOCK_UN)
        except BaseException:
            self._close()
            raise

    def _open(self, flags: int) -> None:
        while self._path and (self._fd < 0 or not os.fstat(self._fd).st_nlink):
            self._close()
            self._fd = os.open(self._path, os.O_RDWR | flags, 0o600)
            self._lock(_GUARD, fcntl.LOCK_EX)
        self._load()

    def _pin(self, pool_cgroup: PoolCgroup, how: int, timeout_s: float) -> bool:
        """Lock the cgroup's folder. Return False if it is missing, or can't be locked in time."""

        def is_locked() -> bool:
            try:
                fcntl.flock(self._cgroup_fd, how | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        self._unpin()
        try:
            self._cgroup_fd = os.open(pool_cgroup[1], os.O_RDONLY | os.O_DIRECTORY)
            return wait_until(is_locked, timeout_s) and os.path.samestat(
                os.fstat(self._cgroup_fd), os.stat(pool_cgroup[1])
            )
        except OSError:
            return False

    def _unpin(self) -> None:
        if self._cgroup_fd >= 0:
            os.close(self._cgroup_fd)
        self._cgroup_fd = -1

    def _close(self) -> None:
        self._unpin()
        if self._fd >= 0:
            os.close(self._fd)
        self._fd = -1

    def _lock(self, byte: int, how: int) -> None:
        if self._fd >= 0:
            fcntl.lockf(self._fd, how, 1, byte)

    def _is_alone(self) -> bool:
        try:
            self._lock(_MEMBERS, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _remove_cgroups(self) -> None:
        for pool_cgroup in self._cgroups:
            if self._pin(pool_cgroup, fcntl.LOCK_EX, 0) or not os.path.isdir(pool_cgroup[1]):
                self._tear_down(pool_cgroup)
        self._unpin()
        self._cgroups = [pool_cgroup for pool_cgroup in self._cgroups if os.path.isdir(pool_cgroup[1])]

    def _load(self) -> None:
        if self._fd < 0:
            return
        stored = _parse(os.pread(self._fd, FIRST_SLOT, 0))
        if stored:
            self._ceiling, self._cgroups = stored

    def _store(self) -> bool:
        data = wire.encode((self._ceiling, self._cgroups))
        try:
            return os.pwrite(self._fd, data, 0) == len(data)
        except OSError:
            return False


def remove_unused(tear_down: Callable[[PoolCgroup], None]) -> None:
    """Remove each pool whose members have all died. A member of any pool must not call this: see `listed`."""
    queue_files.remove_dead()
    for path in shelves.files("pools", ".pool"):
        member = Membership(path, tear_down)
        try:
            member._open(0)
        except OSError:
            member._close()
        else:
            member.leave()


def listed() -> list[tuple[Ceiling, list[PoolCgroup]]]:
    """Return the pools in use.

    A member of any pool must not call this, because closing a file drops all of the process's POSIX locks on it.
    """
    pools = {}
    for path in shelves.files("pools", ".pool"):
        try:
            with open(path, "rb") as file:
                stored = _parse(file.read(FIRST_SLOT))
            if stored:
                ceiling, pool_cgroups = stored
                pools[ceiling["name"]] = (_as_changed(ceiling), pool_cgroups)
        except OSError:
            pass
    return list(pools.values())


def changes_in_force(name: str) -> dict[str, Any]:
    """Return what an operator has set, unless the pool has gone since. No pool member may call this: see `listed`."""
    paths = queue_files.files_of(name)
    changes = steering.changes_in(paths)
    if changes and not queue_files.summaries(paths) and not is_up(name):
        _drop_changes_unless_queued(name)
        return {}
    return changes


def change(name: str, changes: dict[str, Any], put: Callable[[PoolCgroup, Ceiling], None]) -> None:
    """Add to a pool's changes, and have `put` give its cgroups the new ceiling. If that raises, all is undone."""

    def put_all() -> None:
        # The changes are stored before this runs, so a member that builds a cgroup later builds it with them.
        for path in _paths(name):
            member = Membership(path, lambda _: None)
            try:
                member._open(0)
                for pool_cgroup in member._cgroups:
                    if member._ceiling and os.path.isdir(pool_cgroup[1]):
                        put(pool_cgroup, _as_changed(member._ceiling))
            except FileNotFoundError:
                pass
            finally:
                member._close()

    before = changes_in_force(name)
    steering.set_changes(name, before | changes)
    try:
        put_all()
    except BaseException:
        steering.set_changes(name, before)
        put_all()
        raise


def _paths(name: str) -> list[str]:
    return [f"{shelf}{escaped(name)}.pool" for shelf in shelves.shelves("pools")]


def is_up(name: str) -> bool:
    """Whether the pool has a live member. A member of any pool must not call this: see `listed`."""
    for path in _paths(name):
        try:
            with open(path, "rb+", buffering=0) as file:
                # The guard byte is locked too. Otherwise a process that joins just now would mistake this lock for a
                # member's.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 2, _GUARD)
        except (BlockingIOError, PermissionError):
            return True
        except OSError:
            pass
    return False


def _as_changed(ceiling: Ceiling, queues_files: list[str] | None = None) -> Ceiling:
    changes = steering.changes_in(queue_files.files_of(ceiling["name"]) if queues_files is None else queues_files)
    return ceiling | {field: value for field, value in changes.items() if field in ceiling}


def _drop_changes_unless_queued(name: str) -> None:
    paths = queue_files.files_of(name)
    if steering.changes_in(paths) and not queue_files.summaries(paths):
        try:
            steering.set_changes(name, {})
        except OSError:
            pass  # The state folder is read-only.


def _parse(data: bytes) -> tuple[Ceiling, list[PoolCgroup]] | None:
    try:
        ceiling, pool_cgroups = wire.decode(data)[0]
    except (ValueError, EOFError, TypeError):
        return None
    return (ceiling, pool_cgroups) if isinstance(ceiling, dict) else None


def _shown(ceiling: Ceiling) -> str:
    return ", ".join(f"{name}={value}" for name, value in ceiling.items() if name != "name")
