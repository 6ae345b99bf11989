"""What every box does: it starts commands, watches them, and serves the requests that come for them."""

from __future__ import annotations

import errno
import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from governor import errors
from governor._isolation.owner import hand_over_streams, owner_of, share_streams
from governor._keeper.box import judgment
from governor._keeper.box.facilities import Facilities
from governor._keeper.box.listing import BoxListing
from governor._keeper.box.sampler import Sampler
from governor._keeper.command import filters
from governor._keeper.command.command import LATER_VICTIM, Command, Reports
from governor._keeper.command.plan import check_logs
from governor._keeper.command.roster import Roster
from governor._keeper.memory.ceilings import Ceilings
from governor._keeper.memory.levels import Levels
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import DirectStarter
from governor._limits.base import Enclosure
from governor._linux.spawn import FIRST_VICTIM, ROOM_TO_SPAWN_BYTES
from governor._linux.waiting import NEVER, Steps, pause, until
from governor._policy.hosts import OPENINGS
from governor._policy.limits import CHANGEABLE, Limits
from governor._pool import accounts
from governor._protocol.connection import Message
from governor._protocol.messages import (
    Control,
    Error,
    Finished,
    Join,
    Members,
    OutputSeen,
    OwnNetwork,
    Signal,
    Started,
    Stop,
    Value,
)
from governor._protocol.spawning import Spawn, Spawned
from governor._protocol.specs import BoxSpec
from governor._state import journal
from governor._verdict.evidence import Evidence

RECORDS_COMMANDS = journal.records_commands()
_REST_AFTER_S = 0.25
_REPUBLISH_AFTER_S = 0.5  # Doing it sooner would get in the way of the `rm -r` that is still at work.

Spawning = Callable[[Spawn], Steps[Spawned]]


