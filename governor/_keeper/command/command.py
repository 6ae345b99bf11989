"""One command, from its start until its last process has gone: its clock, its budgets, its hits and why it was ended.

A command has no task of its own while it runs. The box's sampler and the loop's events call it, and it reports back
when it is over. So a thousand sleeping commands cost the loop nothing.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from governor import errors
from governor._keeper.command import filters
from governor._keeper.command.budgets import Budget, new_budgets
from governor._keeper.command.plan import CANNOT_COUNT_WRITES, CommandPlan, watched
from governor._keeper.processes.peers import Peer
from governor._limits import rlimits
from governor._limits.base import Enclosure
from governor._linux import open_files, procfs
from governor._linux.children import kill
from governor._linux.spawn import FIRST_VICTIM
from governor._linux.waiting import NEVER, Steps
from governor._policy.limits import WHOLE_BOX, Limits, check_below, with_changes
from governor._protocol.messages import Hit, HoldChanged, OutputSeen, Signal, Stop, Warned
from governor._protocol.specs import CommandSpec
from governor._state.live import Description
from governor._verdict import messages
from governor._verdict.evidence import UNKNOWN_USAGE, Crowding, Hits

# The OOM killer adds a thousandth of the ceiling to a process's size for each point. So a process in the background
# goes first only if it is larger by half of the ceiling, which is also the rule of `who_gives_way`.
LATER_VICTIM = FIRST_VICTIM // 2
_GRACE_LOOK_S = 0.02  # No signal tells us when the last process of a tree has gone.
_REPEAT_EVENT_S = 1.0  # A fork bomb hits its limit thousands of times a second.
_MOST_BACKLOG_BYTES = 1 << 16
_MOST_PLACES = 100
_MOST_WRITERS = 64


class Reports(NamedTuple):
    """How a command tells its box what has happened."""

    changed: Callable[[Command], None]  # It is over, or its deadlines or its processes have changed.
    met_shared_ceiling: Callable[[Command, str], None]  # The kernel has counted a hit on its sandbox's limit.
    leave_note: Callable[[str], None]  # For the next result in the sandbox.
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
        self.files: dict[int, int] = {}  # Its streams that are regular files, by number.
        self.pipes: set[int] = set()  # The inodes of those that are pipes.
        self.is_live = False  # It has started, and has yet to be judged.
        self.is_in_background = False  # It has been judged, and some of its processes go on.
        self.is_box_paused = False

        # What the verdict is made from.
        self.hits = Hits()
        self.stopped_for: str | None = None
        self.stopped_by = "the caller"
        self.signals_sent: tuple[int, ...] = ()
        self.starved_s: float | None = None
        self.was_unread = self.is_bystander = self.had_every_file_open = False
        self.full_tmpfs: tuple[str, int] | None = None
        self.denied: dict[tuple[str, int], int] = {}  # How often the proxy refused each host and port.
        self.container_times: list[int] = []  # How often the container's limits had been enforced at its start.
        self.crowding: Crowding | None = None  # Set if it was ended to save its container.
        self.boxs_held_s_at_start = 0.0
        self.survivors = 0
        self.dropped = (0, 0)
        self.awaits_output_count = spec.streams.is_near_limit

        self._reports = reports
        self._started_at = 0.0
        self._clock_stopped_at: float | None = None
        self._has_own_pause = False
        self._held_since: float | None = None
        self._past_holds_s = 0.0
        self._kill_at = NEVER
        self._told_of_pids_at = -NEVER
        self._wall, self._cpu, self._disk = new_budgets()
        self._passed_when_blocked: int | None = None
        self._scanned: object = None
        self._allocated: dict[tuple[int, int], int] = {}

    @property
    def limits(self) -> Limits:
        return self.enclosure.limits_in_force()

    @property
    def main_has_ended(self) -> bool:
        return self.tree.root_status is not None

    @property
    def is_waited_for(self) -> bool:
        """Whether a caller is blocked until it ends. One with a handle, or in the background, is likely a server."""
        return self.spec.is_waited_for and self.is_live

    @property
    def is_ending(self) -> bool:
        return self._kill_at != NEVER

    @property
    def is_being_killed(self) -> bool:
        return self._kill_at <= time.monotonic()

    @property
    def is_held(self) -> bool:
        return self._held_since is not None

    @property
    def is_paused(self) -> bool:
        return self._has_own_pause or self.is_box_paused or bool(self.is_held and self.enclosure.frozen_from_above())

    @property
    def deadline(self) -> float:
        """When to call `check_clock`."""
        return self._wall.due

    @property
    def budgets_due(self) -> float:
        """When to call `check_budgets` at the latest."""
        return min(self._cpu.due, self._disk.due)

    def begin(self, released_at: float) -> None:
        self._started_at, self.is_live = released_at, True
        for budget in (self._wall, self._cpu, self._disk):
            if budget.field in self.enclosure.limits:
                budget.schedule(released_at, 0, self.enclosure.limits[budget.field])
        self.tree.on_end = self._note_end
        self._note_end()

    def go_into_background(self) -> None:
        """From here on only the ceilings and write_bytes hold its processes."""
        self.is_in_background, done = True, set[int]()
        for _ in range(3):  # Again, for what forked meanwhile.
            if not (pids := [member.pid for member in self.tree.live_members() if member.pid not in done]):
                break
            done.update(pids)
            for pid in pids:
                procfs.set_oom_score(pid, LATER_VICTIM)
            if "cpu_seconds" in self.enclosure.limits:
                rlimits.apply_to(pids, rlimits.cpu_backstop(None))

    # Readings.

    def elapsed_s(self) -> float:
        """Running time: it stands still during a pause, and once the main process has ended."""
        return (self._clock_stopped_at or time.monotonic()) - self._started_at

    def usage(self) -> dict[str, Any]:
        own = {"write_bytes": self._written_bytes(), "held_s": self._past_holds_s + self._present_hold_s()}
        return UNKNOWN_USAGE | self.enclosure.usage() | own

    def enforced(self) -> dict[str, str]:
        above = self.enclosure.box.enforced if self.enclosure.box else {}
        return {**above, **self.enclosure.enforced, **watched(self.enclosure.limits), **self.plan.enforced}

    def has_processes(self) -> bool:
        return not self.tree.is_empty() or self.enclosure.is_populated()

    def status(self) -> dict[str, Any]:
        self.enclosure.refresh_limits()
        memory_bytes, tasks = self.enclosure.current()
        why_stopped = "held" if self.is_held and not self.is_paused else "paused"
        return self.description | {
            "limits": self.limits,
            "state": "ending" if self.is_ending else why_stopped if self._clock_stopped_at else "running",
            "held_for_s": self._present_hold_s() if self.is_held else None,
            "pid": self.tree.root,
            "duration_s": self.elapsed_s(),
            "enforced": self.enforced(),
            "usage": self.usage(),
            "hits": self.hits.listed(),
            "memory_bytes": memory_bytes,
            "tasks": tasks,
        }

    # Limits.

    def look(self, failed: bool = False) -> None:
        """Read the kernel's counters. `failed` says that the main process has, which lets in inferred causes."""
        for limit, owner, count in self.enclosure.hits(failed):
            known = self.hits.find(limit, owner)
            if count > (known.times if known else 0):
                if owner == "sandbox":
                    self._reports.met_shared_ceiling(self, limit)
                self.take_hit(limit, owner, count)
        self._follow_freezer()

    def take_hit(self, limit: str, owner: str, count: int | None = None, is_fatal: bool = False) -> None:
        """Note a hit on memory or tasks, and end the command if that follows. No `count` means one more."""
        known = self.hits.find(limit, owner)
        self.note_hit(limit, owner, count or (known.times + 1 if known else 1))
        is_fatal |= limit in self.kill_on and (limit == "memory" or owner == "agent")
        # The shell of a fork bomb exits with 0 at once, so what is lost then counts as background work too.
        is_behind = self.is_in_background or (limit == "pids" and self.tree.root_status == 0)
        if is_behind and (is_fatal or limit == "memory"):
            self._note_loss(limit, owner)
        if is_fatal:
            is_own = owner == "agent" or (owner == "sandbox" and not (limit == "memory" and self.is_bystander))
            self.end(limit if is_own else "crowded_out", grace_s=0)

    def note_hit(self, limit: str, owner: str = "agent", count: int = 1) -> None:
        """Note a limit's count so far, and tell the caller if that is news."""
        at_s, before = self.elapsed_s(), self.hits
        self.hits = before.with_count(limit, owner, count, at_s)
        is_repeat = limit == "pids" and at_s < self._told_of_pids_at + _REPEAT_EVENT_S
        if self.hits is not before and not is_repeat and (touch := self.hits.find(limit, owner)):
            self._told_of_pids_at = at_s if limit == "pids" else self._told_of_pids_at
            self._tell_event(Hit(*touch))

    def note_refused(self, host: str, port: int) -> None:
        if (host, port) in self.denied or len(self.denied) < _MOST_PLACES:
            self.denied[host, port] = self.denied.get((host, port), 0) + 1

    def check_clock(self, now: float) -> None:
        self._wall.due = NEVER
        if self._clock_stopped_at or self._wall.field not in self.enclosure.limits:
            return
        is_spent = self._weigh(self._wall, used_s := self.elapsed_s(), now)
        # It is read once before the deadline, for the warning. A command that is blocked then and has written nothing
        # by the deadline was waiting for its caller.
        before, self._passed_when_blocked = self._passed_when_blocked, self._passed_if_blocked()
        if not is_spent:
            return
        self.was_unread = before is not None and before == self._passed_when_blocked
        self.starved_s = self.enclosure.starved_s(used_s)
        self.look()  # An OOM kill that the kernel has yet to announce came first.
        if any(member.pid == self.tree.root and member.is_alive for member in self.tree.members()):
            self.end("wall_time", self.enclosure.limits["grace_seconds"])
            self.note_hit("wall_time")

    def check_budgets(self, now: float) -> None:
        for budget in (self._cpu, self._disk):
            if now < budget.worth_reading_at:
                continue
            budget.due = budget.worth_reading_at = NEVER
            # In the grace, what the main process left behind can still compute and write.
            is_paused = self._clock_stopped_at and not self.main_has_ended
            is_lifted = budget.field not in self.enclosure.limits or (budget is self._cpu and self.is_in_background)
            used = None if is_paused or is_lifted else self._read(budget)
            if used is not None and self._weigh(budget, used, now):
                self.note_hit(budget.limit)
                if self.is_in_background:
                    self._note_loss(budget.limit, "agent")
                self.end(budget.limit, grace_s=0)

    def note_spent_budgets(self, usage: dict[str, Any]) -> None:
        """At the end, for what ran out between two samples."""
        for budget, used in ((self._cpu, usage["cpu_s"]), (self._disk, usage["write_bytes"])):
            if (
                used is not None
                and budget.field in self.enclosure.limits
                and self._weigh(budget, used, time.monotonic())
            ):
                self.note_hit(budget.limit)

    def stop_clock(self, stopped: bool) -> None:
        if stopped:
            self._clock_stopped_at = self._clock_stopped_at or time.monotonic()
        elif self._clock_stopped_at and not self.main_has_ended and not self.is_being_killed:
            self._started_at += time.monotonic() - self._clock_stopped_at
            self._clock_stopped_at = None
            self._recheck_budgets()

    # A pause and a hold both freeze it, and it goes on only when neither is left.

    def pause(self) -> Steps[None]:
        self._has_own_pause = True
        try:
            yield from self.enclosure.freeze()
        finally:
            self._has_own_pause &= self.enclosure.is_frozen()
            self._follow_freezer()

    def resume(self) -> None:
        self._has_own_pause = False
        if not self.is_held:
            self.enclosure.thaw()
        self.stop_clock(self.is_held)

    def follow_box(self, is_paused: bool) -> None:
        """Its whole sandbox has been frozen, or has been let go on."""
        self.is_box_paused = is_paused
        self._follow_freezer()

    def hold(self) -> None:
        if not self.is_held:
            self._held_since = time.monotonic()
            self._tell_event(HoldChanged(is_held=True))
        self.stop_clock(True)
        freezing = self._freeze_for_hold()
        next(freezing, None)  # It must begin at once, since its box is about to get room for other commands.
        self._reports.run_beside(freezing)

    def release(self) -> None:
        if self.is_held:
            self._past_holds_s, self._held_since = self._past_holds_s + self._present_hold_s(), None
            self._tell_event(HoldChanged(is_held=False))
            if not self._has_own_pause and not self.is_being_killed:
                self.enclosure.thaw()
            self._follow_freezer()

    def update(self, changes: Limits, change: Callable[[Limits], Steps[None]]) -> Steps[None]:
        """`change` puts new limits in force in its enclosure."""
        enclosure = self.enclosure
        enclosure.refresh_limits()
        if enclosure.box and (shared := [name for name in changes if name in WHOLE_BOX]):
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
                self.hits = self.hits.with_raise(limit, before[name])

    # Ending it.

    def end(self, outcome: str, grace_s: float, send_sigterm: bool = True) -> None:
        """The first reason stands, and a later one can only hurry the kill."""
        if self.stopped_for is None and not self.main_has_ended:
            self.stopped_for = outcome
        if grace_s and not self.is_ending:
            self._has_own_pause = False
            self.release()
            self.enclosure.thaw()
            if send_sigterm:
                self.tree.signal(signal.SIGTERM, signal.SIGCONT)  # A stopped process can't act on the first.
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)
        self.release()
        self._reports.changed(self)

    def give_way(self, crowding: Crowding) -> None:
        """Its container is nearly full."""
        if self.is_in_background:
            self._note_loss(crowding.limit, "container")
        self.crowding = crowding
        self.end("crowded_out", grace_s=0)
        self.enclosure.kill()  # Now, and not at its next step, since it may be growing by megabytes a millisecond.
        self.note_hit(crowding.limit, "host")

    def cancel(self, who: str, has_grace: bool, outcome: str = "cancelled") -> None:
        """If systemd is who asks, it has sent the SIGTERM itself."""
        self.stopped_by = self.stopped_by if self.stopped_for else who
        self.end(outcome, self.enclosure.limits["grace_seconds"] if has_grace else 0, send_sigterm=who != "systemd")

    def hear(self, message: Stop | Signal | OutputSeen) -> None:
        if isinstance(message, OutputSeen):
            self.dropped, self.awaits_output_count = message.dropped, not message.is_final
            if any(message.dropped):
                self.note_hit("output", count=sum(map(bool, message.dropped)))
                if "output" in self.kill_on and self.is_live:
                    self.end("output", grace_s=0)
        elif isinstance(message, Stop):
            self.stop(message.who or "the caller", message.has_grace)
        elif self.is_live and not self.main_has_ended:
            self.signals_sent = tuple({*self.signals_sent, message.number})
            kill(self.tree.root, message.number)

    def stop(self, who: str, has_grace: bool) -> None:
        """As `cancel`, but a command that has just exited by itself keeps its background processes."""
        if self.is_live and (not self.main_has_ended or self.is_ending):
            self.cancel(who, has_grace)

    def await_grace(self) -> Steps[None]:
        """The grace is the whole tree's: a shell dies of SIGTERM at once, while its children still clean up."""
        while not self.is_being_killed and (not self.main_has_ended or self.tree.live_members()):
            yield min(self._kill_at, time.monotonic() + _GRACE_LOOK_S if self.main_has_ended else NEVER)
        self._kill_at = min(self._kill_at, time.monotonic())
        self.stop_clock(True)

    def clear_away(self) -> Steps[int]:
        """Kill all that is left. Returns how many processes had outlived the main one."""
        if not self.has_processes():
            return 0
        self.usage()  # Now, since the figures of some processes die with them.
        orphans = sum(member.is_alive for member in self.tree.processes) if self.main_has_ended else 0
        self.enclosure.kill()
        self.survivors = yield from self.tree.until_killed()
        return orphans

    def _note_end(self) -> None:
        if self.main_has_ended:
            self.stop_clock(True)
        self._reports.changed(self)

    def _follow_freezer(self) -> None:
        """`systemctl freeze` is a pause too."""
        self.stop_clock(self.is_box_paused or self.is_held or self.enclosure.is_frozen())

    def _present_hold_s(self) -> float:
        return time.monotonic() - self._held_since if self._held_since else 0.0

    def _freeze_for_hold(self) -> Steps[None]:
        # The freezer fails for a process that is stuck in the kernel. memory.high slows that one all the same.
        with contextlib.suppress(*errors.EXPECTED):
            yield from self.enclosure.freeze()

    def _note_loss(self, limit: str, owner: str) -> None:
        if not self.is_ending:
            limits = self.enclosure.box.limits if self.enclosure.box and owner == "sandbox" else self.limits
            self._reports.leave_note(messages.background_killed(self.description, limit, owner, limits))

    def _tell_event(self, event: Hit | Warned | HoldChanged) -> None:
        # The connection of a command in the background may be another command's by now.
        is_wanted = self.spec.wants_events and not self.is_in_background
        if is_wanted and self.peer.connection.backlog_bytes < _MOST_BACKLOG_BYTES:
            self.peer.tell(event)

    def _weigh(self, budget: Budget, used: float, now: float) -> bool:
        """True if it is spent. Otherwise its next reading is scheduled."""
        allowed = self.enclosure.limits[budget.field]
        if budget.should_warn(used, allowed):
            self._tell_event(Warned(limit=budget.limit, used=used, budget=allowed))
        if not (is_spent := budget.is_spent(used, allowed)):
            budget.schedule(now, used, allowed)
        return is_spent

    def _recheck_budgets(self) -> None:
        for budget in (self._wall, self._cpu, self._disk):
            budget.due = budget.worth_reading_at = 0
        self._reports.changed(self)

    def _read(self, budget: Budget) -> float | None:
        return self.enclosure.cpu_s() if budget is self._cpu else self._written_bytes()

    def _written_bytes(self) -> int | None:
        """fallocate fills a disk without writing to it. That shows in the files which are open at a sample."""
        written_bytes, members, limits = self.tree.written_bytes(), self.tree.processes, self.enclosure.limits
        if members and members is not self._scanned and "write_bytes" in limits:
            self._scanned = members
            given = {(status.st_dev, status.st_ino) for status in map(os.fstat, self.files.values())}
            pids = [member.live_task for member in members]
            for key, file in open_files.made_since(pids, self.description["started_at"], given).items():
                if not file.is_in_memory:
                    self._allocated[key] = max(file.size_bytes, self._allocated.get(key, 0))
            if "nofile" in limits:
                self.had_every_file_open |= any(procfs.has_files_open(pid, limits["nofile"]) for pid in pids)
        return None if written_bytes is None else max(written_bytes, sum(self._allocated.values()))

    def _passed_if_blocked(self) -> int | None:
        """How much it has written so far, if one of its output pipes is full."""
        writers = self.tree.last_members()[:_MOST_WRITERS] if self.pipes else ()
        return (
            self.tree.passed_bytes() if any(filters.has_full_output(one.pid, self.pipes) for one in writers) else None
        )
