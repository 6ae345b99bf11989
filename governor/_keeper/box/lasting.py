"""A lasting box: a sandbox, which runs many commands from `Open` until it is closed, left idle or lost."""

from __future__ import annotations

import os
import time
from typing import Any, NamedTuple

from governor import errors
from governor._keeper.box import file_requests
from governor._keeper.box.base import RECORDS_COMMANDS, Box, Spawning, check_thawable
from governor._keeper.box.discard import Discarder
from governor._keeper.box.file_opener import FileOpener
from governor._keeper.box.file_requests import FileRequests
from governor._keeper.box.listing import SandboxFigures
from governor._keeper.box.notes import PendingNotes
from governor._keeper.box.pausing import SandboxPause
from governor._keeper.box.stops import CALLER_GAVE_UP
from governor._keeper.box.workdir import Workdir
from governor._keeper.command.command import Command
from governor._keeper.command.plan import CommandPlan, plan_command, watched
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import LOST, SpawnerLink
from governor._limits.base import Backend
from governor._linux.waiting import NEVER, Steps, until
from governor._policy.limits import WHOLE_BOX, Limits, check_below, with_changes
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
    OpenNamespaces,
    Start,
    Value,
    Waiting,
)
from governor._protocol.spawning import Spawn, Spawned
from governor._protocol.specs import BoxSpec, CommandSpec
from governor._state import journal
from governor._state.live import Description
from governor._text.names import command_line, printable
from governor._verdict.evidence import listed_denials

_MOST_SHOWN_CHARACTERS = 1000


class _SandboxEnd(NamedTuple):
    """How the commands of a sandbox that is ending are cancelled."""

    who: str
    has_grace: bool
    outcome: str


