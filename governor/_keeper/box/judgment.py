"""The end of a command: what it left is killed or let go on, and its readings become the evidence for a verdict."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from governor._keeper.box.stops import Stops
from governor._keeper.box.view import BoxView
from governor._keeper.command import filters
from governor._keeper.command.command import Command
from governor._keeper.command.full_file import check_file_size
from governor._keeper.command.roster import Roster
from governor._keeper.memory.borrowing import Borrower
from governor._keeper.memory.crowding import KILLED, ContainerWatch
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import DirectStarter, SpawnerLink
from governor._limits.base import Enclosure
from governor._linux import procfs
from governor._linux.waiting import Steps, until
from governor._pool.membership import Membership
from governor._protocol.messages import Ended, Finished
from governor._protocol.specs import BoxSpec
from governor._state import journal
from governor._state.system_journal import log_if_limited
from governor._text.names import printable
from governor._verdict import advice, messages
from governor._verdict.evidence import Evidence, Neighbours
from governor._verdict.judge import judge, outcome_of

_OUTPUT_WAIT_S = 1
_AS_IF_STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGHUP, -signal.SIGKILL)


@dataclass
class Inquest:
    """It winds up a box's commands and gathers the evidence on each. The fields are the parts of the box it asks."""

    spec: BoxSpec
    roster: Roster
    enclosure: Enclosure
    starter: DirectStarter | SpawnerLink
    view: BoxView
    tmpfs: TmpfsLedger
    stops: Stops
    container: ContainerWatch
    membership: Membership | None
    borrower: Borrower | None
    enforced: dict[str, str]  # These are the fields that the view and the proxy enforce.

    def wind_up(self, command: Command, is_steered: Callable[[], object]) -> Steps[tuple[Evidence, bool]]:
        """Wind up a command whose main process has exited, or that is being ended.

        Return the evidence, and whether processes go on in the background. Only those of a sandbox's command can, and
        only if no limit ended it. `is_steered` says whether a change to the limits is under way, which the verdict must
        quote.
        """

        def should_stop_draining() -> bool:
            return command.is_ending or command.is_box_paused or not command.peer.is_there

        if not command.is_ending:  # If systemd is stopping the unit, what is left of the tree is due its grace.
            yield from until(lambda: not self.enclosure.is_asking)
        if not command.is_ending and not command.tree.is_empty():
            yield from filters.until_drained(command.tree, command.pipes, should_stop_draining)
            yield from self.starter.catch_up()
        if command.is_ending:
            yield from command.await_grace()
        orphans = 0
        if command.is_ending or not command.is_part:
            orphans = yield from self._clear_away(command)
        yield from until(lambda: not is_steered())

        evidence = yield from self._gather(command)
        was_ended = outcome_of(evidence) not in ("exited", "signaled")
        if was_ended and not orphans:
            orphans = yield from self._clear_away(command)
        goes_on = command.is_part and not was_ended and not command.is_ending and command.has_processes()
        if was_ended and command.is_part:
            evidence = evidence._replace(neighbours=self._neighbours(command))
        return evidence._replace(orphans_killed=orphans, survivors=command.findings.survivors), goes_on

    def _clear_away(self, command: Command) -> Steps[int]:
        had_processes = command.has_processes() or not command.main_has_ended
        orphans = yield from command.clear_away()
        if had_processes:
            yield from self.starter.catch_up()
        return orphans

    def _gather(self, command: Command) -> Steps[Evidence]:
        """Read all that the kernel knows, while the command's cgroup still exists."""
        findings = command.findings
        enclosure = command.enclosure
        status = command.tree.root_status
        returncode = -signal.SIGKILL if status is None else os.waitstatus_to_exitcode(status)
        usage = command.usage()
        self.tmpfs.update()
        command.look(failed=returncode != 0)
        if findings.hits.touches or findings.stopped_for or enclosure.unit:
            enclosure.refresh_limits()
        crowdings = self.container.explain(command, returncode, usage)
        command.note_spent_budgets(usage)
        if _is_unexplained_kill(command, returncode) and enclosure.is_hosts_victim():
            command.note_hit("memory", "host")
        limits = command.limits
        full_file, notes = check_file_size(command, returncode, self.view.plan, self.view.isolation.tmpfs_fds)
        if returncode != 0 and self.tmpfs.full and not findings.full_tmpfs:
            notes += (messages.still_full(*self.tmpfs.full),)
        stopped_for, stopped_by = yield from self._why_stopped(command, returncode)
        pool = self.spec.pool
        if self.membership and findings.hits.touches:
            pool = self.membership.ceiling  # An operator may have changed it.
        description = command.description
        return Evidence(
            run_id=description["run_id"],
            agent=description["agent"],
            backend=description["backend"],
            limits=limits,
            enforced=command.enforced() | self.enforced,
            kill_on=command.kill_on,
            pool=pool and pool | {"helpers": self.enclosure.helper_tasks},
            sandbox=description["sandbox"],
            isolation=description["isolation"],
            returncode=returncode,
            duration_s=command.clock.elapsed_s(),
            stopped_for=stopped_for,
            stopped_by=stopped_by,
            signals_sent=findings.signals_sent,
            hits=findings.hits,
            usage=usage,
            starved_s=findings.starved_s,
            others_held_s=self.borrower.held_s - findings.boxs_held_s_at_start if self.borrower else 0,
            was_unread=findings.was_unread,
            is_bystander=findings.is_bystander,
            full_file=full_file,
            full_tmpfs=findings.full_tmpfs,
            crowdings=crowdings,
            notes=notes,
        )

    def _why_stopped(self, command: Command, returncode: int) -> Steps[tuple[str | None, str]]:
        """Return the outcome that the command was stopped for, if any, and who stopped it."""
        findings = command.findings
        known = (findings.stopped_for, findings.stopped_by)
        if findings.stopped_for or any(touch.limit == "memory" for touch in findings.hits.touches):
            return known
        if returncode in _AS_IF_STOPPED:
            self.starter.listen()
            yield from self.stops.await_signal()
        interruption = yield from self.stops.interruption(self.starter, final=True)
        if interruption:
            return interruption
        if returncode == -signal.SIGPIPE and self._is_caller_dying(command):
            return "cancelled", "its caller, which died"
        return known

    def _is_caller_dying(self, command: Command) -> bool:
        """A dying caller's pipes can close before its socket does."""
        command.peer.attend()
        return not command.peer.is_there or procfs.is_dying(self.spec.caller_pid)

    def _neighbours(self, command: Command) -> Neighbours:
        others = [other.enclosure.current() for other in self.roster.started() if other is not command]
        return Neighbours(
            memory_bytes=self.enclosure.limits.get("memory_bytes"),
            nproc=self.enclosure.limits.get("nproc"),
            others_bytes=sum(memory_bytes or 0 for memory_bytes, _ in others),
            others_tasks=sum(tasks or 0 for _, tasks in others),
            tmpfs_bytes=self.tmpfs.used_bytes,
        )


