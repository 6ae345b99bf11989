"""A lasting box: a sandbox, which runs many commands from `Open` until it is closed, left idle or lost."""

from __future__ import annotations

import time
from typing import Any

from governor._keeper.box.base import Box, check_thawable
from governor._keeper.box.listing import SandboxFigures
from governor._keeper.box.pausing import SandboxPause
from governor._keeper.box.shared import SharedBox
from governor._keeper.command.command import Command
from governor._keeper.command.plan import CommandPlan, plan_command, watched
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import LOST
from governor._limits.base import Backend
from governor._linux.waiting import NEVER, Steps
from governor._policy.limits import Limits, with_changes
from governor._policy.quantities import format_time
from governor._protocol.messages import Control, Gone
from governor._protocol.specs import BoxSpec
from governor._state import journal
from governor._verdict.evidence import listed_denials


class LastingBox(SharedBox):
    # `_open` sets these.
    _plan: CommandPlan  # This is the plan of a command that changes no limit.
    _pause: SandboxPause
    _figures: SandboxFigures

    def __init__(self, spec: BoxSpec, site: Site) -> None:
        super().__init__(spec, site, None)
        self._opened_at = time.monotonic()

    def carry_out(self, backend: Backend | Exception) -> Gone:
        """This raises one of EXPECTED only if the sandbox never opened."""
        facilities = self.facilities
        try:
            self._open(backend)
        except Exception as error:
            error = facilities.give_up(error)
            self._vacate()
            raise error from None
        warnings = {**self._plan.warnings, **facilities.warnings()}
        self.site.peers.caller.tell(self._opened()._replace(unenforced=warnings, fallback=facilities.fallback()))
        self.loop.add(self._ceilings.watch())
        last_words = self._run(self._follow())
        self._discarder.close()
        self._record()
        self._opener.close()
        facilities.remove()
        gone = Gone(why=self._why_gone, warnings=last_words + facilities.view.last_words)
        self._tell_callers(gone)
        self._vacate()
        return gone

    def _open(self, backend: Backend | Exception) -> None:
        facilities = self.facilities
        strays = facilities.census.unclaimed
        self._plan = plan_command(with_changes(self.spec.policy._asdict(), {}), self.spec.rlimits, strays.mark)
        facilities.lay_out(backend, self._plan)
        spawner, shell = facilities.open_with_spawner(self._plan.rlimits, [], has_tty=False)
        self._equip()
        self._admit_callers(spawner, shell)
        enclosure = facilities.enclosure
        self._pause = SandboxPause(enclosure, self.roster, spawner, self._files, idle_since=self._opened_at)
        self._figures = SandboxFigures(enclosure, self.roster)

    def _record(self) -> None:
        """Record the whole sandbox, since its commands' records leave out what their background processes used."""
        peak_bytes = self.facilities.enclosure.usage()["memory_peak_bytes"]
        figures = {
            "duration_s": time.monotonic() - self._opened_at,
            "memory_peak_bytes": peak_bytes,
            "memory_usual_bytes": self._levels.usual_bytes,
        }
        if peak_bytes:
            self.site.history.append(journal.sandbox_record(self.listing.description, figures))

    def _follow(self) -> Steps[tuple[str, ...]]:
        """Wait until the sandbox has ended and its commands have gone. Return the last notes on its repositories."""
        roster = self.roster
        idle_s = self.spec.idle_seconds or NEVER
        while not self._ending:
            is_in_use = roster.asked_for or self._with_a_file or self._pause.is_on or self._files.is_busy
            idle_at = NEVER if is_in_use else self._pause.idle_since + idle_s
            if not self.site.peers.caller.is_there:
                self._end("the end of its sandbox's maker", False, "the process that made it has ended")
            elif time.monotonic() < idle_at:
                yield idle_at
            elif self.facilities.enclosure.is_frozen():  # It was paused from outside, as by `systemctl freeze`.
                self._pause.note_use()
            else:
                self._end("the end of its sandbox", True, f"it was idle for {format_time(idle_s)}")
        yield from self._until_callers_are_served()
        return (yield from self.facilities.git.check(is_last=True))

    def _is_paused(self) -> bool:
        return self._pause.is_on

    def _while_frozen(self, work: Steps[Any]) -> Steps[Any]:
        return self._pause.during(work)

    def _note_use(self) -> None:
        self._pause.note_use()

    def _note_removal(self, command: Command) -> None:
        self._figures.add_past(command)

    # The end of the whole sandbox.

    def _has_runs(self) -> bool:
        return bool(self.roster.asked_for)

    def _end(self, who: str, has_grace: bool, why: str, outcome: str = "cancelled") -> None:
        if not self._why_gone:
            self._why_gone = f"The sandbox {self.spec.id} has ended: {why}. Open another."
        self._pause.end()
        self._cancel_parts(who, has_grace, outcome)

    def _give_up_on_files(self, error: Exception) -> None:
        self._end("a failure in its sandbox", False, f"its files could not be put in place ({error})", "lost")

    def _interrupt(self, outcome: str, who: str) -> None:
        is_lost = outcome == "lost"
        self._end(who, not is_lost, LOST if is_lost else f"it was stopped by {who}", outcome)

    def _stir(self) -> None:
        super()._stir()
        self._ceilings.look()

    # Requests about the whole sandbox.

    def _stop(self, run_id: str, who: str, has_grace: bool) -> None:
        if run_id != self.spec.id:
            super()._stop(run_id, who, has_grace)
        elif who == "the caller":
            self._end("the closing of its sandbox", has_grace, "it was closed")
        else:
            self._end(who, has_grace, f"it was stopped by {who}")

    def _status(self, run_id: str) -> dict[str, Any]:
        if run_id != self.spec.id:
            return super()._status(run_id)
        enclosure = self.facilities.enclosure
        borrower = self.facilities.borrower
        if run_id not in self._steered:
            self._follow_limits(refresh=True)
        statuses = [Box._status(self, one.spec.run_id) for one in self.roster.commands.values() if one.is_live]
        held_for_s = borrower.held_for_s if borrower else None
        return {
            **self.listing.description,
            **(borrower.status() if borrower else {}),
            **self._figures.read(statuses, held_s=borrower.held_s if borrower else 0.0),
            **self.facilities.network.status(),
            "denied": listed_denials(self.roster.refusals.counts),
            "state": self._shown_state(is_held=held_for_s is not None),
            "held_for_s": held_for_s,
            "duration_s": time.monotonic() - self._opened_at,
            "idle_s": None if self.roster.asked_for else self._pause.idle_s(),
            "enforced": {
                **enclosure.enforced,
                **self.facilities.enforced,
                **watched(enclosure.limits),
                **self._plan.enforced,
            },
        }

    def _shown_state(self, is_held: bool) -> str:
        if self._ending:
            return "ending"
        if self._pause.is_on or self.facilities.enclosure.is_frozen():
            return "paused"
        return "held" if is_held else "running"

    def _steer(self, request: Control) -> Steps[object]:
        if request.run_id != self.spec.id:
            return (yield from super()._steer(request))
        self._check_open()
        if request.action == "set_secret":
            yield from self.facilities.network.set_secret(*request.argument)
        elif request.action == "pause":
            yield from self._pause.begin()
        elif request.action == "resume":
            check_thawable(self.facilities.enclosure)
            self._pause.end()
        else:
            yield from self._update(request.argument, self._change_limits)
        return None

    def _change_limits(self, changes: Limits) -> Steps[None]:
        """New ceilings hold at once. New budgets are for the commands that start from now on."""
        self._follow_limits(refresh=True)
        yield from self.facilities.change_limits(with_changes(self.facilities.enclosure.limits, changes))
        self._follow_limits(refresh=False)

    def _follow_limits(self, refresh: bool) -> None:
        """Pass a change to the ceilings on to the commands. `refresh` first looks for one made from outside."""
        enclosure = self.facilities.enclosure
        if refresh:
            enclosure.refresh_limits()
        limits = enclosure.limits_in_force()
        if limits == self.listing.description["limits"]:
            return
        self.listing.description["limits"] = limits
        for command in self.roster.commands.values():
            command.description["limits"] = command.limits
            command.enclosure.follow()
            command.tree.invalidate()
            self._sampler.expect(command)
        self._opener.follow_limits()
        self.listing.publish()
