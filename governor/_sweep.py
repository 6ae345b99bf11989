"""Cleaning up after keepers that died. A locked file is a live keeper's, and is never touched."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from typing import Any

from governor import errors
from governor._limits.choice import remove_pool
from governor._linux import procfs
from governor._linux.children import kill
from governor._linux.descendants import all_below
from governor._linux.mark import marked_pids
from governor._linux.process_tree import KILL_WAIT_S
from governor._linux.waiting import wait_until
from governor._pool import membership
from governor._state import journal, live, scratch
from governor._state.live import Description
from governor._state.shelves import shelves
from governor._verdict.evidence import Evidence
from governor._verdict.judge import judge

_REAP_WAIT_S = 2


def sweep() -> int:
    """End and record each run whose keeper is dead, and remove unused pools. Returns the number of live keepers."""
    alive = 0
    try:
        for stem in live.stems():
            alive += not _sweep_file(stem)
        membership.remove_unused(remove_pool)
    except OSError:
        pass
    return alive


def sweep_after(keeper_name: str, box_id: str | None = None) -> None:
    """Sweep the run of one keeper that is known to be dead, or wait for another process that is sweeping it.

    With `box_id`, this returns as soon as that box has gone, since its keeper may still be alive.
    """

    def is_done(stem: str) -> bool:
        return _sweep_file(stem) or bool(box_id and (live.read_description(stem) or {}).get("run_id") != box_id)

    try:
        stems = [shelf + keeper_name for shelf in shelves("live")]
        wait_until(lambda: all(map(is_done, stems)), 2 * KILL_WAIT_S)
    except OSError:
        pass
    if box_id:  # Another process may have done the sweep, but only a parent can reap.
        _reap_adopted(marked_pids(box_id, True, keeper_name))


def note_seen(keeper_name: str) -> None:
    """Record that a keeper's run was alive until now. Call this for a keeper that has only just died."""
    try:
        for shelf in shelves("live"):
            if os.path.exists(path := f"{shelf}{keeper_name}.run"):
                os.utime(path)
    except OSError:
        pass


def lost_report(description: Description) -> dict[str, Any]:
    """Return the report of a run whose keeper died.

    The outcome is `lost`, or `cancelled` if the keeper had noted in its file that the run was being stopped.
    """
    # A caller may ask long after the sweep, and must get the same duration as the sweep recorded.
    duration_s = None if "seen_at" in description else journal.recorded_duration_s(description["run_id"])
    if duration_s is None:
        duration_s = max(0.0, description.get("seen_at", time.time()) - description["started_at"])
    evidence = Evidence(
        description["run_id"],
        description["agent"],
        description["backend"],
        description["limits"],
        enforced=description.get("enforced"),
        sandbox=description.get("sandbox"),
        isolation=description.get("isolation", "none"),
        stopped_for="cancelled" if description.get("stopped_by") else "lost",
        stopped_by=description.get("stopped_by") or "",
        duration_s=duration_s,
        snapshot=description["run_id"] if _has_snapshot(description) else None,
    )
    return judge(evidence)


def end_run(description: Description, keeper_name: str | None = None) -> None:
    """Kill all that is left of a box, and remove its cgroup and its folders."""
    run_id, folder = description["run_id"], description["cgroup"]
    if folder and os.path.basename(folder) in (f"governor-{run_id}", f"governor-{run_id}.scope"):
        from governor._linux.cgroupfs.group import Group

        try:
            with Group(folder) as group:
                (group.empty if description["unit"] else group.remove)(KILL_WAIT_S)
        except OSError:
            pass
        if description["unit"]:
            # This works for a scope too: it stops the unit if that is empty or has yet to start.
            remove_pool(("systemd", folder))
    is_lasting = bool(description.get("sandbox"))
    wait_until(
        lambda: not sum(kill(pid, 9) for pid in marked_pids(run_id, is_lasting, keeper_name) if _is_alive(pid)),
        KILL_WAIT_S,
    )
    _reap_adopted(marked_pids(run_id, is_lasting, keeper_name))
    scratch.remove(run_id)
    if description.get("store"):
        from governor._changes import ending
        from governor._store.store import Store

        # After a failure the changes stay in the store, and the next listing finds them.
        with contextlib.suppress(*errors.EXPECTED):
            ending.rescue(Store(description["store"]), run_id, KILL_WAIT_S)
    # This is imported late, because callers import this module too and few of them ever meet a dead keeper.
    from governor._git.guard import finish_for

    finish_for(run_id)


def _has_snapshot(description: Description) -> bool:
    return bool(description.get("store")) and os.path.isdir(f"{description['store']}/snapshots/{description['run_id']}")


def _is_alive(pid: int) -> bool:
    """An init that is only waiting for zombies to be reaped counts as dead.

    The kernel doesn't let an init finish its exit while its PID namespace has a zombie. A main process is the spawner's
    child, so once the helpers are dead its zombie belongs to whoever adopts orphans, who may never reap it. By then the
    init has given up its memory, files and mounts, and has killed every process in the namespace.
    """
    found = procfs.process(pid)
    if found is None or not found.is_alive:
        return False
    return not found.is_asleep_in_exit or any(child.is_alive for child in all_below(pid))


def _reap_adopted(pids: list[int]) -> None:
    """Reap those of a dead box's processes that have fallen to us, as they do to the first process of a container."""

    def has_gone(pid: int) -> bool:
        try:
            return os.waitpid(pid, os.WNOHANG)[0] == pid
        except ChildProcessError:
            return True

    def have_all_gone() -> bool:
        dead[:] = [pid for pid in dead if not has_gone(pid)]
        return not dead

    dead = [pid for pid in pids if not _is_alive(pid)]
    # An init can be reaped only a moment after the last zombie of its namespace.
    wait_until(have_all_gone, _REAP_WAIT_S)


def _sweep_file(stem: str) -> bool:
    """Clean up after the keeper of this file. Return False if that keeper, or another sweep, has the file locked."""
    try:
        fd = os.open(stem + ".run", os.O_RDWR)
    except OSError:  # There is no such file, or none that a sweep can do anything about.
        return True
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if os.fstat(fd).st_nlink:
            if description := live.read_description(stem):
                end_run(description, live.keeper_name(stem))
                for run in live.runs_in(description):
                    _record_as_lost(run)
            live.remove(stem)
        return True
    finally:
        os.close(fd)


def _record_as_lost(description: Description) -> None:
    if not journal.has_record(description["run_id"]):  # The keeper may have died just after it wrote the record itself.
        history = journal.Journal()
        history.append(journal.run_record(description, lost_report(description)))
        history.close()
