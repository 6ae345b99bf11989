"""A live run: one poll loop over its events, budgets and control requests, until it is time to kill what is left."""

from __future__ import annotations

import select
import time

from governor import errors
from governor._keeper.budgets import NEVER, budgets
from governor._keeper.control import Control
from governor._kernel.tree import kill
from governor._limits import rlimits
from governor._protocol.wire import Channel
from governor._values.limits import checked_changes, in_force
from governor._verdict.evidence import UNKNOWN_USAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    from governor._keeper.budgets import Budget
    from governor._keeper.link import Link
    from governor._keeper.plan import Plan
    from governor._limits.base import Backend, Enclosure
    from governor._state.live import Description
    from governor._values.limits import Limits
    from governor._verdict.evidence import Evidence
else:
    import _signal as signal

_REST_AFTER_S = 0.25
_GRACE_LOOK_S = 0.02  # under bwrap, no signal tells us that the last process has gone
_REPEAT_EVENT_S = 1.0  # a fork bomb hits its limit thousands of times a second
_LONGEST_POLL_S = 86400


class Watch:
    def __init__(
        self,
        link: Link,
        plan: Plan,
        enclosure: Enclosure,
        evidence: Evidence,
        description: Description,
        swap_bytes: int | None,
    ) -> None:
        self._link = link
        self._plan = plan
        self._enclosure = enclosure
        self._tree = enclosure.tree
        self._evidence = evidence
        self._limits = evidence.limits
        self._description = description
        self.wants_events = False
        self.awaits_output_count = False
        self.main_has_ended = False
        self.is_cleared_away = False  # there is no tree or cgroup left to act on
        self.main_pid = (plan.sandbox and plan.sandbox.main_pid) or self._tree.root
        self.control = Control(evidence.run_id)
        self._swap_bytes = swap_bytes  # it is among the limits only while there is one on memory
        self._started_at = (plan.sandbox and plan.sandbox.released_at) or plan.child.released_at
        self._clock_stopped_at: float | None = None
        self._kill_at = NEVER
        self._told_of_pids_at = -NEVER
        self._budgets = budgets(enclosure.cpu_s, self._written_bytes, self.elapsed_s)

    def until_over(self, backend: Backend) -> None:
        link, enclosure, sandbox = self._link, self._enclosure, self._plan.sandbox
        for budget in self._budgets:
            if budget.field in self._limits:
                budget.schedule(self._started_at, 0, self._limits[budget.field])
        own_events = enclosure.events()
        main_ended_fd = sandbox and sandbox.main_ended_fd
        self._schedule_look(self._started_at)
        rest_at = self._started_at + _REST_AFTER_S
        if sandbox:
            self._notice_end()
        self.read_inbox()
        while not self._is_over():
            poller = link.poller()
            for fd, mask in own_events.items():
                poller.register(fd, mask)
            for fd in self.control.connections:
                poller.register(fd, select.POLLIN)
            if main_ended_fd and not self.main_has_ended:
                poller.register(main_ended_fd, select.POLLIN)
            longest_s = _GRACE_LOOK_S if self.main_has_ended else _LONGEST_POLL_S
            due = min(self._kill_at, rest_at, time.monotonic() + longest_s, *[budget.due for budget in self._budgets])
            must_look = False
            for fd, _ in self._doze(poller, due):
                if fd in own_events:
                    must_look = True
                elif fd in self.control.connections:
                    self.control.serve(fd, self._obey)
                elif fd != main_ended_fd and (connection := link.attend(fd)):
                    self.control.add(connection)
            self._notice_end()
            self.read_inbox()
            if self.main_has_ended and self._kill_at == NEVER:
                break
            now = time.monotonic()
            if must_look or now >= self._look_at:
                self._look(now)
            for budget in self._budgets:
                if now >= budget.due:
                    self._check(budget, now)
            if now >= rest_at:
                rest_at = NEVER
                backend.rest()
        self._stop_clock(True)

    def elapsed_s(self) -> float:
        """Running time: it stands still during a pause, and once the main process has ended."""
        return (self._clock_stopped_at or time.monotonic()) - self._started_at

    def usage(self) -> dict[str, Any]:
        return UNKNOWN_USAGE | self._enclosure.usage() | {"write_bytes": self._written_bytes()}

    def note_hit(self, limit: str, owner: str = "agent", count: int = 1) -> None:
        at_s = self.elapsed_s()
        if self._evidence.add_hit(limit, owner, count, at_s) and self.wants_events:
            if limit == "pids":
                if at_s < self._told_of_pids_at + _REPEAT_EVENT_S:
                    return
                self._told_of_pids_at = at_s
            if self._link.channel.backlog_bytes < 1 << 16:
                self._link.tell(("hit", limit, owner, *self._evidence.hits[limit, owner]))

    def note_spent_budgets(self, usage: dict[str, Any]) -> None:
        """At the end, for what ran out between two looks."""
        for budget, used in zip(self._budgets, (usage["cpu_s"], usage["write_bytes"]), strict=False):
            if used is not None and budget.field in self._limits and self._weigh(budget, used):
                self.note_hit(budget.limit)

    def read_inbox(self) -> None:
        link = self._link
        while link.inbox:
            verb, run_id, argument = link.inbox.pop(0)
            if verb == "connect":
                self.control.add(Channel.adopt(link.channel.take_fds(1)[0]))
            elif run_id == self._evidence.run_id and (verb == "output" or not self.is_cleared_away):
                self._obey(verb, argument)
        if not link.has_caller and not self.is_cleared_away:
            self._cancel("its caller, which gave up on it or died", grace_s=0)

    def _doze(self, poller: select.poll, due: float) -> list[tuple[int, int]]:
        """Until an event, `due`, or a look that is worth taking. A crowd of sleeping agents spends its time here."""
        now = time.monotonic()
        while not (fired := poller.poll(max(0, min(due, self._look_at) - now) * 1000)):
            if (now := time.monotonic()) >= due or not self._enclosure.can_skip_look():
                break
            self._schedule_look(now)
        return fired

    def _is_over(self) -> bool:
        if self._kill_at == NEVER:
            return self.main_has_ended
        # The grace is the whole tree's: a shell dies of SIGTERM at once, while its children still clean up.
        return time.monotonic() >= self._kill_at or (self.main_has_ended and not self._tree.agent_members())

    def _notice_end(self) -> None:
        self._tree.reap()
        sandbox = self._plan.sandbox
        if self._tree.root_status is not None or (sandbox and sandbox.has_main_ended()):
            self.main_has_ended = True
            self._stop_clock(True)

    def _stop_clock(self, stopped: bool) -> None:
        if stopped:
            self._clock_stopped_at = self._clock_stopped_at or time.monotonic()
        elif self._clock_stopped_at and not self.main_has_ended:
            self._started_at += time.monotonic() - self._clock_stopped_at
            self._clock_stopped_at = None
            self._recheck_budgets()

    def _schedule_look(self, now: float) -> None:
        pause_s = self._enclosure.next_look_s
        self._look_at = NEVER if pause_s is None else now + pause_s

    def _look(self, now: float) -> None:
        enclosure, kill_on = self._enclosure, self._evidence.kill_on
        for limit, owner, count in enclosure.hits():
            self.note_hit(limit, owner, count)
            if owner == "agent" and (limit in kill_on or limit in enclosure.always_fatal):
                self._end(limit, grace_s=0)
            elif limit == "memory" and limit in kill_on:
                self._end("crowded_out", grace_s=0)
        self._stop_clock(enclosure.is_frozen())  # `systemctl freeze` is a pause too
        if (interruption := enclosure.interruption()) == "lost":
            self._end("lost", grace_s=0)
        elif interruption:
            self._cancel("systemd", self._limits["grace_seconds"], send_sigterm=False)
        self._schedule_look(now)

    def _check(self, budget: Budget, now: float) -> None:
        budget.due = NEVER
        # In the grace, what the main process left behind can still compute and write.
        stands_still = self._clock_stopped_at and (budget.limit == "wall_time" or not self.main_has_ended)
        if budget.field not in self._limits or stands_still or (used := budget.read()) is None:
            return
        if not self._weigh(budget, used):
            budget.schedule(now, used, self._limits[budget.field])
            return
        if budget.limit == "wall_time":
            self._evidence.starved_s = self._enclosure.starved_s(used)
            self._look(now)  # an OOM kill that the kernel has yet to announce came first
            self._notice_end()
            if self.main_has_ended:
                return  # it made it, just
            self._evidence.stopped_for = self._evidence.stopped_for or "wall_time"
        self.note_hit(budget.limit)
        self._end(budget.limit, self._limits["grace_seconds"] if budget.limit == "wall_time" else 0)

    def _weigh(self, budget: Budget, used: float) -> bool:
        allowed = self._limits[budget.field]
        if budget.should_warn(used, allowed) and self.wants_events:
            self._link.tell(("warning", budget.limit, used, allowed))
        return budget.is_spent(used, allowed)

    def _recheck_budgets(self) -> None:
        for budget in self._budgets:
            budget.due = 0

    def _written_bytes(self) -> int | None:
        if self._plan.sandbox and (full := self._plan.sandbox.full_tmpfs()):
            self._evidence.full_tmpfs = full
            self.note_hit("disk")
        return self._tree.written_bytes()

    def _end(self, outcome: str, grace_s: float, send_sigterm: bool = True) -> None:
        """The first reason stands, and a later one can only hurry the kill."""
        self._notice_end()
        if self._evidence.stopped_for is None and not self.main_has_ended:
            self._evidence.stopped_for = outcome
        if grace_s and self._kill_at == NEVER:
            self._enclosure.freeze(False)
            if send_sigterm:
                self._tree.signal(signal.SIGTERM, signal.SIGCONT)  # a stopped process can't act on the first
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    def _cancel(self, who: str, grace_s: float, send_sigterm: bool = True) -> None:
        if self._evidence.stopped_for is None:
            self._evidence.stopped_by = who
        if not self.main_has_ended or self._kill_at != NEVER or not send_sigterm:
            self._end("cancelled", grace_s, send_sigterm)

    def _obey(self, verb: str, argument: Any) -> Any:
        if verb == "status":
            return self._status()
        if verb in ("terminate", "kill"):
            self._cancel(argument or "the caller", self._limits["grace_seconds"] if verb == "terminate" else 0)
        elif verb == "signal":
            self._notice_end()
            if not self.main_has_ended:
                self._evidence.signals_sent = tuple({*self._evidence.signals_sent, argument})
                kill(self.main_pid, argument)
        elif verb == "output":
            self._note_output(*argument)
        elif self._kill_at != NEVER:
            raise ProcessLookupError(3, f"Run {self._evidence.run_id} is ending")
        elif verb == "resume" and (folder := self._enclosure.frozen_from_above()):
            raise errors.SandboxNotAvailable(f"{folder} was frozen from outside. Thaw that, as with `systemctl thaw`.")
        elif verb in ("pause", "resume"):
            self._enclosure.freeze(verb == "pause")
            self._stop_clock(self._enclosure.is_frozen() if verb == "pause" else False)
        elif verb == "update":
            self._update(checked_changes(argument))
        else:
            raise errors.SandboxNotAvailable(f"This run's keeper is of a release that doesn't know {verb!r}.")
        return None

    def _note_output(self, dropped: tuple[int, int], is_final: bool) -> None:
        self._evidence.dropped = dropped
        self.awaits_output_count = not is_final
        if any(dropped):
            self.note_hit("output", count=sum(map(bool, dropped)))
            if "output" in self._evidence.kill_on:
                self._end("output", grace_s=0)

    def _update(self, changes: Limits) -> None:
        self._enclosure.refresh_limits()
        wanted = {"swap_bytes": self._swap_bytes} | self._limits | changes
        limits = in_force(wanted)
        if "write_bytes" in changes and "write_bytes" in limits and self._tree.written_bytes() is None:
            raise errors.SandboxNotAvailable("write_bytes needs /proc/PID/io, which this host lacks.")
        self._enclosure.change(limits)
        before = dict(self._limits)
        self._limits.clear()
        self._limits.update(limits)
        self._swap_bytes = wanted["swap_bytes"]
        self._plan.note_watched(limits)
        if "cpu_seconds" in changes:
            pids = [member.pid for member in self._tree.members()]
            rlimits.apply_to(pids, rlimits.cpu_backstop(changes["cpu_seconds"]))
        self._link.post.publish(self._description)
        self._recheck_budgets()
        self._look(time.monotonic())
        for limit, name in (("memory", "memory_bytes"), ("pids", "nproc")):
            if self._evidence.own(limit) and limits.get(name, NEVER) > before.get(name, NEVER):
                self._evidence.raised_from.setdefault(limit, before[name])

    def _status(self) -> dict[str, Any]:
        self._enclosure.refresh_limits()
        memory_bytes, tasks = self._enclosure.current()
        return self._description | {
            "state": "ending" if self._kill_at != NEVER else "paused" if self._clock_stopped_at else "running",
            "pid": self.main_pid,
            "duration_s": self.elapsed_s(),
            "enforced": self._enclosure.enforced | self._plan.enforced,
            "usage": self.usage(),
            "hits": self._evidence.listed_hits(),
            "memory_bytes": memory_bytes,
            "tasks": tasks,
        }
