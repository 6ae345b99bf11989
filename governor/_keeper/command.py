"""A live command: its clock, budgets and hits, and the requests about it, until it is time to kill what is left."""

from __future__ import annotations

import os
import time

from governor import errors
from governor._keeper.budgets import budgets
from governor._keeper.plan import CANNOT_COUNT_WRITES
from governor._kernel import open_files
from governor._kernel.procfs import has_files_open
from governor._kernel.tree import kill
from governor._kernel.waiting import NEVER, until
from governor._limits import rlimits
from governor._limits.base import KILL_WAIT_S
from governor._protocol.messages import Hit, Pause, Resume, Signal, Stop, Warned
from governor._values.limits import checked_changes, in_force
from governor._verdict.evidence import UNKNOWN_USAGE, Hits

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any, Protocol

    from governor._isolation.base import Isolation
    from governor._keeper.budgets import Budget
    from governor._keeper.crowding import ContainerWatch
    from governor._keeper.git_watch import GitWatch
    from governor._keeper.loop import Loop
    from governor._keeper.network import Network
    from governor._keeper.peers import Peer
    from governor._keeper.plan import Plan
    from governor._keeper.site import Site
    from governor._keeper.stops import Stops
    from governor._kernel.tree import Tree
    from governor._kernel.waiting import Steps
    from governor._limits.base import Enclosure
    from governor._protocol.messages import Control, OutputSeen
    from governor._protocol.specs import BoxSpec, CommandSpec
    from governor._state.live import Description
    from governor._state.pools import Membership
    from governor._values.limits import Limits
    from governor._verdict.evidence import Crowding

    class Place(Protocol):
        """What a command needs of its box."""

        spec: BoxSpec
        site: Site
        loop: Loop
        isolation: Isolation
        git: GitWatch
        enclosure: Enclosure
        network: Network | None
        container: ContainerWatch
        stops: Stops
        membership: Membership | None
        is_paused: bool

        def publish(self) -> None: ...
        def interruption(self, final: bool) -> Steps[tuple[str, str] | None]: ...

else:
    import _signal as signal

_GRACE_LOOK_S = 0.02  # In a PID namespace, no signal tells us that the last process has gone.
KILL_AGAIN_S = 0.02
OUT_OF_REACH_S = 1
_REPEAT_EVENT_S = 1.0  # A fork bomb hits its limit thousands of times a second.
_MOST_BACKLOG_BYTES = 1 << 16


