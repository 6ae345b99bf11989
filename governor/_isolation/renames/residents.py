"""Taking along the processes whose working folder is being replaced, which would be left in a deleted one."""

from __future__ import annotations

import contextlib
import os

from governor._linux import tracing
from governor._linux.constants import O_PATH
from governor._policy.binds import holds

_DELETED = " (deleted)"


class Residents:
    """They are stopped from `stop_in` until `move_and_release`. It is for a process whose working folder is /proc."""

    def __init__(self, caller_pid: int) -> None:
        self._caller_pid = caller_pid
        self._folders: list[str] = []
        self._stopped: dict[int, tracing.Tracee] = {}
        self._new_folder_fds: dict[int, int] = {}

    def stop_in(self, folder: str | None) -> None:
        """Call it before the folder is replaced. The caller is waiting for its answer, so it is left alone for now."""
        if not folder or not tracing.IS_SUPPORTED:
            return
        self._folders.append(folder)
        for pid in _neighbours():
            if pid != self._caller_pid:
                self._stop_if_inside(pid)
        for tracee in self._stopped.values():
            with contextlib.suppress(OSError):
                tracee.await_stop()

    def find_new_folders(self) -> None:
        """Call it before the caller gets its answer, while each new folder is at the path of the old one."""
        if not self._folders:
            return
        for pid in (self._caller_pid, *_neighbours()):
            self._stop_if_inside(pid)
        for pid in self._stopped:
            with contextlib.suppress(OSError):
                path = os.readlink(f"{pid}/cwd")
                if path.endswith(_DELETED):
                    self._new_folder_fds[pid] = os.open(path.removesuffix(_DELETED), O_PATH | os.O_DIRECTORY)

    def move_and_release(self) -> None:
        """One that is frozen, for a pause or a snapshot, gets another turn until it has been thawed or killed."""
        waiting = sorted(self._stopped, key=lambda pid: pid != self._caller_pid)
        while waiting:
            pid = waiting.pop(0)
            try:
                self._move(pid)
            except TimeoutError:
                waiting.append(pid)
                continue
            except OSError:
                pass  # It has gone, or may not enter the folder.
            with contextlib.suppress(OSError):
                self._stopped[pid].release()

    def _move(self, pid: int) -> None:
        tracee = self._stopped[pid]
        tracee.await_stop()  # The caller stops once its rename is done, and that changes the path.
        if pid not in self._new_folder_fds:
            return
        path = os.readlink(f"self/fd/{self._new_folder_fds[pid]}")
        root = os.readlink(f"{pid}/root")
        if holds(root, path):
            tracee.change_folder(os.fsencode("/" + os.path.relpath(path, root)))

    def _stop_if_inside(self, pid: int) -> None:
        with contextlib.suppress(OSError):  # It has gone, or a debugger has it.
            path = os.readlink(f"{pid}/cwd").removesuffix(_DELETED)
            if pid not in self._stopped and any(holds(folder, path) for folder in self._folders):
                self._stopped[pid] = tracing.Tracee(pid)


def _neighbours() -> list[int]:
    """The other processes in our mount namespace."""
    own = os.readlink("self/ns/mnt")
    pids = []
    for name in filter(str.isdigit, os.listdir(".")):
        with contextlib.suppress(OSError):
            if int(name) != os.getpid() and os.readlink(f"{name}/ns/mnt") == own:
                pids.append(int(name))
    return pids
