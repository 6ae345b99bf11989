"""A lasting box: many commands in one place, from `Open` until it is closed, left idle or lost."""

from __future__ import annotations

import os
import time
from typing import Any

from governor import errors
from governor._keeper.box import file_requests
from governor._keeper.box.base import RECORDS_COMMANDS, Box, Spawning, check_thawable
from governor._keeper.box.discard import Discarder
from governor._keeper.box.file_requests import FileRequests
from governor._keeper.box.listing import SandboxFigures
from governor._keeper.box.stops import CALLER_GAVE_UP
from governor._keeper.box.workdir import Folders
from governor._keeper.command.command import Command
from governor._keeper.command.plan import CommandPlan, plan_command, watched
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import LOST, SpawnerLink
from governor._limits.base import Backend, Enclosure, Order
from governor._linux.process_tree import KILL_WAIT_S
from governor._linux.waiting import NEVER, Steps, finish, until
from governor._policy.limits import WHOLE_BOX, Limits, check_below, checked_changes, with_changes
from governor._policy.quantities import format_time
from governor._protocol.connection import Message
from governor._protocol.messages import (
    Attach,
    Control,
    Discard,
    Error,
    FileDone,
    FindSecrets,
    Gone,
    Opened,
    OpenFile,
    Start,
    Value,
    Waiting,
)
from governor._protocol.spawning import OpenInView, Spawn, Spawned
from governor._protocol.specs import BoxSpec, CommandSpec
from governor._state import journal
from governor._state.live import Description
from governor._text.names import command_line, printable

_MOST_NOTES = 5
_MOST_SHOWN_CHARACTERS = 1000