class Command:
    """`one_off` and `member` each start one in their own way, and `judgment` reads it at the end."""

    plan: Plan
    enclosure: Enclosure
    tree: Tree

    def __init__(self, box: Place, spec: CommandSpec, peer: Peer, description: Description) -> None:
        self.box = box
        self.spec = spec
        self.peer = peer
        self.description = description
        self.limits: Limits = description["limits"]  # Kept as they are in force.
        self.kill_on = box.spec.policy.kill_on
        self.folder = "/"
        self.files: dict[int, int] = {}  # Its streams that are regular files, by number.
        self.is_live = False  # It has started, and there is still a tree to act on.
        self.main_pid = 0
        self.main_has_ended = False
        self.must_look = False  # The kernel has news of it.
        self.hits = Hits()
        self.stopped_for: str | None = None
        self.stopped_by = "the caller"
        self.signals_sent: tuple[int, ...] = ()
        self.starved_s: float | None = None
        self.full_tmpfs: tuple[str, int] | None = None
        self.denied: dict[tuple[str, int], int] = {}  # How often the proxy refused each host and port.
        self.container_times: list[int] = []  # How often the container's limits had been enforced at its start.
        self.crowding: Crowding | None = None  # Set if it was ended to save its container.
        self.survivors = 0
        self.had_every_file_open = False  # One of its processes was seen at `nofile`.
        self.dropped = (0, 0)
        self.output_tail: bytes | None = None
        self.awaits_output_count = spec.streams.is_near_limit
        self._swap_bytes = box.spec.policy.swap_bytes  # It is among the limits only while there is one on memory.
        self._started_at = 0.0
        self._clock_stopped_at: float | None = None
        self._kill_at = self._look_at = NEVER
        self._told_of_pids_at = -NEVER
        self._is_steered = False
        self._budgets: list[Budget] = []
        self._scanned: object = None
        self._allocated: dict[tuple[int, int], int] = {}
        self._looked_at = self._weighed_at = 0.0

    @property
    def is_ending(self) -> bool:
        return self._kill_at != NEVER

    @property
    def is_being_killed(self) -> bool:
        return self._kill_at <= time.monotonic()

    def begin(self, main_pid: int, released_at: float) -> None:
        self.main_pid, self._started_at, self.is_live = main_pid, released_at, True
        self._budgets = budgets(self.enclosure.cpu_s, self.written_bytes, self.elapsed_s)
        for budget in self._budgets:
            if budget.field in self.limits:
                budget.schedule(released_at, 0, self.limits[budget.field])
        self._schedule_look(released_at)

    def watch(self) -> Steps[None]:
        """Until the main process has ended by itself, or the time for the kill has come."""
        while True:
            self.notice_end()
            if not self.peer.is_there:
                self.cancel("its caller, which gave up on it or died", has_grace=False)
            if self.main_has_ended and not self.is_ending:
                # If systemd is stopping the unit, what is left of the tree is due its grace.
                yield from until(lambda: not self.box.enclosure.is_asking)
                if not self.is_ending:
                    break
            now = time.monotonic()
            due = self.keep_up(now)
            # The grace is the whole tree's: a shell dies of SIGTERM at once, while its children still clean up.
            if time.monotonic() >= self._kill_at or (self.main_has_ended and not self.tree.agent_members()):
                break
            yield min(due, self._kill_at, now + _GRACE_LOOK_S if self.main_has_ended else NEVER)
        self.stop_clock(True)

    def keep_up(self, now: float) -> float:
        """Take the looks and check the budgets that are due. Returns when the next deadline is."""
        if self.must_look or now >= self._look_at:
            if self.must_look or not self.enclosure.can_skip_look():
                self.look()
            self._schedule_look(now)
            self._looked_at = now
        if self._look_at != NEVER:
            self.box.loop.sample_by(self._look_at, self._looked_at)
        due = NEVER
        for budget in self._budgets:
            if now >= budget.due:
                self._check(budget, now)
                self._weighed_at = now if budget.limit == "disk" else self._weighed_at
            if budget.limit != "disk":
                due = min(due, budget.due)
            elif budget.due != NEVER:
                self.box.loop.sample_by(budget.due, self._weighed_at)
        return due

    def kill_all(self) -> Steps[None]:
        tree, began = self.tree, time.monotonic()
        self.enclosure.kill()
        while not (yield from until(tree.is_empty, KILL_AGAIN_S)):
            waited_s = time.monotonic() - began
            in_reach = tree.kill(thorough=waited_s > 0.2)  # It also finds one that wrote itself out of its cgroup.
            if waited_s > (KILL_WAIT_S if in_reach else OUT_OF_REACH_S):
                self.survivors = len(tree.agent_members())
                if self.survivors or waited_s > KILL_WAIT_S:
                    return

    def until_unsteered(self) -> Steps[None]:
        """A change that is under way must end before the evidence is read, or before the next change."""
        while self._is_steered:
            yield NEVER

    def elapsed_s(self) -> float:
        """Running time: it stands still during a pause, and once the main process has ended."""
        return (self._clock_stopped_at or time.monotonic()) - self._started_at

    def usage(self) -> dict[str, Any]:
        return UNKNOWN_USAGE | self.enclosure.usage() | {"write_bytes": self.written_bytes()}

    def enforced(self) -> dict[str, str]:
        return self.box.enclosure.enforced | self.enclosure.enforced | self.box.isolation.enforced | self.plan.enforced

    def written_bytes(self) -> int | None:
        written_bytes = self.tree.written_bytes()
        if full := self._newly_full_tmpfs():
            self.full_tmpfs = full
            self.note_hit("disk")
        return None if written_bytes is None else max(written_bytes, self._allocated_bytes())

    def note_hit(self, limit: str, owner: str = "agent", count: int = 1) -> bool:
        """Note a limit's count so far. True if that is news."""
        at_s, before = self.elapsed_s(), self.hits
        self.hits = before.with_count(limit, owner, count, at_s)
        if self.hits is before:
            return False
        is_repeat = limit == "pids" and at_s < self._told_of_pids_at + _REPEAT_EVENT_S
        if not is_repeat and (touch := self.hits.find(limit, owner)):
            self._told_of_pids_at = at_s if limit == "pids" else self._told_of_pids_at
            self._tell_event(Hit(limit, owner, touch.count, touch.at_s))
        return True

    def note_spent_budgets(self, usage: dict[str, Any]) -> None:
        """At the end, for what ran out between two looks."""
        for budget, used in zip(self._budgets, (usage["cpu_s"], usage["write_bytes"]), strict=False):
            if used is not None and budget.field in self.limits and self._weigh(budget, used):
                self.note_hit(budget.limit)

    def notice_end(self) -> None:
        self.tree.reap()
        if not self.main_has_ended and self._has_main_ended():
            self.main_has_ended = True
            self.stop_clock(True)

    def stop_clock(self, stopped: bool) -> None:
        if stopped:
            self._clock_stopped_at = self._clock_stopped_at or time.monotonic()
        elif self._clock_stopped_at and not self.main_has_ended:
            self._started_at += time.monotonic() - self._clock_stopped_at
            self._clock_stopped_at = None
            self._recheck_budgets()

    def look(self) -> None:
        self.must_look = False
        for limit, owner, count in self.enclosure.hits():
            self.take_hit(limit, owner, count)
        self.stop_clock(self.box.is_paused or self.enclosure.is_frozen())  # `systemctl freeze` is a pause too.

    def take_hit(self, limit: str, owner: str, count: int) -> None:
        """Note a hit on memory or tasks, and end the run if that follows."""
        self.note_hit(limit, owner, count)
        if owner == "agent" and (limit in self.kill_on or limit in self.enclosure.always_fatal):
            self.end(limit, grace_s=0)
        elif limit == "memory" and limit in self.kill_on:
            self.end("memory" if owner == "sandbox" else "crowded_out", grace_s=0)

    def end(self, outcome: str, grace_s: float, send_sigterm: bool = True) -> None:
        """The first reason stands, and a later one can only hurry the kill."""
        self.notice_end()
        if self.stopped_for is None and not self.main_has_ended:
            self.stopped_for = outcome
        if grace_s and not self.is_ending:
            self.enclosure.thaw()
            if send_sigterm:
                self.tree.signal(signal.SIGTERM, signal.SIGCONT)  # A stopped process can't act on the first.
        kill_at = time.monotonic() + grace_s
        if kill_at < self._kill_at:
            self._kill_at = kill_at
            self.box.loop.stir()

    def give_way(self, crowding: Crowding) -> None:
        """Its container is nearly full."""
        self.crowding = crowding
        self.end("crowded_out", grace_s=0)
        self.enclosure.kill()  # Now, and not at its next step, since it may be growing by megabytes a millisecond.
        self.note_hit(crowding.limit, "host")

    def cancel(self, who: str, has_grace: bool) -> None:
        if self.stopped_for is None:
            self.stopped_by = who
        if not self.main_has_ended or self.is_ending:
            self.end("cancelled", self.limits["grace_seconds"] if has_grace else 0)

    def interrupt(self, outcome: str, who: str) -> None:
        """Something outside Governor has ended the box. If that was systemd, it has sent the SIGTERM itself."""
        if self.is_live:
            self.look()  # An OOM kill comes first, since it can be what took a helper.
            self.stopped_by = self.stopped_by if self.stopped_for else who
            self.end(outcome, self.limits["grace_seconds"] if outcome == "cancelled" else 0, send_sigterm=False)

    def hear(self, message: Stop | Signal | OutputSeen) -> None:
        if isinstance(message, Stop):
            if self.is_live:
                self.cancel(message.who or "the caller", message.has_grace)
        elif isinstance(message, Signal):
            if self.is_live:
                self.notice_end()
            if self.is_live and not self.main_has_ended:
                self.signals_sent = tuple({*self.signals_sent, message.number})
                kill(self.main_pid, message.number)
        else:
            self.dropped, self.output_tail = message.dropped, message.tail
            self.awaits_output_count = not message.is_final
            if any(message.dropped):
                self.note_hit("output", count=sum(map(bool, message.dropped)))
                if "output" in self.kill_on and self.is_live:
                    self.end("output", grace_s=0)

    def status(self) -> dict[str, Any]:
        self.enclosure.refresh_limits()
        memory_bytes, tasks = self.enclosure.current()
        return self.description | {
            "state": "ending" if self.is_ending else "paused" if self._clock_stopped_at else "running",
            "pid": self.main_pid,
            "duration_s": self.elapsed_s(),
            "enforced": self.enforced(),
            "usage": self.usage(),
            "hits": self.hits.listed(),
            "memory_bytes": memory_bytes,
            "tasks": tasks,
        }

    def steer(self, request: Control) -> Steps[None]:
        """Pause it, resume it or change its limits."""
        yield from self.until_unsteered()
        if self.is_ending or not self.is_live:
            raise ProcessLookupError(3, f"Run {self.spec.run_id} is ending")
        self._is_steered = True
        try:
            if isinstance(request, Pause):
                yield from self.enclosure.freeze()
                self.stop_clock(self.enclosure.is_frozen())
            elif isinstance(request, Resume):
                self._resume()
            else:
                yield from self._update(checked_changes(request.argument))
        finally:
            self._is_steered = False
            self.box.loop.stir()

    def _allocated_bytes(self) -> int:
        """fallocate fills a disk without writing to it. It shows in the files that are open at a sample."""
        members = self.tree.members_as_seen()
        if members and members is not self._scanned and "write_bytes" in self.limits:
            self._scanned = members
            given = {(status.st_dev, status.st_ino) for status in map(os.fstat, self.files.values())}
            pids = [member.live_task for member in members if member.pid not in self.tree.helpers]
            for key, file in open_files.made_since(pids, self.description["started_at"], given).items():
                if not file.is_in_memory:
                    self._allocated[key] = max(file.size_bytes, self._allocated.get(key, 0))
        return sum(self._allocated.values())

    def _has_main_ended(self) -> bool:
        return self.tree.root_status is not None

    def _newly_full_tmpfs(self) -> tuple[str, int] | None:
        return self.box.isolation.full_tmpfs()

    def _enclose_anew(self, limits: Limits, changes: Limits) -> Steps[None]:
        return self.enclosure.change(limits)

    def _tell_event(self, event: Hit | Warned) -> None:
        if self.spec.wants_events and self.peer.connection.backlog_bytes < _MOST_BACKLOG_BYTES:
            self.peer.tell(event)

    def _schedule_look(self, now: float) -> None:
        pause_s = self.enclosure.next_look_s
        self._look_at = NEVER if pause_s is None else now + pause_s

    def _check(self, budget: Budget, now: float) -> None:
        budget.due = NEVER
        # In the grace, what the main process left behind can still compute and write.
        stands_still = self._clock_stopped_at and (budget.limit == "wall_time" or not self.main_has_ended)
        if budget.field not in self.limits or stands_still or (used := budget.read()) is None:
            return
        if budget.limit == "disk":
            self._count_open_files()
        if not self._weigh(budget, used):
            budget.schedule(now, used, self.limits[budget.field])
            return
        if budget.limit == "wall_time":
            self.starved_s = self.enclosure.starved_s(used)
            self.look()  # An OOM kill that the kernel has yet to announce came first.
            self.notice_end()
            if self.main_has_ended:  # It made it, just.
                self.box.loop.stir()
                return
            self.stopped_for = self.stopped_for or "wall_time"
        self.note_hit(budget.limit)
        self.end(budget.limit, self.limits["grace_seconds"] if budget.limit == "wall_time" else 0)

    def _count_open_files(self) -> None:
        """Only just after a sample, which has listed the processes anyway."""
        if "nofile" in self.limits and not self.had_every_file_open:
            members = self.tree.last_members()
            self.had_every_file_open = any(has_files_open(member.pid, self.limits["nofile"]) for member in members)

    def _weigh(self, budget: Budget, used: float) -> bool:
        allowed = self.limits[budget.field]
        if budget.should_warn(used, allowed):
            self._tell_event(Warned(budget.limit, used, allowed))
        return budget.is_spent(used, allowed)

    def _recheck_budgets(self) -> None:
        self.box.loop.stir()
        for budget in self._budgets:
            budget.due = 0

    def _resume(self) -> None:
        if self.box.is_paused:
            raise errors.SandboxNotAvailable(f"Its whole sandbox is paused. Resume that: {self.box.spec.id}.")
        check_thawable(self.enclosure)
        self.enclosure.thaw()
        self.stop_clock(False)

    def _update(self, changes: Limits) -> Steps[None]:
        self.enclosure.refresh_limits()
        wanted = {"swap_bytes": self._swap_bytes} | self.limits | changes
        limits = in_force(wanted)
        if "write_bytes" in changes and "write_bytes" in limits and self.tree.written_bytes() is None:
            raise errors.SandboxNotAvailable(CANNOT_COUNT_WRITES)
        yield from self._enclose_anew(limits, changes)
        before = dict(self.limits)
        self.limits.clear()
        self.limits.update(limits)
        self._swap_bytes = wanted["swap_bytes"]
        self.plan.note_watched(limits)
        if "cpu_seconds" in changes:
            pids = [member.pid for member in self.tree.members()]
            rlimits.apply_to(pids, rlimits.cpu_backstop(changes["cpu_seconds"]))
        self.box.publish()
        self._recheck_budgets()
        self.look()
        self._schedule_look(time.monotonic())
        for limit, name in (("memory", "memory_bytes"), ("pids", "nproc")):
            if limits.get(name, NEVER) > before.get(name, NEVER):
                self.hits = self.hits.with_raise(limit, before[name])


def check_thawable(enclosure: Enclosure) -> None:
    if folder := enclosure.frozen_from_above():
        raise errors.SandboxNotAvailable(f"{folder} was frozen from outside. Thaw that, as with `systemctl thaw`.")
