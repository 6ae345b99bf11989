"""The end of a command: what it left is killed or let go on, and its readings become the evidence for a verdict."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import Any

from governor._keeper.box.place import Place
from governor._keeper.command import filters
from governor._keeper.command.command import Command
from governor._keeper.command.full_file import FullFile, find_full_file, is_full
from governor._keeper.memory.crowding import KILLED
from governor._linux import procfs
from governor._linux.process_tree import ProcessTree
from governor._linux.waiting import Steps, until
from governor._protocol.messages import Ended, Finished
from governor._state import journal
from governor._state.system_journal import log_if_limited
from governor._verdict import advice, messages
from governor._verdict.evidence import Evidence, Neighbours
from governor._verdict.judge import judge, outcome_of

_OUTPUT_WAIT_S = 1
_AS_IF_STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGHUP, -signal.SIGKILL)


def wind_up(place: Place, command: Command, is_steered: Callable[[], object]) -> Steps[tuple[Evidence, bool]]:
    """For a command whose main process has exited, or that is being ended.

    Gives the evidence, and whether processes go on in the background. Only those of a sandbox's command can, and only
    if no limit ended it. `is_steered` says whether a change to the limits is under way, which the verdict must quote.
    """
    tree, orphans = command.tree, 0
    if not command.is_ending:  # If systemd is stopping the unit, what is left of the tree is due its grace.
        yield from until(lambda: not place.enclosure.is_asking)
    if not command.is_ending and not tree.is_empty():
        yield from filters.until_drained(
            tree, command.pipes, lambda: command.is_ending or command.is_box_paused or not command.peer.is_there
        )
        yield from place.starter.catch_up()
    if command.is_ending:
        yield from command.await_grace()
    if command.is_ending or not place.spec.is_lasting:
        orphans = yield from _clear_away(place, command)
    yield from until(lambda: not is_steered())
    evidence = yield from _gather(place, command)
    was_ended = outcome_of(evidence) not in ("exited", "signaled")
    if was_ended and not orphans:
        orphans = yield from _clear_away(place, command)
    goes_on = place.spec.is_lasting and not was_ended and not command.is_ending and command.has_processes()
    if was_ended and place.spec.is_lasting:
        evidence = evidence._replace(neighbours=_neighbours(place, command))
    return evidence._replace(orphans_killed=orphans, survivors=command.survivors), goes_on


def conclude(place: Place, command: Command, evidence: Evidence, has_background: bool) -> Steps[Finished]:
    """Add what the caller says it cut from the output, and then judge and record."""
    peer = command.peer
    # Word that the output limit is near was sent before the command could end, but it may have yet to be read.
    peer.attend()
    if place.site.peers.inbox:
        place.loop.stir()
        yield 0
    if command.awaits_output_count and has_background and command.spec.streams.captures:
        peer.tell(Ended())
    yield from until(lambda: not command.awaits_output_count or not peer.is_there, _OUTPUT_WAIT_S)
    extras: dict[str, int] = {}
    if not place.spec.is_lasting and (usual_bytes := place.levels.usual_bytes):
        extras["memory_usual_bytes"] = usual_bytes
    if place.network:
        place.network.catch_up()
        extras["new_denials"] = place.network.take_new_denials()
    has_failed, nofile = evidence.returncode != 0 and not evidence.stopped_for, evidence.limits.get("nofile")
    notes = evidence.notes
    if has_failed and command.had_every_file_open and nofile:
        notes, nofile = (advice.on_open_files("One of its processes was seen with", nofile), *notes), None
    denied = tuple((*where, count) for where, count in command.denied.items())
    report = judge(evidence._replace(hits=command.hits, dropped=command.dropped, denied=denied, notes=notes))
    description: dict[str, Any] = {**command.description, "limits": evidence.limits}
    log_if_limited(description | report, description["unit"])
    yield from place.site.history.appending(journal.run_record(description, report) | extras)
    return Finished(
        report=report,
        history_failure=place.site.history.failure,
        clues=(place.pickled_plan, command.folder, nofile) if has_failed else None,
        has_background=has_background,
    )


def _clear_away(place: Place, command: Command) -> Steps[int]:
    had_processes = command.has_processes() or not command.main_has_ended
    orphans = yield from command.clear_away()
    if had_processes:
        yield from place.starter.catch_up()
    return orphans


def _gather(place: Place, command: Command) -> Steps[Evidence]:
    """Read all that the kernel knows, while the command's cgroup still exists."""
    enclosure, status = command.enclosure, command.tree.root_status
    returncode = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
    usage = command.usage()
    place.tmpfs.update()
    command.look(failed=returncode != 0)
    if command.hits.touches or command.stopped_for or enclosure.unit:
        enclosure.refresh_limits()
    crowdings = place.container.explain(command, returncode, usage)
    command.note_spent_budgets(usage)
    if _is_unexplained_kill(command, returncode) and enclosure.is_hosts_victim():
        command.note_hit("memory", "host")
    limits = command.limits
    full_file, notes = _full_file(place, command, returncode) if "fsize_bytes" in limits else (None, ())
    if returncode != 0 and place.tmpfs.full and not command.full_tmpfs:
        notes += (messages.still_full(*place.tmpfs.full),)
    stopped_for, stopped_by = command.stopped_for, command.stopped_by
    if not stopped_for and not any(touch.limit == "memory" for touch in command.hits.touches):
        if returncode in _AS_IF_STOPPED:
            place.starter.listen()
            yield from place.stops.await_signal()
        if interruption := (yield from place.interruption(final=True)):
            stopped_for, stopped_by = interruption
        elif returncode == -signal.SIGPIPE and _is_caller_dying(place, command):
            stopped_for, stopped_by = "cancelled", "its caller, which died"
    description, pool = command.description, place.spec.pool
    if place.membership and command.hits.touches:
        pool = place.membership.ceiling  # An operator may have changed it.
    return Evidence(
        run_id=description["run_id"],
        agent=description["agent"],
        backend=description["backend"],
        limits=limits,
        enforced=command.enforced() | place.enforced,
        kill_on=command.kill_on,
        pool=pool and pool | {"helpers": place.enclosure.helper_tasks},
        sandbox=description["sandbox"],
        isolation=description["isolation"],
        returncode=returncode,
        duration_s=command.elapsed_s(),
        stopped_for=stopped_for,
        stopped_by=stopped_by,
        signals_sent=command.signals_sent,
        hits=command.hits,
        usage=usage,
        starved_s=command.starved_s,
        others_held_s=place.borrower.held_s - command.boxs_held_s_at_start if place.borrower else 0,
        was_unread=command.was_unread,
        is_bystander=command.is_bystander,
        full_file=full_file,
        full_tmpfs=command.full_tmpfs,
        crowdings=crowdings,
        notes=notes,
    )


