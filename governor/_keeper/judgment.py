"""The end of a command: its readings are joined into evidence, which is judged once and recorded."""

from __future__ import annotations

import os

from governor._keeper.full_file import find_full_file, is_full
from governor._kernel import procfs
from governor._kernel.waiting import until
from governor._protocol.messages import Ended
from governor._state import journal
from governor._state.system_journal import log_if_limited
from governor._verdict import advice
from governor._verdict.evidence import Evidence
from governor._verdict.judge import judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    from governor._keeper.command import Command
    from governor._kernel.waiting import Steps
else:
    import _signal as signal

_OUTPUT_WAIT_S = 1
_AS_IF_STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGHUP, -signal.SIGKILL)


def returncode_of(status: int | None) -> int:
    return -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)


def gather(command: Command, returncode: int) -> Steps[Evidence]:
    """Read all that the kernel knows, while the command's place still exists."""
    box, enclosure = command.box, command.enclosure
    yield from command.until_unsteered()
    usage = command.usage()
    for hit in enclosure.hits(failed=returncode != 0):
        command.note_hit(*hit)
    if command.hits.touches or command.stopped_for or enclosure.unit:
        enclosure.refresh_limits()
    crowdings = box.container.explain(command, returncode, usage)
    command.note_spent_budgets(usage)
    full_file = _full_file(command, returncode) if "fsize_bytes" in command.limits else None
    stopped_for, stopped_by = command.stopped_for, command.stopped_by
    if not stopped_for and not any(touch.limit == "memory" for touch in command.hits.touches):
        if returncode_of(command.tree.root_status) in _AS_IF_STOPPED:
            yield from box.stops.await_signal()
        if interruption := (yield from box.interruption(final=True)):
            stopped_for, stopped_by = interruption
        elif returncode == -signal.SIGPIPE and _is_caller_dying(command):
            stopped_for, stopped_by = "cancelled", "its caller, which died"
    description, pool = command.description, box.spec.pool
    if box.membership and command.hits.touches:
        pool = box.membership.ceiling  # An operator may have changed it.
    return Evidence(
        description["run_id"],
        description["agent"],
        description["backend"],
        dict(command.limits),
        command.enforced(),
        command.kill_on,
        pool and pool | {"helpers": box.enclosure.helper_tasks},
        description["sandbox"],
        description["isolation"],
        returncode=returncode,
        duration_s=command.elapsed_s(),
        stopped_for=stopped_for,
        stopped_by=stopped_by,
        signals_sent=command.signals_sent,
        hits=command.hits,
        usage=usage,
        starved_s=command.starved_s,
        full_file=full_file,
        full_tmpfs=command.full_tmpfs,
        survivors=command.survivors,
        crowdings=crowdings,
    )


def conclude(command: Command, evidence: Evidence, has_background: bool = False) -> Steps[dict[str, Any]]:
    """Add what the caller saw of the output, then judge and record. Returns the report."""
    isolation, peer = command.box.isolation, command.peer
    has_failed = evidence.returncode != 0 and not evidence.stopped_for
    wants_tail = has_failed and (isolation.explains_errors or "nofile" in evidence.limits)
    wants_tail = wants_tail or command.box.git.may_explain(command.spec.argv, command.spec.shown_as)
    # Word that the limit is near was sent before the command could end, but it may have yet to be read.
    peer.attend()
    if command.box.site.peers.inbox:
        command.box.loop.stir()
        yield 0
    # While background processes hold the pipes, the caller sees no end of them, and has to be asked.
    if command.spec.streams.captures and (wants_tail or (command.awaits_output_count and has_background)):
        peer.tell(Ended())
        yield from until(lambda: command.output_tail is not None or not peer.is_there, _OUTPUT_WAIT_S)
    yield from until(lambda: not command.awaits_output_count or not peer.is_there, _OUTPUT_WAIT_S)
    if command.hits is not evidence.hits or any(command.dropped):
        evidence = evidence._replace(hits=command.hits, dropped=command.dropped)
    if wants_tail and command.output_tail:
        hints = command.box.git.explain(command.output_tail, command.folder, has_failed)
        if has_failed and not hints:
            hints = isolation.explain(command.output_tail, command.folder)
        evidence = evidence._replace(notes=(*hints, *evidence.notes))
    counts = {}
    if network := command.box.network:
        network.catch_up()
        counts["new_denials"] = network.take_new_denials()
        evidence = evidence._replace(denied=tuple((*place, count) for place, count in command.denied.items()))
    if note := has_failed and advice.on_open_files(evidence, command.had_every_file_open, command.output_tail):
        evidence = evidence._replace(notes=(note, *evidence.notes))
    report = judge(evidence)
    log_if_limited(command.description | report, command.description["unit"])
    yield from command.box.site.history.appending(journal.run_record(command.description, report) | counts)
    return report


def _is_caller_dying(command: Command) -> bool:
    """Its pipes can close before its socket does."""
    command.peer.attend()
    return not command.peer.is_there or procfs.is_dying(command.box.spec.caller_pid)


def _full_file(command: Command, returncode: int) -> str | None:
    """Note a hit if a file reached `fsize_bytes`, and say which one, if that is known."""
    size_bytes, since, tree = command.limits["fsize_bytes"], command.description["started_at"], command.tree
    was_fatal = size_bytes in tree.fatal_file_limits
    # SIGXFSZ alone proves nothing: it may be for a lower limit of the program's own, or stand for exit code 153.
    is_suspect = was_fatal or returncode in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ)
    found = None
    # Failures are common, so look for the file only after one that wrote enough to fill it.
    if returncode != 0 and (is_suspect or tree.passed_to_write_bytes >= size_bytes):
        full_streams = [number for number, fd in command.files.items() if is_full(os.fstat(fd), size_bytes, since)]
        if full_streams:
            found = {1: "its standard output", 2: "its error output"}.get(full_streams[0], "a file")
        else:
            folders, shared = command.box.isolation.writable_folders(command.spec.argv, command.folder)
            found = find_full_file(folders, shared, size_bytes, since)
    if was_fatal or found:
        command.note_hit("file_size")
    return found