def await_output_count(command: Command, site: Site) -> Steps[None]:
    """Wait for the caller to say how much it cut from the output, if that came near its limit."""
    peer = command.peer
    # Word that the output limit is near was sent before the command could end, but it may have yet to be read.
    peer.attend()
    if site.peers.inbox:
        site.loop.stir()
        yield 0
    if command.awaits_output_count and command.is_in_background and command.spec.streams.captures:
        peer.tell(Ended())
    yield from until(lambda: not command.awaits_output_count or not peer.is_there, _OUTPUT_WAIT_S)


def conclude(
    command: Command, evidence: Evidence, history: journal.Journal, view: BoxView, extras: dict[str, int]
) -> Steps[Finished]:
    """Judge the command and record it. `extras` has further fields for its record in the history."""
    findings = command.findings
    has_failed = evidence.returncode != 0 and not evidence.stopped_for
    nofile = evidence.limits.get("nofile")
    notes = evidence.notes
    if has_failed and command.writes.had_every_file_open and nofile:
        notes = (advice.on_open_files("One of its processes was seen with", nofile), *notes)
        nofile = None  # The caller need not look for that cause in the output.
    if evidence.returncode != 0:
        notes = (*map(printable, findings.unreached), *notes)
    denied = tuple((*where, count) for where, count in findings.denied.items())
    report = judge(evidence._replace(hits=findings.hits, dropped=findings.dropped, denied=denied, notes=notes))
    description: dict[str, Any] = {**command.description, "limits": evidence.limits}
    log_if_limited(description | report, description["unit"])
    yield from history.appending(journal.run_record(description, report) | extras)
    return Finished(
        report=report,
        history_failure=history.failure,
        clues=(view.pickled_plan, command.folder, nofile) if has_failed else None,
        has_background=command.is_in_background,
    )


def _is_unexplained_kill(command: Command, returncode: int) -> bool:
    """Whether it, or the child of its shell, died of a SIGKILL that neither Governor nor one of its limits sent."""
    findings = command.findings
    if returncode not in KILLED or findings.stopped_for or signal.SIGKILL in findings.signals_sent:
        return False
    return not any(touch.limit in ("memory", "cpu_time") for touch in findings.hits.touches)