class Box:
    # `_equip` sets these, once the facilities are open.
    _ceilings: Ceilings
    _sampler: Sampler
    _inquest: judgment.Inquest

    def __init__(self, spec: BoxSpec, site: Site, command_text: str | None) -> None:
        self.spec = spec
        self.site = site
        self.loop = site.loop
        self.roster = Roster()
        self.listing = BoxListing(spec, site.entry, self.roster, command_text)
        self.facilities = Facilities(spec, site, self.roster, self.listing)
        self._levels = Levels()
        self._reports = Reports(self._note_change, self._note_kernels_hit, self._leave_note, self.loop.add)
        # These are the ids of the runs, or of the whole box, that a pause or an update is under way for.
        self._steered: set[str] = set()
        self._awaiting_end: list[tuple[Peer, str]] = []  # Each of these peers waits for the run with that id to end.
        self._is_stirred = False
        self._may_clone = _spawner_may_clone(spec)

    def _equip(self) -> None:
        """Hand the parts of the open facilities to those that watch and judge the commands."""
        facilities = self.facilities
        enclosure = facilities.enclosure
        census = facilities.census
        tmpfs = facilities.tmpfs
        self._ceilings = Ceilings(enclosure, self.roster, census, tmpfs, self.loop, self.spec.is_lasting)
        self._sampler = Sampler(enclosure, self.roster, census, tmpfs, self._ceilings, facilities.borrower, self.loop)
        self._inquest = judgment.Inquest(
            spec=self.spec,
            roster=self.roster,
            enclosure=enclosure,
            starter=facilities.starter,
            view=facilities.view,
            tmpfs=tmpfs,
            stops=facilities.stops,
            container=facilities.container,
            membership=facilities.membership,
            borrower=facilities.borrower,
            enforced=facilities.enforced,
        )

    def _conclude(self, command: Command, evidence: Evidence) -> Steps[Finished]:
        """Judge and record a command that has been wound up."""
        yield from judgment.await_output_count(command, self.site)
        extras: dict[str, int] = {}
        usual_bytes = None if command.is_part else self._levels.usual_bytes
        if usual_bytes:
            extras["memory_usual_bytes"] = usual_bytes
        if self.facilities.network.link:
            extras["new_denials"] = self.roster.refusals.take_new_count()
        return (yield from judgment.conclude(command, evidence, self.site.history, self.facilities.view, extras))

    def _note_kernels_hit(self, command: Command, limit: str) -> None:
        self._ceilings.note_kernels_hit(command, limit)

    def _launch(
        self, command: Command, fds: list[int], start: Callable[[Spawn, Spawning], Steps[Spawned]] | None = None
    ) -> Steps[dict[str, str]]:
        """Start the command, close those of `fds` that the keeper doesn't need, and return any warnings.

        `start` may change the request, or make it more than once.
        """
        facilities = self.facilities
        spec = command.spec
        enclosure = command.enclosure
        by_number = dict(zip(spec.streams.numbers, fds, strict=False))
        files = {number: by_number[number] for number in spec.streams.file_numbers}
        warnings = {
            **command.plan.warnings,
            **check_logs(command.limits, files),
            **facilities.view.plan.warnings_for(spec.argv),
        }
        self._hand_over(by_number, spec.streams.terminal_number)
        command.pipes = filters.pipes_among(by_number.values())
        command.findings.container_times = facilities.container.times_enforced()
        self.roster.commands[spec.run_id] = command
        facilities.tmpfs.add(command)
        sent = list(by_number.values())
        cgroup_fd = None if isinstance(facilities.starter, DirectStarter) else enclosure.cgroup_fd(self._may_clone)
        if cgroup_fd is not None:
            sent.append(cgroup_fd)
        request = self._spawn_request(command, has_cgroup_fd=cgroup_fd is not None)

        def spawn(request: Spawn) -> Steps[Spawned]:
            return facilities.starter.spawn(request, sent, command.tree)

        if facilities.borrower:
            yield from facilities.borrower.prepare_start()
        try:
            spawned = yield from (start(request, spawn) if start else spawn(request))
        except (FileNotFoundError, PermissionError) as error:
            if error.filename != command.folder:
                self._blame_view(command)
            raise
        command.files = files
        for fd in by_number.values():  # Close its pipes, so that their other ends see it close them.
            if fd not in files.values():
                fds.remove(fd)
                os.close(fd)
        command.begin(spawned.released_at)
        if facilities.borrower:
            command.findings.boxs_held_s_at_start = facilities.borrower.held_s
            facilities.borrower.note_start()
        return enclosure.unenforced | warnings

    def _hand_over(self, fds_by_number: dict[int, int], terminal_number: int | None) -> None:
        """Make a command's streams usable by the user that it runs as."""
        plan = self.facilities.view.plan
        owner = plan.owner
        if plan.ids:
            share_streams(fds_by_number)
            if plan.ids.uid != os.geteuid():
                owner = (plan.ids.uid, plan.ids.gid)
        hand_over_streams(fds_by_number, terminal_number, owner)

    def _spawn_request(self, command: Command, has_cgroup_fd: bool) -> Spawn:
        spec = command.spec
        box = self.facilities.enclosure
        # Files in a tmpfs stay in memory when processes are killed, and their inodes add to that.
        shared_bytes = box.limits.get("memory_bytes", NEVER) - 1.25 * self.facilities.tmpfs.used_bytes
        room_bytes = min(shared_bytes, command.enclosure.limits.get("memory_bytes", NEVER))
        # During posix_spawn the spawner has the command's OOM score, and the command may run before it gets its own
        # back. In a scope, only a lasting box keeps the two under different limits.
        shares_spawners_limit = bool(box.unit) and not box.order.has_parts
        has_terminal = spec.streams.terminal_number is not None
        return Spawn(
            argv=spec.argv,
            extra_env=spec.extra_env,
            folder=command.folder,
            numbers=spec.streams.numbers,
            terminal_number=spec.streams.terminal_number,
            rlimits={**command.plan.rlimits, **box.backstops(), **command.enclosure.backstops()},
            oom_score=FIRST_VICTIM if spec.is_waited_for and not self._is_spared(command) else LATER_VICTIM,
            has_cgroup_fd=has_cgroup_fd,
            needs_fork=room_bytes < ROOM_TO_SPAWN_BYTES or shares_spawners_limit,
            joins_callers_group=not (command.is_part or self.spec.policy.new_session or has_terminal),
            ignores_hangup=command.is_part and spec.is_waited_for and has_terminal,
            user=spec.user,
            has_job_control=spec.streams.has_job_control,
        )

    def _is_spared(self, command: Command) -> bool:
        """Whether the OOM killer is to prefer the processes that this command starts to the command itself."""
        # The score counts at a pool's ceiling too, where a smaller neighbour would be killed in this run's place.
        return command.outlives_its_commands and not self.spec.pool

    def _weigh_session(self, command: Command) -> None:
        """Without a session of its own, the command shares its caller's, which must stay as it is."""
        if self.spec.policy.priority != "normal" and (command.is_part or self.spec.policy.new_session):
            self.loop.add(self.facilities.enclosure.weigh_session(command.tree.root))

    def _blame_view(self, command: Command) -> None:
        """After a failed start, raise a better error if the view is the cause. Otherwise the spawner knows best."""
        plan = self.facilities.view.plan
        try:
            plan.check_program(command.spec.argv[0], {**plan.env, **(command.spec.extra_env or {})}, command.folder)
        except OSError as error:
            if isinstance(error, errors.SandboxPolicyError):
                raise

    def _started(self, command: Command, warnings: dict[str, str], fallback: str | None) -> Started:
        return Started(
            pid=command.tree.root,
            unit=command.enclosure.unit,
            cgroup=command.enclosure.cgroup,
            isolation=self.facilities.view.plan.isolation,
            enforced=command.enforced() | self.facilities.enforced,
            unenforced=warnings,
            fallback=fallback,
        )

    def _run(self, main: Steps[Any]) -> Any:
        """Run the loop for as long as the box is open."""
        facilities = self.facilities
        loop = self.loop
        events = self._watch_events(facilities.enclosure, self._stir)
        loop.on_signal[signal.SIGIO] = self._take_sigio
        loop.add(self._attend())
        loop.add(facilities.stops.watch(lambda: self._interrupt("cancelled", "systemd"), self._has_runs))
        for task in facilities.container.tasks(self.roster.started):
            loop.add(task)
        loop.add(self._sampler.watch())
        loop.add(self._watch_helpers(events))
        loop.add(self._let_backend_rest())
        loop.add(self._levels.watch(facilities.enclosure, lambda: self.roster.commands))
        if facilities.borrower:
            loop.add(facilities.borrower.watch())
            loop.on_signal[accounts.RING] = facilities.borrower.wake
        try:
            return loop.run(main)
        except errors.EXPECTED as error:  # It must not reach the caller as "never started".
            raise RuntimeError("The keeper failed in mid-run.") from error
        finally:
            del loop.on_signal[signal.SIGIO]
            loop.on_signal.pop(accounts.RING, None)
            for fd in events:
                loop.forget(fd)

    def _watch_events(self, enclosure: Enclosure, then: Callable[[], None]) -> list[int]:
        def take(fd: int) -> None:
            enclosure.rearm(fd)
            then()

        events = enclosure.events()
        for fd, mask in events.items():
            self.loop.watch(fd, functools.partial(take, fd), mask)
        return list(events)

    def _note_change(self, command: Command) -> None:
        self._sampler.expect(command)
        if self.facilities.borrower:
            self.facilities.borrower.note_change()
        self.loop.stir()

    def _leave_note(self, note: str) -> None:
        """Keep a note on a background process for the next result."""
        raise NotImplementedError

    def _has_runs(self) -> bool:
        return True

    def _stir(self) -> None:
        """One of the event files of the box's own cgroup has changed."""
        self._is_stirred = True
        if self.facilities.borrower:
            self.facilities.borrower.note_event()
        for command in self.roster.started():
            if command.is_live:
                command.look()

    def _watch_helpers(self, events: list[int]) -> Steps[None]:
        """Notice the stop of the box's unit, and the death of its anchor, spawner or init."""
        facilities = self.facilities
        was_lost = False
        while True:
            is_newly_lost = facilities.starter.is_lost and not was_lost
            if is_newly_lost or (self._is_stirred and facilities.enclosure.unit):
                self._is_stirred = False
                was_lost = facilities.starter.is_lost
                interruption = yield from facilities.stops.interruption(facilities.starter, final=False)
                if interruption:
                    if interruption.outcome == "cancelled":
                        self.listing.note_stop("systemd")
                    elif facilities.enclosure.unit:  # A dead anchor's socket stays readable.
                        self.loop.forget(events[-1])
                    self._interrupt(*interruption)
                self.loop.stir()
            yield NEVER

    def _interrupt(self, outcome: str, who: str) -> None:
        """Something outside Governor has ended the box."""
        for command in self.roster.started():
            command.look()  # An OOM kill comes first, since it can be what took a helper.
            command.cancel(who, has_grace=outcome == "cancelled", outcome=outcome)

    def _let_backend_rest(self) -> Steps[None]:
        """Once a box has lived for a moment, let go of what only a launch needs."""
        yield from pause(_REST_AFTER_S)
        self.facilities.backend.rest()

    def _take_sigio(self) -> None:
        self.loop.add(self._republish())
        self.loop.add(self.facilities.git.save_leased())

    def _republish(self) -> Steps[None]:
        """Something in the state folder was deleted, and perhaps our entry with it."""
        yield from pause(_REPUBLISH_AFTER_S)
        self.listing.publish()

    def _attend(self) -> Steps[None]:
        peers = self.site.peers
        while True:
            while peers.inbox:
                letter = peers.take()
                if not letter:
                    break
                self._handle(*letter)
            while peers.have_left:
                self._note_leaving(peers.have_left.pop())
            yield NEVER

    def _note_leaving(self, peer: Peer) -> None:
        self.facilities.network.note_leaving(peer)
        self.site.peers.close(peer)

    def _handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Control):
            self.loop.add(self._answer(peer, message))
        elif isinstance(message, (Join, Members, OwnNetwork)):
            self.loop.add(self.facilities.network.serve(peer, message))
        elif isinstance(message, (Stop, Signal, OutputSeen)) and message.run_id in self.roster.commands:
            self.roster.commands[message.run_id].hear(message)
            self.loop.stir()

    def _answer(self, peer: Peer, request: Control) -> Steps[None]:
        try:
            if request.action in ("terminate", "kill"):
                self._stop(request.run_id, request.argument or "the caller", request.action == "terminate")
                self._awaiting_end.append((peer, request.run_id))
            elif request.action == "status":
                peer.tell(Value(self._status(request.run_id)))
            else:
                yield from until(lambda: request.run_id not in self._steered)
                self._steered.add(request.run_id)
                try:
                    answer = yield from self._steer(request)
                    peer.tell(Value(answer))
                finally:
                    self._steered.remove(request.run_id)
                    if self.facilities.borrower:
                        self.facilities.borrower.note_change()
                    self.loop.stir()
        except errors.EXPECTED as error:
            peer.tell(Error.of(error))

    def _stop(self, run_id: str, who: str, has_grace: bool) -> None:
        self._command(run_id).stop(who, has_grace)

    def _status(self, run_id: str) -> dict[str, Any]:
        command = self._command(run_id)
        status = command.status()
        loan = self.facilities.borrower.status() if self.facilities.borrower and not command.is_part else {}
        network = self.facilities.network.status()
        return status | loan | network | {"enforced": status["enforced"] | self.facilities.enforced}

    def _steer(self, request: Control) -> Steps[object]:
        """Pause a command, resume it or change its limits."""
        command = self._command(request.run_id)
        if command.is_ending:
            raise ProcessLookupError(errno.ESRCH, f"Run {request.run_id} is ending")
        if request.action == "pause":
            yield from command.pause()
        elif request.action == "resume":
            if command.is_box_paused:
                raise errors.SandboxNotAvailable(f"Its whole sandbox is paused. Resume that: {self.spec.id}.")
            check_thawable(command.enclosure)
            command.resume()
        else:
            if command.is_part and request.argument.keys() & OPENINGS:
                raise errors.SandboxPolicyError(
                    f"A sandbox's commands share its network. Change that of the sandbox itself: {self.spec.id}."
                )
            change = command.enclosure.change if command.is_part else self.facilities.change_limits
            yield from self._update(request.argument, lambda limits: command.update(limits, change))
            self.listing.publish()
        return None

    def _update(self, changes: dict[str, Any], change_limits: Callable[[Limits], Steps[None]]) -> Steps[None]:
        """Change the openings of the network and the limits, or else raise and change neither."""
        openings = {name: value for name, value in changes.items() if name not in CHANGEABLE}
        limits = {name: value for name, value in changes.items() if name in CHANGEABLE}
        if openings:
            yield from self.facilities.network.change(openings, change_limits(limits) if limits else None)
            self._inquest.enforced = self.facilities.enforced
        else:
            yield from change_limits(limits)

    def _command(self, run_id: str) -> Command:
        command = self.roster.commands.get(run_id)
        if command is None or not command.is_live:
            raise ProcessLookupError(errno.ESRCH, f"Run {run_id} has ended")
        return command

    def _answer_those_awaiting(self, run_id: str) -> None:
        """Tell those who asked for the end of that run that it is gone and recorded."""
        for peer, awaited in self._awaiting_end:
            if awaited == run_id:
                peer.tell(Value())
        self._awaiting_end = [pair for pair in self._awaiting_end if pair[1] != run_id]

    def _vacate(self) -> None:
        """Leave the keeper's site ready for the next box."""
        self.site.entry.clear()
        self._answer_those_awaiting(self.spec.id)
        self.site.peers.close_others()


def _spawner_may_clone(spec: BoxSpec) -> bool:
    """Whether the spawner can start a command straight in its cgroup, with clone3."""
    if "user_namespaces" in spec.policy.deny_syscalls:
        return False  # That group takes clone3 with it.
    if spec.image and owner_of(spec.policy.writable) not in (None, (0, 0)):
        return False  # The spawner is then that owner, and only a descriptor of root's opens the cgroup.
    # The same goes for an image's root that has traded ids with its user.
    return not (spec.image and spec.image.get("user_ids"))


def check_thawable(enclosure: Enclosure) -> None:
    folder = enclosure.frozen_from_above()
    if folder:
        raise errors.SandboxNotAvailable(f"{folder} was frozen from outside. Thaw that, as with `systemctl thaw`.")
