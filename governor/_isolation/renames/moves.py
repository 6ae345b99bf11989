"""Which renames of a folder need work before they can go on, and doing that work. It runs in the answerer."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import stat
from collections.abc import Callable
from functools import partial

from governor._isolation.renames.copy_up import make_renamable
from governor._isolation.renames.entries import HeldEntry, entries_in, entry_at
from governor._isolation.renames.questions import EXCHANGE, NO_REPLACE, AskedCall
from governor._isolation.renames.residents import Residents
from governor._isolation.renames.turn import Turn
from governor._linux import calls, files, mountinfo
from governor._linux.mounting import OVERLAY_SOURCE
from governor._linux.waiting import wait_until
from governor._policy.binds import holds

_DAC_OVERRIDE = 1 << 1
_RENAME_WAIT_S = 1


def may_need_work(call: AskedCall) -> bool:
    """A quick look, which almost every rename gets no further than."""
    if not call.flags & EXCHANGE and not stat.S_ISDIR(os.lstat(call.source()).st_mode):
        return False
    if call.flags not in (0, NO_REPLACE, EXCHANGE):
        return False
    with entry_at(call.source()) as source, entry_at(call.target()) as target:
        if {source.name, target.name} & {b".", b".."}:
            return False
        if source.parent.mount_id() != target.parent.mount_id():
            return not call.flags & EXCHANGE
        return source.is_on_overlay() and any(map(_may_be_merged, _folders_that_move(call, source, target)))


class Move:
    """One rename. Making a `Move` takes this process into the caller's mount namespace for good."""

    def __init__(self, call: AskedCall, source: HeldEntry, target: HeldEntry, turn: Turn) -> None:
        self._call, self._source, self._target = call, source, target
        self.residents = Residents(call.question.pid, turn)
        proc_fd = os.open(".", os.O_RDONLY)
        calls.setns(os.open(call.process + b"/ns/mnt", os.O_RDONLY))
        os.fchdir(proc_fd)
        # A walk holds a descriptor for each level of folders.
        _, most_fds = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_fds, most_fds))

    def carry_out(self, answer: Callable[[int], None], check_wanted: Callable[[], None]) -> None:
        source, target = self._source, self._target
        mounts = mountinfo.parsed(files.read("self/mountinfo") or b"")
        path = _path_of(source)
        # After EXDEV, `mv` copies a folder and deletes what is in it, which includes the host's files in a bind.
        refusal = errno.EBUSY if path and any(holds(path, mount.point) for mount in mounts) else 0
        if source.parent.mount_id() != target.parent.mount_id():
            answer(refusal)
        elif not _is_on_own_overlay(source, mounts) or self._is_refused_anyway():
            answer(0)
        elif self._has_full_target():
            answer(errno.ENOTEMPTY)
        else:
            residents = self.residents
            try:
                for folder in _folders_that_move(self._call, source, target):
                    make_renamable(folder, check_wanted, partial(residents.stop_in, _path_of(folder)))
            except OSError as error:
                residents.find_new_folders()
                answer(error.errno if error.errno in (errno.ENOSPC, errno.EDQUOT) else refusal)
            else:
                residents.find_new_folders()
                self._see_through(answer)

    def _see_through(self, answer: Callable[[int], None]) -> None:
        """A snapshot may be waiting for us, and must not be reading the folder when the kernel moves it."""
        source = self._source
        before = source.status()
        answer(0)
        wait_until(lambda: not source.exists() or not os.path.samestat(source.status(), before), _RENAME_WAIT_S)

    def _is_refused_anyway(self) -> bool:
        """The kernel still decides. This only saves copying a folder for a call that can't succeed."""
        source, target, flags = self._source, self._target, self._call.flags
        paths = _path_of(source), _path_of(target)
        if paths[0] and paths[1] and (holds(paths[0], paths[1]) or holds(paths[1], paths[0])):
            return True
        if target.exists():
            is_replaceable = flags != NO_REPLACE and target.is_folder()
            if target.is_mount_point() or not (is_replaceable or flags == EXCHANGE):
                return True
        elif flags == EXCHANGE:
            return True
        return not self._may_write()

    def _has_full_target(self) -> bool:
        if self._call.flags or not self._target.exists():
            return False
        with self._target.opened() as fd:
            return bool(entries_in(fd))

    def _may_write(self) -> bool:
        """A fork takes on the caller's ids and asks the kernel, so that ACLs count too."""
        lines = (files.read(f"{self._call.question.pid}/status") or b"").splitlines()
        status = {name: values.split() for name, _, values in (line.partition(b":") for line in lines)}
        if not status or int(status[b"CapEff"][0], 16) & _DAC_OVERRIDE:
            return True
        needed = [self._source.parent, self._target.parent]
        if not os.path.samestat(needed[0].status(), needed[1].status()):  # A folder's `..` is then rewritten.
            needed += _folders_that_move(self._call, self._source, self._target)
        pid = os.fork()
        if pid:
            return os.waitpid(pid, 0)[1] == 0
        is_denied = False
        try:
            with contextlib.suppress(PermissionError):  # A namespace with one id forbids it, and there we have them.
                os.setgroups([int(group) for group in status[b"Groups"]])
            os.setgid(int(status[b"Gid"][-1]))
            os.setuid(int(status[b"Uid"][-1]))
            calls.drop_capabilities()
            is_denied = not all(os.access(each.name, os.W_OK, dir_fd=each.parent_fd) for each in needed)
        finally:
            os._exit(is_denied)


def _folders_that_move(call: AskedCall, source: HeldEntry, target: HeldEntry) -> list[HeldEntry]:
    moving = (source, target) if call.flags & EXCHANGE else (source,)
    return [entry for entry in moving if entry.is_folder() and not entry.is_mount_point()]


def _may_be_merged(folder: HeldEntry) -> bool:
    """Once it is copied up, a folder that a lower layer has a part in shows one link. On btrfs every folder does."""
    try:
        folder.copy_up()
    except OSError:
        return True
    return folder.status().st_nlink == 1


def _is_on_own_overlay(entry: HeldEntry, mounts: list[mountinfo.MountEntry]) -> bool:
    """A writable bind is on an overlay too if the host is a container, and the host's folders are not ours to redo."""
    number = entry.parent.status().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    return any(mount.device == device and mount.source == OVERLAY_SOURCE for mount in mounts)


def _path_of(entry: HeldEntry) -> str | None:
    """Return its real path in the mount namespace, or None if that is longer than the kernel will give."""
    try:
        return os.path.join(os.readlink(f"self/fd/{entry.parent_fd}"), os.fsdecode(entry.name))
    except OSError:
        return None