class LastingBox(Box):
    _spawner: SpawnerLink
    _folders: Folders
    _files: FileRequests
    _figures: SandboxFigures
    _plan: CommandPlan  # That of a command which changes no limit.

    def __init__(self, spec: BoxSpec, site: Site) -> None:
        super().__init__(spec, site, None)
        self._discarder = Discarder(site.loop)
        self._shell: str | None = None
        self._notes: dict[str, None] = {}  # For the next result's message.
        self._start_notes: dict[str, tuple[str, ...]] = {}  # The same for one command's, by its id.
        self._peers_of: dict[str, Peer] = {}  # For each command that has no result yet.
        self._events_of: dict[Command, list[int]] = {}
        self._finishing: set[Command] = set()
        self._with_a_file: set[Peer] = set()
        self._files_part: Enclosure | None = None
        self._opened_at = self._idle_since = time.monotonic()
        self._paused_at: float | None = None
        self._kills_seen: int | None = 0
        self._ending: tuple[str, bool, str] | None = None  # Who asked, whether with grace, and the commands' outcome.
        self._why_gone = ""

    def carry_out(self, backend: Backend | Exception) -> Gone:
        """Raises one of EXPECTED only if it never opened."""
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
        if self._files_part:
            finish(self._files_part.remove_part())
        facilities.remove()
        gone = Gone(why=self._why_gone, warnings=last_words + facilities.view.last_words)
        self._answer_those_awaiting(self.spec.id)
        for peer in self.site.peers.others:
            peer.tell(gone)
        self._vacate()
        return gone

    def _open(self, backend: Backend | Exception) -> None:
        facilities, spec = self.facilities, self.spec
        self._plan = plan_command(
            with_changes(spec.policy._asdict(), {}), spec.rlimits, facilities.census.unclaimed.mark
        )
        facilities.lay_out(backend, self._plan)
        self._figures = SandboxFigures(facilities.enclosure, self.roster)
        self._spawner, self._shell = facilities.open_with_spawner(self._plan.rlimits, [], has_tty=False)
        self._folders = Folders(facilities.view.plan, self._shell, facilities.view.scratch)
        self._files = FileRequests(
            facilities.view,
            facilities.enclosure,
            self.roster,
            facilities.census.unclaimed,
            self.loop,
            has_open_file=lambda: bool(self._with_a_file),
            is_paused=lambda: self._paused_at is not None,
        )
        self._equip()

    def _record(self) -> None:
        """The records of its commands leave out what their background processes used."""
        facilities = self.facilities
        peak_bytes = facilities.enclosure.usage()["memory_peak_bytes"]
        figures = {
            "duration_s": time.monotonic() - self._opened_at,
            "memory_peak_bytes": peak_bytes,
            "memory_usual_bytes": self._levels.usual_bytes,
        }
        if peak_bytes:
            self.site.history.append(journal.sandbox_record(self.listing.description, figures))

    def _opened(self) -> Opened:
        facilities = self.facilities
        return Opened(
            id=self.spec.id,
            agent=self.spec.agent,
            backend=facilities.backend.name,
            policy=self.spec.policy,
            workdir=facilities.view.plan.workdir,
            shell=self._shell,
            unit=facilities.enclosure.unit,
            cgroup=facilities.enclosure.cgroup,
            isolation=facilities.view.plan.isolation,
            unenforced={},
            fallback=None,
        )

    def _follow(self) -> Steps[tuple[str, ...]]:
        facilities, idle_s = self.facilities, self.spec.idle_seconds or NEVER
        while not self._ending:
            is_in_use = self.roster.asked_for or self._with_a_file or self._paused_at or self._files.is_busy
            idle_at = NEVER if is_in_use else self._idle_since + idle_s
            if not self.site.peers.caller.is_there:
                self._end("the end of its sandbox's maker", False, "the process that made it has ended")
            elif time.monotonic() >= idle_at and facilities.enclosure.is_frozen():  # As by `systemctl freeze`.
                self._idle_since = time.monotonic()
            elif time.monotonic() >= idle_at:
                self._end("the end of its sandbox", True, f"it was idle for {format_time(idle_s)}")
            else:
                yield idle_at
        yield from until(
            lambda: not (self.roster.asked_for or self.roster.commands or self._finishing or self._steered)
        )
        yield from until(lambda: not self._files.is_busy)
        return (yield from facilities.git.check(is_last=True))

    # One command's life.

    def _start(self, peer: Peer, request: Start, description: Description, fds: list[int]) -> Steps[None]:
        facilities, spec = self.facilities, request.command
        command = None

        def start_in_a_folder(first: Spawn, spawn: Spawning) -> Steps[Spawned]:
            spawned, self._start_notes[spec.run_id] = yield from self._folders.start(
                first, spawn, request.changes_folder
            )
            return spawned

        try:
            check_below(spec.limits or {}, facilities.enclosure.limits_in_force())
            yield from self._await_turn(peer)
            with self._files.entry():
                yield from facilities.git.before_command()
                yield from facilities.view.isolation.mend_view()
                folder = self._folders.resolve(spec.folder)
                command = self._new_command(peer, spec, description)
                command.folder = folder
                self.listing.publish()  # First, so that the run is recorded even if the keeper dies.
                warnings = yield from self._launch(command, fds, start_in_a_folder)
        except errors.EXPECTED as error:
            self._spawner.listen()  # A fork into a PID namespace that is dying fails as if for lack of memory.
            yield from until(lambda: self._ending or not self._spawner.is_lost)
            for fd in fds:
                os.close(fd)
            self._note_result(spec.run_id)
            peer.tell(Error.of(errors.SandboxGone(self._why_gone) if self._ending else error))
            if command:
                yield from self._remove(command)
            return
        self._events_of[command] = self._watch_events(command.enclosure, lambda: self._look_at(command))
        if self._paused_at:
            command.follow_box(is_paused=True)
        self._weigh_session(command)
        if warnings or not spec.streams.captures:
            peer.tell(self._started(command, warnings, None))
        if self._ending:
            command.cancel(*self._ending)
        elif not peer.is_there:
            command.stop(CALLER_GAVE_UP, has_grace=False)

    def _await_turn(self, peer: Peer) -> Steps[None]:
        while peer.is_there:
            if self._paused_at:  # A child that is born frozen would hold up the spawner.
                peer.tell(Waiting())
                yield from until(lambda: not self._paused_at or not peer.is_there)
                continue
            yield from until(lambda: not self._files.is_busy)
            yield from self._ceilings.make_room()
            self._check_open()
            if peer.is_there and not (self._paused_at or self._files.is_busy):  # Each can change during those waits.
                return
        raise ConnectionResetError

    def _own_limits(self, spec: CommandSpec) -> Limits:
        """A command's limits, without those ceilings that it only shares. One with a handle is likely a server."""
        unset = ("memory_bytes", "nproc", "cpu_cores", *(() if spec.is_waited_for else ("wall_seconds", "cpu_seconds")))
        return with_changes(
            self.facilities.enclosure.limits, {**dict.fromkeys((*unset, *WHOLE_BOX)), **(spec.limits or {})}
        )

    def _new_command(self, peer: Peer, spec: CommandSpec, description: Description) -> Command:
        facilities, kill_on = self.facilities, self.spec.policy.kill_on
        tree = facilities.census.new_tree()
        try:
            plan = plan_command(
                self._own_limits(spec), spec.rlimits or self.spec.rlimits, tree.mark, spec.streams, kill_on
            )
            order = facilities.enclosure.order._replace(
                run_id=spec.run_id, limits=plan.limits, has_parts=False, kill_all_on_oom="memory" in kill_on
            )
            part = facilities.enclosure.part(order, tree)
        except BaseException:
            facilities.census.drop(tree)
            raise
        description.update(cgroup=part.cgroup, limits=part.limits_in_force())
        return Command(spec, peer, description, plan, part, kill_on, self._reports)

    def _look_at(self, command: Command) -> None:
        command.look()
        if command.is_in_background:
            self._sampler.expect(command)

    def _note_change(self, command: Command) -> None:
        is_over = command.is_ending or (command.is_live and command.main_has_ended)
        if is_over and command not in self._finishing and command.spec.run_id in self.roster.commands:
            self._finishing.add(command)
            self.loop.add(self._finish(command))
        super()._note_change(command)

    def _finish(self, command: Command) -> Steps[None]:
        """It runs once for the command's result, and again when the background processes of that command end."""
        if command.is_in_background:
            yield from command.await_grace()
            command.look()  # The last of them may have died of a limit.
            yield from command.clear_away()
        elif (yield from self._give_result(command)):
            self._finishing.remove(command)
            self._note_change(command)
            return
        yield from self._remove(command)
        self._finishing.remove(command)

    def _give_result(self, command: Command) -> Steps[bool]:
        """True if some of its processes go on."""
        facilities, run_id = self.facilities, command.spec.run_id
        evidence, goes_on = yield from self._inquest.wind_up(
            command, lambda: not self._steered.isdisjoint((run_id, self.spec.id))
        )
        # A handle's result may go unread.
        notes = self._take_notes() if command.spec.is_waited_for and command.peer.is_there else ()
        notes += self._start_notes.get(run_id, ()) + (yield from facilities.git.check(is_last=False))
        if goes_on:
            command.go_into_background()
        else:
            command.note_judged()
        finished = yield from self._conclude(command, evidence._replace(notes=notes + evidence.notes))
        self._note_result(run_id)
        command.peer.tell(finished)
        self._answer_those_awaiting(run_id)
        while command.files:
            os.close(command.files.popitem()[1])
        return goes_on

    def _note_result(self, run_id: str) -> None:
        del self.roster.asked_for[run_id]
        self._start_notes.pop(run_id, None)
        self._idle_since = time.monotonic()
        self.listing.publish()
        if not (peer := self._peers_of.pop(run_id)).is_there:
            self.site.peers.have_left.append(peer)
        self.loop.stir()

    def _remove(self, command: Command) -> Steps[None]:
        facilities = self.facilities
        for fd in self._events_of.pop(command, ()):
            self.loop.forget(fd)
        self._figures.add_past(command)
        command.note_gone()
        self.roster.commands.pop(command.spec.run_id, None)
        facilities.tmpfs.remove(command)
        facilities.census.drop(command.tree)
        self._sampler.rest()
        yield from command.enclosure.remove_part()
        self._sampler.tell_borrower()

    def _leave_note(self, note: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes[note] = None

    def _take_notes(self) -> tuple[str, ...]:
        # The kernel announces a kill up to 10 ms late.
        if len(self.roster.commands) > 1 and (kills := self.facilities.enclosure.oom_kills()) != self._kills_seen:
            self._kills_seen = kills
            for command in self.roster.started():
                command.look()
        notes, self._notes = tuple(self._notes), {}
        return notes

    # The whole box.

    def _has_runs(self) -> bool:
        return bool(self.roster.asked_for)

    def _check_open(self) -> None:
        if self._ending:
            raise errors.SandboxGone(self._why_gone)

    def _end(self, who: str, has_grace: bool, why: str, outcome: str = "cancelled") -> None:
        self._why_gone = self._why_gone or f"The sandbox {self.spec.id} has ended: {why}. Open another."
        self._ending = (who, has_grace, outcome)
        self._thaw()
        for command in self.roster.started():
            command.cancel(*self._ending)
        self.loop.stir()

    def _interrupt(self, outcome: str, who: str) -> None:
        is_lost = outcome == "lost"
        self._end(who, not is_lost, LOST if is_lost else f"it was stopped by {who}", outcome)

    def _stir(self) -> None:
        super()._stir()
        self._ceilings.look()

    def _note_leaving(self, peer: Peer) -> None:
        self._note_file_done(peer)
        run_id = next((run_id for run_id, asker in self._peers_of.items() if asker is peer), None)
        if run_id is None:
            super()._note_leaving(peer)
        elif command := self.roster.commands.get(run_id):  # It may still be waiting for the result.
            command.stop(CALLER_GAVE_UP, has_grace=False)

    def _note_file_done(self, peer: Peer) -> None:
        if peer in self._with_a_file:
            self._with_a_file.remove(peer)
            self._idle_since = time.monotonic()

    def _handle(self, peer: Peer, message: Message) -> None:
        facilities = self.facilities
        if isinstance(message, Start):
            if facilities.network:
                facilities.network.catch_up()
            spec, fds = message.command, peer.connection.take_fds(len(message.command.streams.numbers))
            shown = (
                command_line(spec.argv) if spec.shown_as is None else printable(spec.shown_as[:_MOST_SHOWN_CHARACTERS])
            )
            description = self.roster.asked_for[spec.run_id] = self.listing.description | {
                "run_id": spec.run_id,
                "started_at": time.time(),
                "waited_s": None,  # It was the sandbox that waited.
                "command": shown if RECORDS_COMMANDS else None,
            }
            self._peers_of[spec.run_id] = peer
            self.loop.add(self._start(peer, message, description, fds))
        elif isinstance(message, Discard):
            for fd in peer.connection.take_fds(message.pipes):
                self._discarder.add(fd)
        elif isinstance(message, FindSecrets):
            peer.tell(Value(facilities.opened_network().find_secrets(message.text, message.values)))
        elif isinstance(message, OpenFile):
            self.loop.add(self._open_file(peer, message))
        elif isinstance(message, Control) and message.action in file_requests.ACTIONS:
            self.loop.add(self._serve_files(peer, message))
        elif isinstance(message, FileDone):
            self._note_file_done(peer)
        elif isinstance(message, Attach) and message.sandbox == self.spec.id:
            peer.tell(self._opened())
        else:
            super()._handle(peer, message)

    def _serve_files(self, peer: Peer, request: Control) -> Steps[None]:
        try:
            peer.tell(Value((yield from self._files.serve(request, self._check_open))))
        except errors.EXPECTED as error:
            if self._files.is_broken:
                self._end("a failure in its sandbox", False, f"its files could not be put in place ({error})", "lost")
            peer.tell(Error.of(errors.SandboxGone(self._why_gone) if self._ending else error))
        self._idle_since = time.monotonic()
        self.facilities.tmpfs.update()
        self._sampler.tell_borrower()

    def _open_file(self, peer: Peer, request: OpenFile) -> Steps[None]:
        facilities = self.facilities
        try:
            needs_cgroup = bool(request.size_to_write and facilities.enclosure.cgroup)
            yield from until(lambda: not (needs_cgroup and self._paused_at) and not self._files.is_busy)
            if peer.is_there:
                self._with_a_file.add(peer)
            yield from facilities.view.isolation.mend_view()
            self._check_open()
            if needs_cgroup and not self._files_part:  # Its processes live for a moment, and are not watched.
                order = Order(run_id="files", limits={}, pool=facilities.enclosure.order.pool)
                self._files_part = facilities.enclosure.part(order, facilities.census.unclaimed)
            cgroup_fd = self._files_part.cgroup_fd(self._may_clone) if needs_cgroup and self._files_part else None
            path = os.fsencode(self._folders.resolve(os.fsdecode(request.path)))
            fds = [] if cgroup_fd is None else [cgroup_fd]
            opening = OpenInView(
                path=path, size_to_write=request.size_to_write, has_cgroup_fd=bool(fds), user=request.user
            )
            fd = yield from self._spawner.open_file(opening, fds)
        except errors.EXPECTED as error:
            self._note_file_done(peer)
            peer.tell(Error.of(error))
        else:
            peer.tell(Value(), [fd])
            os.close(fd)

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
        facilities = self.facilities
        if run_id not in self._steered:
            self._follow_limits(refresh=True)
        is_frozen = self._paused_at or facilities.enclosure.is_frozen()
        commands = [Box._status(self, one.spec.run_id) for one in self.roster.commands.values() if one.is_live]
        held_for_s = facilities.borrower.held_for_s if facilities.borrower else None
        state = "paused" if is_frozen else "running" if held_for_s is None else "held"
        loan = facilities.borrower.status() if facilities.borrower else {}
        figures = self._figures.read(commands, facilities.borrower.held_s if facilities.borrower else 0.0)
        return (
            self.listing.description
            | loan
            | figures
            | {
                "state": "ending" if self._ending else state,
                "held_for_s": held_for_s,
                "duration_s": time.monotonic() - self._opened_at,
                "idle_s": None if self.roster.asked_for else self._idle_s(),
                "enforced": facilities.enclosure.enforced
                | facilities.enforced
                | watched(facilities.enclosure.limits)
                | dict(self._plan.enforced),
            }
        )

    def _idle_s(self) -> float:
        """The idle clock stands still during a pause."""
        return max((self._paused_at or time.monotonic()) - self._idle_since, 0)

    def _steer(self, request: Control) -> Steps[object]:
        if request.run_id != self.spec.id:
            return (yield from super()._steer(request))
        self._check_open()
        enclosure = self.facilities.enclosure
        if request.action == "publish":
            return (yield from self._publish_port(request.argument))
        if request.action == "set_secret":
            yield from self.facilities.opened_network().set_secret(*request.argument)
        elif request.action == "pause":
            yield from self._pause()
        elif request.action == "resume":
            check_thawable(enclosure)
            self._thaw()
        else:  # New ceilings hold at once. New budgets are for the commands that start from now on.
            self._follow_limits(refresh=True)
            yield from self.facilities.change_limits(with_changes(enclosure.limits, checked_changes(request.argument)))
            self._follow_limits(refresh=False)
        return None

    def _publish_port(self, port: int) -> Steps[int]:
        if not self.spec.policy.deny_network:
            raise errors.SandboxPolicyError(
                "publish is an opening in a closed network. Without deny_network, its ports are the host's already."
            )
        if not self.facilities.view.isolation.namespaces:
            raise errors.SandboxNotAvailable("publish needs bubblewrap, and this sandbox has only Landlock.")
        return (yield from self.facilities.opened_network().publish(port))

    def _pause(self) -> Steps[None]:
        self._paused_at = self._paused_at or time.monotonic()
        try:
            # A command that is being started must be paused too.
            yield from until(lambda: not (self._spawner.is_busy or self._files.entering), KILL_WAIT_S)
            yield from self.facilities.enclosure.freeze()
        except BaseException:
            self._paused_at = None
            raise
        for command in self.roster.started():
            command.follow_box(is_paused=self._paused_at is not None)

    def _thaw(self) -> None:
        self._idle_since = time.monotonic() - self._idle_s()
        was_paused, self._paused_at = self._paused_at, None
        if was_paused and not self._files.has_frozen:  # Otherwise that thaws it, when its work is done.
            self.facilities.enclosure.thaw()
            for command in self.roster.started():
                command.follow_box(is_paused=False)

    def _follow_limits(self, refresh: bool) -> None:
        """Pass a change to the ceilings on to the commands. `refresh` first looks for one made from outside."""
        facilities = self.facilities
        if refresh:
            facilities.enclosure.refresh_limits()
        if self.listing.description["limits"] == (limits := facilities.enclosure.limits_in_force()):
            return
        self.listing.description["limits"] = limits
        for command in self.roster.commands.values():
            command.description["limits"] = command.limits
            command.enclosure.follow()
            command.tree.invalidate()
            self._sampler.expect(command)
        if self._files_part:
            self._files_part.follow()
        self.listing.publish()