def _is_unexplained_kill(command: Command, returncode: int) -> bool:
    """Whether it, or the child of its shell, died of a SIGKILL that neither Governor nor one of its limits sent."""
    if returncode not in KILLED or command.stopped_for or signal.SIGKILL in command.signals_sent:
        return False
    return not any(touch.limit in ("memory", "cpu_time") for touch in command.hits.touches)


def _neighbours(place: Place, command: Command) -> Neighbours:
    others = [other.enclosure.current() for other in place.started() if other is not command]
    return Neighbours(
        memory_bytes=place.enclosure.limits.get("memory_bytes"),
        nproc=place.enclosure.limits.get("nproc"),
        others_bytes=sum(memory_bytes or 0 for memory_bytes, _ in others),
        others_tasks=sum(tasks or 0 for _, tasks in others),
        tmpfs_bytes=place.tmpfs.used_bytes,
    )


def _is_caller_dying(place: Place, command: Command) -> bool:
    """Its pipes can close before its socket does."""
    command.peer.attend()
    return not command.peer.is_there or procfs.is_dying(place.spec.caller_pid)


def _full_file(place: Place, command: Command, returncode: int) -> tuple[str | None, tuple[str, ...]]:
    """Note a hit if the command took a file to `fsize_bytes`. Gives that file if it is known, and any hint."""
    size_bytes, since, tree = command.limits["fsize_bytes"], command.description["started_at"], command.tree
    was_fatal = size_bytes in tree.fatal_file_limits
    # SIGXFSZ alone proves nothing: it may be for a lower limit of the program's own, or stand for exit code 153.
    is_suspect = was_fatal or returncode in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ)
    path = None
    # Failures are common, so we look for the file only after one that wrote enough to fill it.
    if returncode != 0 and (is_suspect or tree.passed_bytes() >= size_bytes):
        full_streams = [number for number, fd in command.files.items() if is_full(os.fstat(fd), size_bytes, since)]
        folders, shared = place.plan.writable_folders(command.spec.argv, command.folder)
        private = {f"/proc/self/fd/{fd}": point for point, fd in place.isolation.tmpfs_fds.items()}
        if full_streams:
            path = {1: "its standard output", 2: "its error output"}.get(full_streams[0], "a file")
        elif found := find_full_file(private | folders, shared, size_bytes, since):
            path = found.path
            if not is_suspect and not _accounts_for(found, size_bytes, tree):
                return None, (messages.maybe_full_file(path, size_bytes),)
    if was_fatal or path:
        command.note_hit("file_size")
    return path, ()


def _accounts_for(found: FullFile, size_bytes: int, tree: ProcessTree) -> bool:
    """A neighbour may share the folder. So the file counts only if it explains the tree's writes better than others."""
    own_bytes, stored_bytes = tree.passed_bytes(), tree.written_bytes()
    if stored_bytes is not None and not found.is_in_memory:
        own_bytes = min(own_bytes, stored_bytes)  # What it printed to a pipe doesn't count.
    left_over = own_bytes - found.others_bytes
    return own_bytes >= size_bytes and (left_over >= size_bytes / 2 or own_bytes - size_bytes < abs(left_over))
