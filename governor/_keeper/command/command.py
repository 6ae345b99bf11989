"""One command, from its start until its last process has gone: its clock, its budgets, its hits and why it was ended.

A command has no task of its own while it runs. The box's sampler and the loop's events call it, and it reports back
when it is over. So a thousand sleeping commands cost the loop nothing.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from governor import errors
from governor._keeper.command import filters, suspension
from governor._keeper.command.budgets import Budget, Budgets
from governor._keeper.command.clock import RunningClock
from governor._keeper.command.findings import Findings
from governor._keeper.command.freezing import FreezeReason, FreezeReasons
from governor._keeper.command.plan import CANNOT_COUNT_WRITES, CommandPlan, watched
from governor._keeper.command.state import CommandEvent, CommandState, state_after
from governor._keeper.command.writes import WriteMeter
from governor._keeper.processes.peers import Peer
from governor._limits import rlimits
from governor._limits.base import Enclosure
from governor._linux import procfs
from governor._linux.children import kill
from governor._linux.spawn import FIRST_VICTIM
from governor._linux.waiting import NEVER, Steps
from governor._policy.limits import WHOLE_BOX, Limits, check_below, with_changes
from governor._protocol.messages import FirstRefusal, Hit, HoldChanged, OutputSeen, Signal, Stop, Suspended, Warned
from governor._protocol.specs import CommandSpec
from governor._state.live import Description
from governor._verdict import messages
from governor._verdict.evidence import UNKNOWN_USAGE, Crowding, listed_denials

# The OOM killer adds a thousandth of the ceiling to a process's size for each point. So a process in the background
# goes first only if it is larger by half of the ceiling, which is also the rule of `who_gives_way`.
LATER_VICTIM = FIRST_VICTIM // 2
_GRACE_LOOK_S = 0.02  # No signal tells us when the last process of a tree has gone.
_REPEAT_EVENT_S = 1.0  # A fork bomb hits its limit thousands of times a second.
_MOST_BACKLOG_BYTES = 1 << 16
_MOST_WRITERS = 64


class Reports(NamedTuple):
    """How a command tells its box what has happened."""

    changed: Callable[[Command], None]  # It is over, or its deadlines or its processes have changed.
    met_shared_ceiling: Callable[[Command, str], None]  # The kernel has counted a hit on its sandbox's limit.
    leave_note: Callable[[str], None]  # The note is for the next result in the sandbox.
    run_beside: Callable[[Steps[None]], None]  # It adds a task to the keeper's loop.


class Command:
    def __init__(
        self,
        spec: CommandSpec,
        peer: Peer,
        description: Description,
        plan: CommandPlan,
        enclosure: Enclosure,
        kill_on: tuple[str, ...],
        reports: Reports,
    ) -> None:
        self.spec = spec
        self.peer = peer
        self.description = description
        self.plan = plan
        self.enclosure = enclosure
        self.tree = enclosure.tree
        self.kill_on = kill_on
        self.folder = "/"
        self.files: dict[int, int] = {}  # These are its streams that are regular files, by number.
        self.pipes: set[int] = set()  # These are the inodes of its streams that are pipes.

        self.state = CommandState.STARTING  # Only `_move` changes it.
        self.frozen_for = FreezeReasons(enclosure)
        self.clock = RunningClock()
        self.findings = Findings()
        self.writes = WriteMeter(enclosure, description["started_at"])
        self.awaits_output_count = spec.streams.is_near_limit

        self._reports = reports
        self._budgets = Budgets(enclosure, self.tell_event)
        self._kill_at = NEVER  # This is when its grace ends.
        self._told_of_pids_at = -NEVER
        self._passed_when_blocked: int | None = None
        self._has_told_of_suspension = False

    # Its state.

    @property
    def is_live(self) -> bool:
        """Whether it has started, and has yet to be judged."""
        return self.state in (CommandState.RUNNING, CommandState.ENDING)

    @property
    def is_in_background(self) -> bool:
        return self.state in (CommandState.BACKGROUND, CommandState.BACKGROUND_ENDING)

    @property
    def is_ending(self) -> bool:
        """Whether it has been told to end, or is over already."""
        return self.state not in (CommandState.STARTING, CommandState.RUNNING, CommandState.BACKGROUND)

    @property
    def is_being_killed(self) -> bool:
        return self._kill_at <= time.monotonic()

    @property
    def is_waited_for(self) -> bool:
        """Whether a caller is blocked until it ends. One with a handle, or in the background, is likely a server."""
        return self.spec.is_waited_for and self.is_live

    @property
    def is_part(self) -> bool:
        """Whether it has a part of its box's enclosure. Only the command of a one-off run has the whole."""
        return self.enclosure.box is not None

    @property
    def outlives_its_commands(self) -> bool:
        """Whether it is a one-off run that is to go on when a process that it started runs out of memory."""
        return not self.is_part and "memory" not in self.kill_on

    @property
    def main_has_ended(self) -> bool:
        return self.tree.root_status is not None

    def begin(self, released_at: float) -> None:
        self._move(CommandEvent.BEGIN)
        self.clock.start(released_at)
        self._budgets.begin(released_at)
        self.tree.on_end = self._note_end
        self.tree.on_stop = self.look_for_suspension
        self._note_end()

    def note_judged(self) -> None:
        """Its evidence has been gathered, and none of its processes goes on."""
        self._move(CommandEvent.JUDGE)

    def go_into_background(self) -> None:
        """From here on only the ceilings and write_bytes hold its processes."""
        self._move(CommandEvent.GO_INTO_BACKGROUND)
        done: set[int] = set()
        for _ in range(3):  # The later rounds are for what has forked meanwhile.
            pids = [member.pid for member in self.tree.live_members() if member.pid not in done]
            if not pids:
                break
            done.update(pids)
            for pid in pids:
                procfs.set_oom_score(pid, LATER_VICTIM)
            if "cpu_seconds" in self.enclosure.limits:
                rlimits.apply_to(pids, rlimits.cpu_backstop(None))

    def note_gone(self) -> None:
        self._move(CommandEvent.LEAVE)

    def _move(self, event: CommandEvent) -> None:
        self.state = state_after(self.state, event)

    def _note_end(self) -> None:
        if self.main_has_ended:
            self.clock.stop()
        self._reports.changed(self)

    # Readings.

    @property
    def limits(self) -> Limits:
        return self.enclosure.limits_in_force()

    def usage(self) -> dict[str, Any]:
        own = {"write_bytes": self._written_bytes(), "held_s": self.frozen_for.total_s(FreezeReason.HOLD)}
        return UNKNOWN_USAGE | self.enclosure.usage() | own

    def enforced(self) -> dict[str, str]:
        above = self.enclosure.box.enforced if self.enclosure.box else {}
        return {**above, **self.enclosure.enforced, **watched(self.enclosure.limits), **self.plan.enforced}

    def has_processes(self) -> bool:
        return not self.tree.is_empty() or self.enclosure.is_populated()

    def status(self) -> dict[str, Any]:
        self.enclosure.refresh_limits()
        memory_bytes, tasks = self.enclosure.current()
        return self.description | {
            "limits": self.limits,
            "state": self._shown_state(),
            "held_for_s": self.frozen_for.present_s(FreezeReason.HOLD),
            "pid": self.tree.root,
            "duration_s": self.clock.elapsed_s(),
            "enforced": self.enforced(),
            "usage": self.usage(),
            "hits": self.findings.hits.listed(),
            "denied": listed_denials(self.findings.denied),
            "memory_bytes": memory_bytes,
            "tasks": tasks,
        }

    def _shown_state(self) -> str:
        """Return the one word by which `governor ps` shows both its state and why it is frozen."""
        if self.is_ending:
            return "ending"
        if not self.clock.is_stopped:
            return "running"
        if self.is_held and not self.is_paused:
            return "held"
        return "paused"

    def _written_bytes(self) -> int | None:
        return self.writes.read(self.files.values())

    # Hits on its ceilings.

    def look(self, failed: bool = False) -> None:
        """Read the kernel's counters. `failed` says that the main process has, which lets in inferred causes."""
        for limit, owner, count in self.enclosure.hits(failed):
            if count > self._times_hit(limit, owner):
                if owner == "sandbox":
                    self._reports.met_shared_ceiling(self, limit)
                self.take_hit(limit, owner, count)
        self._follow_freezer()

    def take_hit(self, limit: str, owner: str, count: int | None = None, is_fatal: bool = False) -> None:
        """Note a hit on memory or tasks, and end the command if that follows. No `count` means one more."""
        self.note_hit(limit, owner, count or self._times_hit(limit, owner) + 1)
        if limit in self.kill_on and (limit == "memory" or owner == "agent"):
            is_fatal = True
        # The shell of a fork bomb exits with 0 at once, so what is lost then counts as background work too.
        is_behind = self.is_in_background or (limit == "pids" and self.tree.root_status == 0)
        if is_behind and (is_fatal or limit == "memory"):
            self._note_loss(limit, owner)
        if is_fatal:
            is_bystander = limit == "memory" and self.findings.is_bystander
            is_own_doing = owner == "agent" or (owner == "sandbox" and not is_bystander)
            self.end(limit if is_own_doing else "crowded_out", grace_s=0)

    def note_hit(self, limit: str, owner: str = "agent", count: int = 1) -> None:
        """Note a limit's count so far, and tell the caller if that is news."""
        at_s = self.clock.elapsed_s()
        before = self.findings.hits
        after = before.with_count(limit, owner, count, at_s)
        self.findings.hits = after
        touch = after.find(limit, owner)
        if after is before or not touch:
            return
        if limit == "pids":
            if at_s < self._told_of_pids_at + _REPEAT_EVENT_S:
                return
            self._told_of_pids_at = at_s
        self.tell_event(Hit(*touch))

    def update(self, changes: Limits, change: Callable[[Limits], Steps[None]]) -> Steps[None]:
        """Change its limits. `change` puts new limits in force in its enclosure."""
        enclosure = self.enclosure
        enclosure.refresh_limits()
        shared = [name for name in changes if name in WHOLE_BOX]
        if enclosure.box and shared:
            raise errors.SandboxPolicyError(
                f"{shared[0]} is its whole sandbox's. Change it with the sandbox's update()."
            )
        check_below(changes, enclosure.box.limits if enclosure.box else {})
        if changes.get("write_bytes") and not procfs.COUNTS_WRITES:
            raise errors.SandboxNotAvailable(CANNOT_COUNT_WRITES)
        before = self.limits
        yield from change(with_changes(enclosure.limits, changes))
        if "cpu_seconds" in changes:
            pids = [member.pid for member in self.tree.members()]
            rlimits.apply_to(pids, rlimits.cpu_backstop(changes["cpu_seconds"]))
        self.description["limits"] = self.limits
        self.tree.invalidate()
        self._recheck_budgets()
        self.look()
        for limit, name in (("memory", "memory_bytes"), ("pids", "nproc")):
            if self.limits.get(name, NEVER) > before.get(name, NEVER):
                self.findings.hits = self.findings.hits.with_raise(limit, before[name])

    def _times_hit(self, limit: str, owner: str) -> int:
        touch = self.findings.hits.find(limit, owner)
        return touch.times if touch else 0

    def _note_loss(self, limit: str, owner: str) -> None:
        if not self.is_ending:
            limits = self.enclosure.box.limits if self.enclosure.box and owner == "sandbox" else self.limits
            self._reports.leave_note(messages.background_killed(self.description, limit, owner, limits))

    def tell_event(self, event: Hit | Warned | HoldChanged | FirstRefusal) -> None:
        # The connection of a command in the background may be another command's by now.
        is_wanted = self.spec.wants_events and not self.is_in_background
        if is_wanted and self.peer.connection.backlog_bytes < _MOST_BACKLOG_BYTES:
            self.peer.tell(event)

    # Its budgets.

    @property
    def deadline(self) -> float:
        """When to call `check_clock`."""
        return self._budgets.wall.due

    @property
    def budgets_due(self) -> float:
        """When to call `check_budgets` at the latest."""
        return min(self._budgets.cpu.due, self._budgets.disk.due)

    def check_clock(self, now: float) -> None:
        wall = self._budgets.wall
        wall.read_at(NEVER)
        if self.clock.is_stopped or not self._budgets.is_set(wall):
            return
        used_s = self.clock.elapsed_s()
        is_spent = self._budgets.weigh(wall, used_s, now)
        # The clock is read once before the deadline, for the warning. A command that is blocked then and has written
        # nothing by the deadline was waiting for its caller.
        passed_before = self._passed_when_blocked
        self._passed_when_blocked = self._passed_if_blocked()
        if not is_spent:
            return
        self.findings.was_unread = passed_before is not None and passed_before == self._passed_when_blocked
        self.findings.starved_s = self.enclosure.starved_s(used_s)
        self.look()  # An OOM kill that the kernel has yet to announce came first.
        if any(member.pid == self.tree.root and member.is_alive for member in self.tree.members()):
            self.end("wall_time", self.enclosure.limits["grace_seconds"])
            self.note_hit("wall_time")

    def check_budgets(self, now: float) -> None:
        for budget in (self._budgets.cpu, self._budgets.disk):
            if now < budget.worth_reading_at:
                continue
            budget.read_at(NEVER)
            used = self._used_of(budget)
            if used is not None and self._budgets.weigh(budget, used, now):
                self.note_hit(budget.limit)
                if self.is_in_background:
                    self._note_loss(budget.limit, "agent")
                self.end(budget.limit, grace_s=0)

    def note_spent_budgets(self, usage: dict[str, Any]) -> None:
        """Call this at the end, to note what ran out between two samples."""
        budgets = self._budgets
        for budget, used in ((budgets.cpu, usage["cpu_s"]), (budgets.disk, usage["write_bytes"])):
            if used is not None and budgets.is_set(budget) and budgets.weigh(budget, used, time.monotonic()):
                self.note_hit(budget.limit)

    def _used_of(self, budget: Budget) -> float | None:
        """Return how much of the CPU or disk budget is used, or None if that budget doesn't apply now."""
        # In the grace, what the main process left behind can still compute and write.
        is_frozen = self.clock.is_stopped and not self.main_has_ended
        if is_frozen or not self._budgets.is_set(budget):
            return None
        if budget is self._budgets.disk:
            return self._written_bytes()
        return None if self.is_in_background else self.enclosure.cpu_s()

    def _recheck_budgets(self) -> None:
        self._budgets.make_all_due()
        self._reports.changed(self)

    def _passed_if_blocked(self) -> int | None:
        """Return how much it has written so far, if one of its output pipes is full."""
        if not self.pipes:
            return None
        for writer in self.tree.last_members()[:_MOST_WRITERS]:
            if filters.has_full_output(writer.pid, self.pipes):
                return self.tree.passed_bytes()
        return None

    # Freezing it.

    @property
    def is_held(self) -> bool:
        return FreezeReason.HOLD in self.frozen_for

    @property
    def is_box_paused(self) -> bool:
        return FreezeReason.SANDBOX in self.frozen_for

    @property
    def is_paused(self) -> bool:
        """Whether it would stay frozen without a hold."""
        if FreezeReason.PAUSE in self.frozen_for or self.is_box_paused:
            return True
        return self.is_held and bool(self.enclosure.frozen_from_above())

    def freeze(self, reason: FreezeReason) -> Steps[None]:
        """Freeze its own enclosure. The reason stays even if that fails."""
        self.frozen_for.add(reason)
        try:
            yield from self.enclosure.freeze()
        finally:
            if self.state is not CommandState.GONE:  # Its cgroup can be removed while this waits.
                self._follow_freezer()

    def unfreeze(self, reason: FreezeReason) -> None:
        """Take one reason away, and let the command go on if that was the last."""
        self.frozen_for.discard(reason)
        if not self.frozen_for.needs_own_freeze() and not self.is_being_killed:
            self.enclosure.thaw()
        self._follow_freezer()

    def pause(self) -> Steps[None]:
        try:
            yield from self.freeze(FreezeReason.PAUSE)
        finally:
            if not self.enclosure.is_frozen():
                self.frozen_for.discard(FreezeReason.PAUSE)

    def resume(self) -> None:
        self.unfreeze(FreezeReason.PAUSE)
        self._has_told_of_suspension = False
        # Without a cgroup, the thaw sends SIGCONT to every process.
        if self.spec.streams.has_job_control and self.enclosure.cgroup:
            suspension.continue_job(self.tree.root)

    def look_for_suspension(self) -> None:
        """Call this when its main process has stopped, and once after its start, since it may have stopped at once."""
        if self.spec.streams.has_job_control:
            self._reports.run_beside(self._tell_of_suspension())

    def _tell_of_suspension(self) -> Steps[None]:
        is_suspended = yield from suspension.is_suspended(self.enclosure)
        if is_suspended and not self.is_ending and not self._has_told_of_suspension:
            self._has_told_of_suspension = True
            self.peer.tell(Suspended())

    def follow_box(self, is_paused: bool) -> None:
        """Its whole sandbox has been frozen, or has been let go on."""
        if is_paused:
            self.frozen_for.add(FreezeReason.SANDBOX)
        else:
            self.frozen_for.discard(FreezeReason.SANDBOX)
        self._follow_freezer()

    def hold(self) -> None:
        if not self.is_held:
            self.tell_event(HoldChanged(is_held=True))
        self.clock.stop()
        freezing = self._freeze_for_hold()
        next(freezing, None)  # It must begin at once, since its box is about to get room for other commands.
        self._reports.run_beside(freezing)

    def release(self) -> None:
        if self.is_held:
            self.tell_event(HoldChanged(is_held=False))
            self.unfreeze(FreezeReason.HOLD)

    def _freeze_for_hold(self) -> Steps[None]:
        # The freezer fails for a process that is stuck in the kernel. memory.high slows that one all the same.
        with contextlib.suppress(*errors.EXPECTED):
            yield from self.freeze(FreezeReason.HOLD)

    def _follow_freezer(self) -> None:
        if self.frozen_for.stops_clock():
            self.clock.stop()
        elif self.clock.is_stopped and not self.main_has_ended and not self.is_being_killed:
            self.clock.go_on()
            self._recheck_budgets()

    # Ending it.

    def end(self, outcome: str, grace_s: float, send_sigterm: bool = True) -> None:
        """The first reason stands, and a later one can only hurry the kill."""
        if self.findings.stopped_for is None and not self.main_has_ended:
            self.findings.stopped_for = outcome
        if grace_s and not self.is_ending:
            self.frozen_for.discard(FreezeReason.PAUSE)
            self.release()
            self.enclosure.thaw()
            if send_sigterm:
                self.tree.signal(signal.SIGTERM, signal.SIGCONT)  # A stopped process can't act on the first.
        self._move(CommandEvent.END)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)
        self.release()
        self._reports.changed(self)

    def give_way(self, crowding: Crowding) -> None:
        """End it, because its container is nearly full."""
        if self.is_in_background:
            self._note_loss(crowding.limit, "container")
        self.findings.crowding = crowding
        self.end("crowded_out", grace_s=0)
        self.enclosure.kill()  # This can't wait for its next step, since it may be growing by megabytes a millisecond.
        self.note_hit(crowding.limit, "host")

    def cancel(self, who: str, has_grace: bool, outcome: str = "cancelled") -> None:
        """If systemd is who asks, it has sent the SIGTERM itself."""
        if not self.findings.stopped_for:
            self.findings.stopped_by = who
        self.end(outcome, self.enclosure.limits["grace_seconds"] if has_grace else 0, send_sigterm=who != "systemd")

    def stop(self, who: str, has_grace: bool) -> None:
        """This is as `cancel`, but a command that has just exited by itself keeps its background processes."""
        if self.is_live and (not self.main_has_ended or self.is_ending):
            self.cancel(who, has_grace)

    def hear(self, message: Stop | Signal | OutputSeen) -> None:
        if isinstance(message, OutputSeen):
            self.findings.dropped = message.dropped
            self.awaits_output_count = not message.is_final
            cut_streams = sum(1 for size_bytes in message.dropped if size_bytes)
            if cut_streams:
                self.note_hit("output", count=cut_streams)
                if "output" in self.kill_on and self.is_live:
                    self.end("output", grace_s=0)
        elif isinstance(message, Stop):
            self.stop(message.who or "the caller", message.has_grace)
        elif self.is_live and not self.main_has_ended:
            self.findings.signals_sent = tuple({*self.findings.signals_sent, message.number})
            kill(self.tree.root, message.number)

    def await_grace(self) -> Steps[None]:
        """The grace is the whole tree's: a shell dies of SIGTERM at once, while its children still clean up."""
        while not self.is_being_killed and (not self.main_has_ended or self.tree.live_members()):
            next_look = time.monotonic() + _GRACE_LOOK_S if self.main_has_ended else NEVER
            yield min(self._kill_at, next_look)
        self._kill_at = min(self._kill_at, time.monotonic())
        self.clock.stop()

    def clear_away(self) -> Steps[int]:
        """Kill all that is left, and return how many processes had outlived the main one."""
        if not self.has_processes():
            return 0
        self.usage()  # The figures are read now, since those of some processes die with them.
        orphans = sum(member.is_alive for member in self.tree.processes) if self.main_has_ended else 0
        self.enclosure.kill()
        self.findings.survivors = yield from self.tree.until_killed()
        return orphans
