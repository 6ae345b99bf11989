"""Taking along the processes whose working folder is being replaced, which would be left in a deleted one."""

from __future__ import annotations

import contextlib
import os

from governor._isolation.renames.entries import SPARE_PREFIX
from governor._isolation.renames.turn import Turn
from governor._linux import files, tracing
from governor._linux.constants import O_PATH
from governor._linux.waiting import wait_until
from governor._policy.binds import holds

_DELETED = " (deleted)"
_EXITING = 0x4  # PF_EXITING
_STILL_WAIT_S = 10  # Only a thread that is stuck in the kernel takes this long to stop.
_FOLLOW_WAIT_S = 10
_MOST_LISTINGS = 100


class Residents:
    """Each of their threads is stopped from `stop_in` until `move_and_release`.

    It is for a process whose working folder is /proc.
    """

    def __init__(self, caller_pid: int, turn: Turn) -> None:
        self._caller_pid = caller_pid
        self._turn = turn
        self._folders: list[str] = []
        self._stopped: dict[int, tracing.Tracee] = {}
        self._new_folder_fds: dict[int, int] = {}

    def stop_in(self, folder: str | None) -> None:
        """Call it before the folder is replaced. The caller is waiting for its answer, so it is left alone for now."""
        if not folder or not tracing.IS_SUPPORTED:
            return
        self._folders.append(folder)
        wait_until(self._stop_others, _STILL_WAIT_S)

    def find_new_folders(self) -> None:
        """Call it before the caller gets its answer, while each new folder is at the path of the old one."""
        if not self._folders:
            return
        wait_until(self._stop_others, _STILL_WAIT_S)  # A process may have entered meanwhile.
        self._stop_if_inside(self._caller_pid)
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
        self._stopped[pid].await_stop()  # The caller stops once its rename is done, and that changes the path.
        # Threads share a working folder, so it may have gone along with another already.
        if pid in self._new_folder_fds and os.readlink(f"{pid}/cwd").endswith(_DELETED):
            wait_until(lambda: self._try_to_move(pid), _FOLLOW_WAIT_S)

    def _try_to_move(self, pid: int) -> bool:
        """Return False if it needs another try, because a further rename has changed the new folder's path."""
        fd = self._new_folder_fds[pid]
        path = os.readlink(f"self/fd/{fd}")
        root = os.readlink(f"{pid}/root")
        if not holds(root, path):
            return True
        try:
            self._stopped[pid].change_folder(os.fsencode("/" + os.path.relpath(path, root)))
        except (FileNotFoundError, NotADirectoryError):
            return path.endswith(_DELETED)
        except PermissionError:
            return SPARE_PREFIX not in path  # Another mover's workshop is closed to it.
        return os.path.samestat(os.stat(f"{pid}/cwd"), os.fstat(fd))

    def _stop_others(self) -> bool:
        """Stop every resident but the caller, and return whether it is certain that none is left running.

        A thread can fork until it is still. So only a search that begins after that, and finds no more, is the last.
        """
        count = len(self._stopped)
        # Each is asked, because a thread that is calling exec waits until we have heard of its siblings' ends.
        are_still = [self._is_still(tracee) for tracee in self._stopped.values()]
        is_search_whole = self._search()
        return all(are_still) and is_search_whole and len(self._stopped) == count

    def _search(self) -> bool:
        """Tell each resident but the caller to stop. Return False if one may have been missed.

        A process that forks and exits before we reach it leaves a child that only a later listing has.
        """
        namespace = os.readlink("self/ns/mnt")
        seen = {str(os.getpid())}
        for _ in range(_MOST_LISTINGS):
            names = [name for name in os.listdir(".") if name.isdigit() and name not in seen]
            seen.update(names)
            # The newest come first, since they are the likeliest to be short-lived.
            were_reached = [self._search_process(name, namespace) for name in reversed(names)]
            if all(were_reached):
                return True
        return False

    def _search_process(self, process: str, namespace: str) -> bool:
        """Return False if one of its threads has exited."""
        try:
            # A main thread that has exited is in no namespace, though the other threads may be.
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(f"{process}/ns/mnt") != namespace:
                    return True
            threads = os.listdir(f"{process}/task")
        except OSError:
            return _is_there(process)  # It is another user's.
        were_reached = [self._search_thread(thread, namespace) for thread in threads]
        return bool(threads) and all(were_reached)

    def _search_thread(self, thread: str, namespace: str) -> bool:
        """Return False if it has exited."""
        with contextlib.suppress(OSError):
            if int(thread) != self._caller_pid and os.readlink(f"{thread}/ns/mnt") == namespace:
                self._stop_if_inside(int(thread))
        return int(thread) in self._stopped or _is_there(thread)

    def _is_still(self, tracee: tracing.Tracee) -> bool:
        try:
            return tracee.is_still(self._stopped.values())
        except OSError:  # It has gone.
            return True

    def _stop_if_inside(self, pid: int) -> None:
        with contextlib.suppress(OSError):  # It has gone, or a debugger has it.
            path = os.readlink(f"{pid}/cwd").removesuffix(_DELETED)
            if pid not in self._stopped and any(holds(folder, path) for folder in self._folders):
                self._stopped[pid] = tracing.Tracee(pid)
                self._turn.note_held(pid)


def _is_there(thread: str) -> bool:
    """Whether it has yet to begin its exit. Unlike its links, its flags can be read whoever owns it."""
    stat = files.read(f"{thread}/stat")
    if not stat:
        return False
    flags = int(stat.rpartition(b")")[2].split()[6])
    return not flags & _EXITING
