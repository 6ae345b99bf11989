"""A box that callers can attach to, in order to run commands in it and to reach its files and ports.

A sandbox is such a box, and so is an isolated one-off run. Each command that a caller starts here gets a part of the
box's enclosure.
"""

from __future__ import annotations

import os
import time
from typing import Any, NamedTuple

from governor import errors
from governor._keeper.box import file_requests
from governor._keeper.box.base import RECORDS_COMMANDS, Box, Spawning
from governor._keeper.box.discard import Discarder
from governor._keeper.box.file_opener import FileOpener
from governor._keeper.box.file_requests import FileRequests
from governor._keeper.box.notes import PendingNotes
from governor._keeper.box.stops import CALLER_GAVE_UP
from governor._keeper.box.workdir import Workdir
from governor._keeper.command.command import Command
from governor._keeper.command.plan import plan_command
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import SpawnerLink
from governor._linux.waiting import Steps, until
from governor._policy.limits import WHOLE_BOX, Limits, check_below, with_changes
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
from governor._state.live import Description
from governor._text.names import command_line, printable

_MOST_SHOWN_CHARACTERS = 1000


class _BoxEnd(NamedTuple):
    """How the commands of a box that is ending are cancelled."""

    who: str
    has_grace: bool
    outcome: str


class SharedBox(Box):
    # `_admit_callers` sets these.
    _spawner: SpawnerLink
    _shell: str | None
    _workdir: Workdir
    _files: FileRequests
    _opener: FileOpener
    _notes: PendingNotes

    def __init__(self, spec: BoxSpec, site: Site, command_text: str | None) -> None:
        super().__init__(spec, site, command_text)
        self._admits_callers = False
        self._discarder = Discarder(site.loop)
        # These two have the commands that have no result yet, by id: who asked for each, and any notes on its start.
        self._peers_of: dict[str, Peer] = {}
        self._start_notes: dict[str, tuple[str, ...]] = {}
        self._events_of: dict[Command, list[int]] = {}
        self._finishing: set[Command] = set()  # `_finish` is under way for these.
        self._with_a_file: set[Peer] = set()  # These callers are reading or writing a file.
        self._ending: _BoxEnd | None = None
        self._why_gone = ""

    # What each kind of box does in its own way.

    def _is_paused(self) -> bool:
        """Whether a process that was started now would be frozen at once."""
        raise NotImplementedError

    def _while_frozen(self, work: Steps[Any]) -> Steps[Any]:
        """Do the work while none of the box's processes can change a file."""
        raise NotImplementedError

    def _give_up_on_files(self, error: Exception) -> None:
        """End the box, because a request failed halfway and left a view that can't be trusted."""
        self._interrupt("lost", "a failure in its sandbox")

    def _check_limits(self, limits: Limits) -> None:
        """Raise if a command can't have these limits of its own."""
        check_below(limits, self.facilities.enclosure.limits_in_force())

    def _note_use(self) -> None:
        """A caller has just finished with the box."""

    def _note_removal(self, command: Command) -> None:
        """The command is about to leave the roster."""

    # Its opening and its end.

    def _admit_callers(self, spawner: SpawnerLink, shell: str | None) -> None:
        enclosure = self.facilities.enclosure
        view = self.facilities.view
        strays = self.facilities.census.unclaimed
        self._admits_callers = True
        self._spawner = spawner
        self._shell = shell
        self._workdir = Workdir(view.plan, shell, view.scratch)
        self._files = FileRequests(
            view,
            self.roster,
            strays,
            self.loop,
            has_open_file=lambda: bool(self._with_a_file),
            while_frozen=self._while_frozen,
        )
        self._opener = FileOpener(enclosure, strays, spawner, self._workdir, self._may_clone)
        self._notes = PendingNotes(enclosure, self.roster)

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

    def _parts(self) -> list[Command]:
        """Return the commands that callers have started here, and that may have processes."""
        return [command for command in self.roster.started() if command.is_part]

    def _check_open(self) -> None:
        if self._ending:
            raise errors.SandboxGone(self._why_gone)

    def _cancel_parts(self, who: str, has_grace: bool, outcome: str) -> None:
        """End the callers' commands, and start no more."""
        self._ending = _BoxEnd(who, has_grace, outcome)
        for command in self._parts():
            command.cancel(who, has_grace, outcome)
        self.loop.stir()

    def _until_callers_are_served(self) -> Steps[None]:
        """After `_cancel_parts`, wait until each command has gone and each request has its answer."""
        roster = self.roster

        def has_commands() -> bool:
            return bool(roster.asked_for) or any(command.is_part for command in roster.commands.values())

        yield from until(lambda: not (has_commands() or self._finishing or self._steered))
        yield from until(lambda: not self._files.is_busy and not self.facilities.network.is_busy)

    def _tell_callers(self, gone: Gone) -> None:
        self._answer_those_awaiting(self.spec.id)
        for peer in self.site.peers.others:
            peer.tell(gone)

    # One command's life.

    def _accept(self, peer: Peer, request: Start) -> None:
        if self.facilities.network.link:  # What was refused before it came is not charged to the command.
            self.facilities.network.link.read_reports()
        spec = request.command
        fds = peer.connection.take_fds(len(spec.streams.numbers))
        description = self.listing.description | {
            "run_id": spec.run_id,
            "sandbox": self.spec.id,
            # A one-off run's own figures come from its cgroup, if it has one, and that holds this command too.
            "is_in_runs_usage": not self.spec.is_lasting and bool(self.facilities.enclosure.cgroup),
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
            self._check_limits(spec.limits or {})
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
        if self._is_paused():
            command.follow_box(is_paused=True)
        self._weigh_session(command)
        command.look_for_suspension()
        if warnings or not spec.streams.captures:
            peer.tell(self._started(command, warnings, None))
        if self._ending:
            command.cancel(*self._ending)
        elif not peer.is_there:
            command.stop(CALLER_GAVE_UP, has_grace=False)

    def _await_turn(self, peer: Peer) -> Steps[None]:
        while peer.is_there:
            if self._is_paused():  # A child that is born frozen would hold up the spawner.
                peer.tell(Waiting())
                yield from until(lambda: not self._is_paused() or not peer.is_there)
                continue
            yield from until(lambda: not self._files.is_busy)
            yield from self._ceilings.make_room()
            self._check_open()
            # Each of these can change during those waits.
            if peer.is_there and not (self._is_paused() or self._files.is_busy):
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
            # A part of a one-off run has no memory controller, since the cgroup above it holds processes.
            kill_all_on_oom = "memory" in kill_on and enclosure.order.has_parts
            order = enclosure.order._replace(
                run_id=spec.run_id, limits=plan.limits, has_parts=False, kill_all_on_oom=kill_all_on_oom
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
        is_due = command.is_part and is_over and command.spec.run_id in self.roster.commands
        if is_due and command not in self._finishing:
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
        self._note_use()
        self.listing.publish()
        peer = self._peers_of.pop(run_id)
        if not peer.is_there:
            self.site.peers.have_left.append(peer)
        self.loop.stir()

    def _remove(self, command: Command) -> Steps[None]:
        for fd in self._events_of.pop(command, ()):
            self.loop.forget(fd)
        self._note_removal(command)
        command.note_gone()
        self.roster.commands.pop(command.spec.run_id, None)
        self.facilities.tmpfs.remove(command)
        self.facilities.census.drop(command.tree)
        self._sampler.rest()
        yield from command.enclosure.remove_part()
        self._sampler.tell_borrower()

    def _leave_note(self, note: str) -> None:
        self._notes.add(note)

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
            self._note_use()

    def _handle(self, peer: Peer, message: Message) -> None:
        if not self._admits_callers:
            super()._handle(peer, message)
        elif isinstance(message, Start):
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
        elif isinstance(message, Control) and message.action == "publish":
            self.loop.add(self._publish_port(peer, *message.argument))
        elif isinstance(message, Control) and message.action == "openings":
            peer.tell(Value(self.facilities.network.status()))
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
                self._give_up_on_files(error)
            peer.tell(Error.of(errors.SandboxGone(self._why_gone) if self._ending else error))
        self._note_use()
        self.facilities.tmpfs.update()
        self._sampler.tell_borrower()

    def _publish_port(self, peer: Peer, port: int, host_port: int) -> Steps[None]:
        try:
            self._check_open()
            actual = yield from self.facilities.network.link_for("publish").publish(port, host_port)
            peer.tell(Value(actual))
        except errors.EXPECTED as error:
            peer.tell(Error.of(error))

    def _open_file(self, peer: Peer, request: OpenFile) -> Steps[None]:
        try:
            needs_cgroup = self._opener.needs_cgroup(request)
            yield from until(lambda: not (needs_cgroup and self._is_paused()) and not self._files.is_busy)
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


def _shown(spec: CommandSpec) -> str:
    """Return the command's text, as `governor ps` and the history show it."""
    if spec.shown_as is None:
        return command_line(spec.argv)
    return printable(spec.shown_as[:_MOST_SHOWN_CHARACTERS])