class LastingBox(Box):
    # `_open` sets these.
    _plan: CommandPlan  # This is the plan of a command that changes no limit.
    _spawner: SpawnerLink
    _shell: str | None
    _workdir: Workdir
    _files: FileRequests
    _opener: FileOpener
    _pause: SandboxPause
    _notes: PendingNotes
    _figures: SandboxFigures

    def __init__(self, spec: BoxSpec, site: Site) -> None:
        super().__init__(spec, site, None)
        self._opened_at = time.monotonic()
        self._discarder = Discarder(site.loop)
        # These two have the commands that have no result yet, by id: who asked for each, and any notes on its start.
        self._peers_of: dict[str, Peer] = {}
        self._start_notes: dict[str, tuple[str, ...]] = {}
        self._events_of: dict[Command, list[int]] = {}
        self._finishing: set[Command] = set()  # `_finish` is under way for these.
        self._with_a_file: set[Peer] = set()  # These callers are reading or writing a file.
        self._ending: _SandboxEnd | None = None
        self._why_gone = ""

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
        self._answer_those_awaiting(self.spec.id)
        for peer in self.site.peers.others:
            peer.tell(gone)
        self._vacate()
        return gone

    def _open(self, backend: Backend | Exception) -> None:
        facilities = self.facilities
        strays = facilities.census.unclaimed
        self._plan = plan_command(with_changes(self.spec.policy._asdict(), {}), self.spec.rlimits, strays.mark)
        facilities.lay_out(backend, self._plan)
        self._spawner, self._shell = facilities.open_with_spawner(self._plan.rlimits, [], has_tty=False)
        self._equip()
        enclosure = facilities.enclosure
        view = facilities.view
        self._workdir = Workdir(view.plan, self._shell, view.scratch)
        self._files = FileRequests(
            view,
            enclosure,
            self.roster,
            strays,
            self.loop,
            has_open_file=lambda: bool(self._with_a_file),
            is_paused=lambda: self._pause.is_on,
        )
        self._opener = FileOpener(enclosure, strays, self._spawner, self._workdir, self._may_clone)
        self._pause = SandboxPause(enclosure, self.roster, self._spawner, self._files, idle_since=self._opened_at)
        self._notes = PendingNotes(enclosure, self.roster)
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

    def _opened(self) -> Opened:
        facilities = self.facilities
        return Opened(
            id=self.spec.id,
            agent=self.spec.agent,
            backend=facilities.backend.name,
            policy=facilities.network.policy,
            workdir=facilities.view.plan.workdir,
            shell=self._shell,
            unit=facilities.enclosure.unit,
            cgroup=facilities.enclosure.cgroup,
            isolation=facilities.view.plan.isolation,
            unenforced={},
            fallback=None,
        )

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
        yield from until(lambda: not (roster.asked_for or roster.commands or self._finishing or self._steered))
        yield from until(lambda: not self._files.is_busy and not self.facilities.network.is_busy)
        return (yield from self.facilities.git.check(is_last=True))

    # One command's life.

    def _accept(self, peer: Peer, request: Start) -> None:
        if self.facilities.network.link:  # What was refused before it came is not charged to the command.
            self.facilities.network.link.read_reports()
        spec = request.command
        fds = peer.connection.take_fds(len(spec.streams.numbers))
        description = self.listing.description | {
            "run_id": spec.run_id,
            "started_at": time.time(),
            "waited_s": None,  # It was the sandbox that waited.
            "command": _shown(spec) if RECORDS_COMMANDS else None,
        }
        self.roster.asked_for[spec.run_id] = description
        self._peers_of[spec.run_id] = peer
        self.loop.add(self._start(peer, request, description, fds))

    def _start(self, peer: Peer, request: Start, description: Description, fds: list[int]) -> Steps[None]:
        facilities = self.facilities
        spec = request.command
        command = None

        def start_in_a_folder(first: Spawn, spawn: Spawning) -> Steps[Spawned]:
            spawned, notes = yield from self._workdir.start(first, spawn, request.changes_folder)
            self._start_notes[spec.run_id] = notes
            return spawned

        try:
            check_below(spec.limits or {}, facilities.enclosure.limits_in_force())
            yield from self._await_turn(peer)
            with self._files.entry():
                yield from facilities.git.before_command()
                yield from facilities.view.isolation.mend_view()
                folder = self._workdir.resolve(spec.folder)
                command = self._new_command(peer, spec, description)
                command.folder = folder
                self.listing.publish()  # This comes first, so that the run is recorded even if the keeper dies.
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
        if self._pause.is_on:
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
            if self._pause.is_on:  # A child that is born frozen would hold up the spawner.
                peer.tell(Waiting())
                yield from until(lambda: not self._pause.is_on or not peer.is_there)
                continue
            yield from until(lambda: not self._files.is_busy)
            yield from self._ceilings.make_room()
            self._check_open()
            # Each of these can change during those waits.
            if peer.is_there and not (self._pause.is_on or self._files.is_busy):
                return
        raise ConnectionResetError

    def _own_limits(self, spec: CommandSpec) -> Limits:
        """Return a command's limits, without those ceilings that it only shares."""
        unset = ["memory_bytes", "nproc", "cpu_cores", *WHOLE_BOX]
        if not spec.is_waited_for:  # A command with a handle is likely a server.
            unset += ["wall_seconds", "cpu_seconds"]
        return with_changes(self.facilities.enclosure.limits, {**dict.fromkeys(unset), **(spec.limits or {})})

    def _new_command(self, peer: Peer, spec: CommandSpec, description: Description) -> Command:
        enclosure = self.facilities.enclosure
        kill_on = self.spec.policy.kill_on
        tree = self.facilities.census.new_tree()
        try:
            rlimits = spec.rlimits or self.spec.rlimits
            plan = plan_command(self._own_limits(spec), rlimits, tree.mark, spec.streams, kill_on)
            order = enclosure.order._replace(
                run_id=spec.run_id, limits=plan.limits, has_parts=False, kill_all_on_oom="memory" in kill_on
            )
            part = enclosure.part(order, tree)
        except BaseException:
            self.facilities.census.drop(tree)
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
        """This runs once for the command's result, and again when the background processes of that command end."""
        if command.is_in_background:
            yield from command.await_grace()
            command.look()  # The last of them may have died of a limit.
            yield from command.clear_away()
        else:
            yield from self._give_result(command)
            if command.is_in_background:
                self._finishing.remove(command)
                self._note_change(command)
                return
        yield from self._remove(command)
        self._finishing.remove(command)

    def _give_result(self, command: Command) -> Steps[None]:
        run_id = command.spec.run_id

        def is_steered() -> bool:
            return run_id in self._steered or self.spec.id in self._steered

        evidence, goes_on = yield from self._inquest.wind_up(command, is_steered)
        yield from self.facilities.network.catch_up()
        notes: tuple[str, ...] = ()
        if command.spec.is_waited_for and command.peer.is_there:  # A handle's result may go unread.
            notes = self._notes.take()
        notes += self._start_notes.get(run_id, ())
        notes += yield from self.facilities.git.check(is_last=False)
        if goes_on:
            command.go_into_background()
        else:
            command.note_judged()
        finished = yield from self._conclude(command, evidence._replace(notes=notes + evidence.notes))
        self._note_result(run_id)
        command.peer.tell(finished)
        self._answer_those_awaiting(run_id)
        while command.files:
            _, fd = command.files.popitem()
            os.close(fd)

    def _note_result(self, run_id: str) -> None:
        del self.roster.asked_for[run_id]
        self._start_notes.pop(run_id, None)
        self._pause.note_use()
        self.listing.publish()
        peer = self._peers_of.pop(run_id)
        if not peer.is_there:
            self.site.peers.have_left.append(peer)
        self.loop.stir()

    def _remove(self, command: Command) -> Steps[None]:
        for fd in self._events_of.pop(command, ()):
            self.loop.forget(fd)
        self._figures.add_past(command)
        command.note_gone()
        self.roster.commands.pop(command.spec.run_id, None)
        self.facilities.tmpfs.remove(command)
        self.facilities.census.drop(command.tree)
        self._sampler.rest()
        yield from command.enclosure.remove_part()
        self._sampler.tell_borrower()

    def _leave_note(self, note: str) -> None:
        self._notes.add(note)

    # The end of the whole sandbox.

    def _has_runs(self) -> bool:
        return bool(self.roster.asked_for)

    def _check_open(self) -> None:
        if self._ending:
            raise errors.SandboxGone(self._why_gone)

    def _end(self, who: str, has_grace: bool, why: str, outcome: str = "cancelled") -> None:
        if not self._why_gone:
            self._why_gone = f"The sandbox {self.spec.id} has ended: {why}. Open another."
        self._ending = _SandboxEnd(who, has_grace, outcome)
        self._pause.end()
        for command in self.roster.started():
            command.cancel(who, has_grace, outcome)
        self.loop.stir()

    def _interrupt(self, outcome: str, who: str) -> None:
        is_lost = outcome == "lost"
        self._end(who, not is_lost, LOST if is_lost else f"it was stopped by {who}", outcome)

    def _stir(self) -> None:
        super()._stir()
        self._ceilings.look()

    # Its callers' requests.

    def _note_leaving(self, peer: Peer) -> None:
        self._note_file_done(peer)
        run_id = next((run_id for run_id, asker in self._peers_of.items() if asker is peer), None)
        if run_id is None:
            super()._note_leaving(peer)
        elif run_id in self.roster.commands:  # Otherwise the command is still waiting for its turn.
            self.roster.commands[run_id].stop(CALLER_GAVE_UP, has_grace=False)

    def _note_file_done(self, peer: Peer) -> None:
        if peer in self._with_a_file:
            self._with_a_file.remove(peer)
            self._pause.note_use()

    def _handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Start):
            self._accept(peer, message)
        elif isinstance(message, Discard):
            for fd in peer.connection.take_fds(message.pipes):
                self._discarder.add(fd)
        elif isinstance(message, FindSecrets):
            peer.tell(Value(self.facilities.network.link_for("secrets").find_secrets(message.text, message.values)))
        elif isinstance(message, OpenFile):
            self.loop.add(self._open_file(peer, message))
        elif isinstance(message, OpenNamespaces):
            self.loop.add(self._open_namespaces(peer))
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
            answer = yield from self._files.serve(request, self._check_open)
            peer.tell(Value(answer))
        except errors.EXPECTED as error:
            if self._files.is_broken:
                self._end("a failure in its sandbox", False, f"its files could not be put in place ({error})", "lost")
            peer.tell(Error.of(errors.SandboxGone(self._why_gone) if self._ending else error))
        self._pause.note_use()
        self.facilities.tmpfs.update()
        self._sampler.tell_borrower()

    def _open_file(self, peer: Peer, request: OpenFile) -> Steps[None]:
        try:
            needs_cgroup = self._opener.needs_cgroup(request)
            yield from until(lambda: not (needs_cgroup and self._pause.is_on) and not self._files.is_busy)
            if peer.is_there:
                self._with_a_file.add(peer)
            yield from self.facilities.view.isolation.mend_view()
            self._check_open()
            fd = yield from self._opener.open(request)
        except errors.EXPECTED as error:
            self._note_file_done(peer)
            peer.tell(Error.of(error))
        else:
            peer.tell(Value(), [fd])
            os.close(fd)

    def _open_namespaces(self, peer: Peer) -> Steps[None]:
        yield from until(lambda: not self._files.is_busy)
        if self._ending:
            peer.tell(Error.of(errors.SandboxGone(self._why_gone)))
        elif peer.is_there:
            self._with_a_file.add(peer)
            namespaces = self.facilities.view.isolation.namespaces
            kinds = [kind for kind in ("owner", "user", "mnt", "net") if kind in namespaces]
            peer.tell(Value(kinds), [namespaces[kind] for kind in kinds])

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
        if request.action == "publish":
            return (yield from self.facilities.network.link_for("publish").publish(request.argument))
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


def _shown(spec: CommandSpec) -> str:
    """Return the command's text, as `governor ps` and the history show it."""
    if spec.shown_as is None:
        return command_line(spec.argv)
    return printable(spec.shown_as[:_MOST_SHOWN_CHARACTERS])
