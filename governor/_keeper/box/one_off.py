"""A one-off run: a box with one command, which ends with that command.

While an isolated run lives, callers can start further commands in it, as `governor exec` does. Those are its
**guests**. They share its view and its ceilings, and they end with it.
"""

from __future__ import annotations

import os
from typing import Any

from governor._keeper.box.base import RECORDS_COMMANDS
from governor._keeper.box.shared import SharedBox
from governor._keeper.box.stops import CALLER_GAVE_UP
from governor._keeper.command.command import Command
from governor._keeper.command.freezing import FreezeReason
from governor._keeper.command.plan import plan_command
from governor._keeper.memory.crowding import KILLED
from governor._keeper.memory.sparing import expose_commands
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._limits.base import Backend
from governor._linux import spawn
from governor._linux.waiting import Steps, until
from governor._policy.limits import CGROUP_LIMITS, Limits, with_changes
from governor._protocol.messages import Control, Error, Finished, Gone, Run
from governor._protocol.specs import CommandSpec
from governor._state import journal
from governor._state.live import Description
from governor._text.names import command_line
from governor._verdict.evidence import Evidence
from governor.errors import EXPECTED, SandboxPolicyError

_LEAST_FILE_BYTES = max(journal.history_bytes() // 2, 16 << 20)  # The keeper's own files can grow to this size.


class OneOffBox(SharedBox):
    """`fds` are the command's descriptors, and then its folder's. The box takes out those that it closes."""

    _main: Command  # `_open` sets this. It is the run's own command.

    def __init__(self, request: Run, site: Site, fds: list[int], keepers_swept: int | None) -> None:
        super().__init__(request.box, site, command_line(request.command.argv) if RECORDS_COMMANDS else None)
        self._request = request
        self._fds = fds
        self._keepers_swept = keepers_swept
        self._kills_before: dict[Command, int] = {}  # For each guest, this counts the OOM kills before its start.

    def carry_out(self, backend: Backend | Exception) -> Finished:
        """This raises one of EXPECTED only if the program never ran."""
        facilities = self.facilities
        try:
            command = self._open(backend)
            warnings = self.loop.run(self._launch(command, self._fds))
        except Exception as error:
            if facilities.census.unclaimed.root and not isinstance(error, EXPECTED):
                raise  # The program may be running, so this is for the template to clean up.
            error = facilities.give_up(error)
            self._vacate()
            raise error from None
        command.peer.tell(self._started(command, facilities.warnings() | warnings, facilities.fallback()))
        self._weigh_session(command)
        command.look_for_suspension()
        if self._is_spared(command) and facilities.enclosure.cgroup:
            self.loop.add(expose_commands(command))
        evidence = self._run(self._follow(command))
        facilities.has_survivors = bool(command.findings.survivors)
        if self._admits_callers:
            self._admits_callers = False
            self._discarder.close()
            self._opener.close()
        facilities.remove()
        evidence = evidence._replace(
            snapshot=facilities.view.kept_as, notes=evidence.notes + facilities.view.last_words
        )
        self.loop.add(self._attend())
        finished = self.loop.run(self._conclude(command, evidence))
        self._tell_callers(Gone(self._why_gone))
        self._vacate()
        return finished._replace(keepers_swept=self._keepers_swept)

    def _open(self, backend: Backend | Exception) -> Command:
        facilities = self.facilities
        spec = self._request.command
        kill_on = self.spec.policy.kill_on
        limits = with_changes(self.spec.policy._asdict(), {})
        plan = plan_command(limits, self.spec.rlimits, facilities.census.unclaimed.mark, spec.streams, kill_on)
        facilities.lay_out(backend, plan, spec.streams.has_job_control)
        caller = self.site.peers.caller
        command = Command(spec, caller, self.listing.description, plan, facilities.enclosure, kill_on, self._reports)
        self._main = command
        if facilities.view.plan.isolation == "none":
            self._open_unisolated(command)
        else:
            self._open_with_spawner(command)
        self._equip()
        return command

    def _open_unisolated(self, command: Command) -> None:
        folder_fd = self._fds[-1] if self._request.has_folder_fd else None
        command.folder = "/" if folder_fd is None else f"/proc/self/fd/{folder_fd}"
        if command.spec.streams.has_job_control:  # That takes a parent which can lead the terminal's session.
            self.facilities.view.isolation.folder_fd = folder_fd
            self.facilities.open_with_spawner({}, [], has_tty=True)
            return
        if self._request.may_keep_rlimits and not command.enclosure.needs_fork:
            spawn.keep_rlimits(command.plan.rlimits, _LEAST_FILE_BYTES)
        self.facilities.open_directly(folder_fd)

    def _open_with_spawner(self, command: Command) -> None:
        view = self.facilities.view
        streams = command.spec.streams
        command.folder = view.plan.workdir
        view.plan.check_program(command.spec.argv[0], view.plan.env, command.folder)
        by_number = dict(zip(streams.numbers, self._fds, strict=False))
        files = [fd for number, fd in by_number.items() if number in streams.file_numbers]
        # Under the command's own limit on open files, the spawner might have no room for `pass_fds`.
        rlimits = command.plan.rlimits if max(streams.numbers, default=0) <= 2 else {}
        view.isolation.console_fd = next(filter(os.isatty, by_number.values()), None)
        spawner, shell = self.facilities.open_with_spawner(rlimits, files, has_tty=streams.terminal_number is not None)
        self._admit_callers(spawner, shell)

    def _follow(self, command: Command) -> Steps[Evidence]:
        if not command.peer.is_there:
            command.stop(CALLER_GAVE_UP, has_grace=False)
        yield from until(lambda: command.main_has_ended or command.is_ending)
        self._end_guests()
        evidence, _ = yield from self._inquest.wind_up(command, lambda: self._steered)
        yield from self.facilities.network.catch_up()
        command.note_judged()
        if self._admits_callers:
            yield from self._until_callers_are_served()
        git_notes = yield from self.facilities.git.check(is_last=True)
        return evidence._replace(notes=evidence.notes + git_notes)

    def _note_leaving(self, peer: Peer) -> None:
        if peer is self.site.peers.caller:
            self._main.stop(CALLER_GAVE_UP, has_grace=False)
        super()._note_leaving(peer)

    # Its guests. The run's own command has the box's whole enclosure, so freezing that one freezes them too.

    def _end_guests(self) -> None:
        """The run is over. If it ran out of memory or was lost, then so are its guests."""
        self._why_gone = f"The run {self.spec.id} has ended."
        for guest in self._parts():
            if "memory" in guest.kill_on and self._saw_oom_kill(guest):
                guest.take_hit("memory", self._owner_of_last_kill(), count=1)
        outcome = "lost" if self._main.findings.stopped_for == "lost" else "cancelled"
        self._cancel_parts("the end of the run that it had joined", has_grace=False, outcome=outcome)

    def _is_paused(self) -> bool:
        return not self._ending and (self._main.frozen_for.needs_own_freeze() or self._main.enclosure.is_frozen())

    def _while_frozen(self, work: Steps[Any]) -> Steps[Any]:
        try:
            yield from self._main.freeze(FreezeReason.SNAPSHOT)
            return (yield from work)
        finally:
            self._main.unfreeze(FreezeReason.SNAPSHOT)

    def _check_limits(self, limits: Limits) -> None:
        ceilings = [name for name in CGROUP_LIMITS if limits.get(name) is not None]
        if ceilings:
            raise SandboxPolicyError(
                f"A command that joins a run shares that run's {ceilings[0]}. Change it for the run, {self.spec.id}."
            )

    def _new_command(self, peer: Peer, spec: CommandSpec, description: Description) -> Command:
        guest = super()._new_command(peer, spec, description)
        self._kills_before[guest] = self._kills()
        return guest

    def _give_result(self, command: Command) -> Steps[None]:
        """OOM kills are counted for the whole run. A guest that died of SIGKILL while that count rose was a victim."""
        status = command.tree.root_status
        was_killed = status is not None and os.waitstatus_to_exitcode(status) in KILLED
        if was_killed and not command.findings.stopped_for and self._saw_oom_kill(command):
            command.note_hit("memory", self._owner_of_last_kill())
        return super()._give_result(command)

    def _saw_oom_kill(self, guest: Command) -> bool:
        return self._kills() > self._kills_before[guest]

    def _owner_of_last_kill(self) -> str:
        """To a guest, the run's own limit is that of its sandbox."""
        owner = dict(self._main.findings.hits.last_owners)["memory"]
        return "sandbox" if owner == "agent" else owner

    def _kills(self) -> int:
        self._main.look()
        return sum(touch.times for touch in self._main.findings.hits.touches if touch.limit == "memory")

    def _note_removal(self, command: Command) -> None:
        del self._kills_before[command]

    def _serve_files(self, peer: Peer, request: Control) -> Steps[None]:
        if request.action in ("restore", "discard"):
            why = f"A {request.action} would end the run {self.spec.id}. Let it end first, or use `governor kill`."
        elif not self.facilities.view.volumes:
            why = f"The run {self.spec.id} has no files to keep, since it has no folder in bind_cow (--cow)."
        else:
            yield from super()._serve_files(peer, request)
            return
        peer.tell(Error.of(SandboxPolicyError(why)))

    def _status(self, run_id: str) -> dict[str, Any]:
        status = super()._status(run_id)
        guests = [guest for guest in self._parts() if guest.is_live]
        if run_id == self.spec.id and guests:
            status["commands"] = [self._status(guest.spec.run_id) for guest in guests]
        return status

    def _steer(self, request: Control) -> Steps[object]:
        if request.run_id != self.spec.id and request.action == "update":
            self._check_limits(request.argument)
        if request.action == "set_secret":
            raise SandboxPolicyError("Only a sandbox's secret can be changed, and not a run's.")
        try:
            return (yield from super()._steer(request))
        finally:
            for guest in self._parts():
                guest.follow_box(is_paused=self._main.is_paused)
