"""What every box does: it starts commands in its place, watches them, and serves the requests that come for them."""

from __future__ import annotations

import errno
import functools
import os
import signal
from collections.abc import Callable
from typing import Any

from governor import errors
from governor._isolation.owner import hand_over_streams, owner_of, share_streams
from governor._keeper.box.place import Place
from governor._keeper.box.sampler import Sampler
from governor._keeper.command import filters
from governor._keeper.command.command import LATER_VICTIM, Command, Reports
from governor._keeper.command.plan import check_logs
from governor._keeper.memory.ceilings import Ceilings
from governor._keeper.processes.peers import Peer
from governor._keeper.processes.site import Site
from governor._keeper.processes.starters import DirectStarter
from governor._limits.base import Enclosure
from governor._linux.spawn import FIRST_VICTIM, ROOM_TO_SPAWN_BYTES
from governor._linux.waiting import NEVER, Steps, pause, until
from governor._policy.limits import checked_changes
from governor._pool import accounts
from governor._protocol.connection import Message
from governor._protocol.messages import Control, Error, OutputSeen, Signal, Started, Stop, Value
from governor._protocol.spawning import Spawn, Spawned
from governor._protocol.specs import BoxSpec
from governor._state import journal

RECORDS_COMMANDS = journal.records_commands()
CALLER_GAVE_UP = "its caller, which gave up on it or died"
_REST_AFTER_S = 0.25
_REPUBLISH_AFTER_S = 0.5  # Sooner would get in the way of the `rm -r` that is still at work.

Spawning = Callable[[Spawn], Steps[Spawned]]


class Box:
    _sampler: Sampler

    def __init__(self, spec: BoxSpec, site: Site, command_text: str | None) -> None:
        self.spec = spec
        self.site = site
        self.loop = site.loop
        self.place = Place(spec, site, command_text)
        self._ceilings = Ceilings(self.place)
        self._reports = Reports(self._note_change, self._ceilings.note_kernels_hit, self._leave_note, self.loop.add)
        self._steered: set[str] = set()  # The runs, or the whole box, that a pause or an update is under way for.
        self._awaiting_end: list[tuple[Peer, str]] = []
        self._is_stirred = False
        self._may_clone = "user_namespaces" not in spec.policy.deny_syscalls  # That group takes clone3 with it.
        if spec.image and owner_of(spec.policy.writable) not in (None, (0, 0)):
            self._may_clone = False  # The spawner is then that owner, and only a descriptor of root's opens the cgroup.
        if spec.image and spec.image.get("user_ids"):
            self._may_clone = False  # The same goes for an image's root that has traded ids with its user.

    def _launch(
        self, command: Command, fds: list[int], start: Callable[[Spawn, Spawning], Steps[Spawned]] | None = None
    ) -> Steps[dict[str, str]]:
        """Start it, and close those of `fds` that the keeper doesn't need. Returns any warnings.

        `start` may change the request, or make it more than once.
        """
        place, spec, streams, enclosure = self.place, command.spec, command.spec.streams, command.enclosure
        by_number = dict(zip(streams.numbers, fds, strict=False))
        files = {number: by_number[number] for number in streams.file_numbers}
        warnings = {**command.plan.warnings, **check_logs(command.limits, files), **place.plan.warnings_for(spec.argv)}
        if ids := place.plan.ids:
            share_streams(by_number)
        owner = (ids.uid, ids.gid) if ids and ids.uid != os.geteuid() else place.plan.owner
        hand_over_streams(by_number, streams.terminal_number, owner)
        command.pipes = filters.pipes_among(by_number.values())
        command.container_times = place.container.times_enforced()
        place.commands[spec.run_id] = command
        place.tmpfs.add(command)
        cgroup_fd = None if isinstance(place.starter, DirectStarter) else enclosure.cgroup_fd(self._may_clone)
        # Files in a tmpfs stay in memory when processes are killed, and their inodes add to that.
        shared_bytes = place.enclosure.limits.get("memory_bytes", NEVER) - 1.25 * place.tmpfs.used_bytes
        has_terminal = streams.terminal_number is not None
        request = Spawn(
            argv=spec.argv,
            extra_env=spec.extra_env,
            folder=command.folder,
            numbers=streams.numbers,
            terminal_number=streams.terminal_number,
            rlimits={**command.plan.rlimits, **place.enclosure.backstops(), **enclosure.backstops()},
            oom_score=FIRST_VICTIM if spec.is_waited_for else LATER_VICTIM,
            has_cgroup_fd=cgroup_fd is not None,
            is_short_of_memory=min(shared_bytes, enclosure.limits.get("memory_bytes", NEVER)) < ROOM_TO_SPAWN_BYTES,
            joins_callers_group=not (self.spec.is_lasting or self.spec.policy.new_session or has_terminal),
            ignores_hangup=self.spec.is_lasting and spec.is_waited_for and has_terminal,
            user=spec.user,
        )
        sent = [*by_number.values(), *([] if cgroup_fd is None else [cgroup_fd])]

        def spawn(request: Spawn) -> Steps[Spawned]:
            return place.starter.spawn(request, sent, command.tree)

        if place.borrower:
            yield from place.borrower.prepare_start()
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
        if place.borrower:
            command.boxs_held_s_at_start = place.borrower.held_s
            place.borrower.note_start()
        return enclosure.unenforced | warnings

    def _weigh_session(self, command: Command) -> None:
        """Without a session of its own, the command shares its caller's, which must stay as it is."""
        if self.spec.policy.priority != "normal" and (self.spec.is_lasting or self.spec.policy.new_session):
            self.loop.add(self.place.enclosure.weigh_session(command.tree.root))

    def _blame_view(self, command: Command) -> None:
        """After a failed start, raise a better error if the view is the cause. Otherwise the spawner knows best."""
        plan = self.place.plan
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
            isolation=self.place.plan.isolation,
            enforced=command.enforced() | self.place.enforced,
            unenforced=warnings,
            fallback=fallback,
        )

    def _run(self, main: Steps[Any]) -> Any:
        """Run the loop for as long as the box's place exists."""
        place, loop = self.place, self.loop
        events = self._watch_events(place.enclosure, self._stir)
        loop.on_signal[signal.SIGIO] = self._take_sigio
        loop.add(self._attend())
        loop.add(place.stops.watch(lambda: self._interrupt("cancelled", "systemd"), self._has_runs))
        for task in (*place.container.tasks(place.started), self._sampler.watch(), self._watch_helpers(events)):
            loop.add(task)
        loop.add(self._let_backend_rest())
        loop.add(place.levels.watch(place.enclosure, lambda: place.commands))
        if place.borrower:
            loop.add(place.borrower.watch())
            loop.on_signal[accounts.RING] = place.borrower.wake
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

        for fd, mask in (events := enclosure.events()).items():
            self.loop.watch(fd, functools.partial(take, fd), mask)
        return list(events)

    def _note_change(self, command: Command) -> None:
        self._sampler.expect(command)
        if self.place.borrower:
            self.place.borrower.note_change()
        self.loop.stir()

    def _leave_note(self, note: str) -> None:
        """A one-off run has no later result to put it in."""

    def _has_runs(self) -> bool:
        return True

    def _stir(self) -> None:
        """One of the event files of the box's own cgroup has changed."""
        self._is_stirred = True
        if self.place.borrower:
            self.place.borrower.note_event()
        for command in self.place.started():
            if command.is_live:
                command.look()

    def _watch_helpers(self, events: list[int]) -> Steps[None]:
        """Notice the stop of the box's unit, and the death of its anchor, spawner or init."""
        place, was_lost = self.place, False
        while True:
            if (self._is_stirred and place.enclosure.unit) or place.starter.is_lost > was_lost:
                self._is_stirred, was_lost = False, place.starter.is_lost
                if interruption := (yield from place.interruption(final=False)):
                    if interruption[0] == "cancelled":
                        place.note_stop("systemd")
                    elif place.enclosure.unit:  # A dead anchor's socket stays readable.
                        self.loop.forget(events[-1])
                    self._interrupt(*interruption)
                self.loop.stir()
            yield NEVER

    def _interrupt(self, outcome: str, who: str) -> None:
        """Something outside Governor has ended the box."""
        for command in self.place.started():
            command.look()  # An OOM kill comes first, since it can be what took a helper.
            command.cancel(who, has_grace=outcome == "cancelled", outcome=outcome)

    def _let_backend_rest(self) -> Steps[None]:
        """Once a box has lived for a moment, let go of what only a launch needs."""
        yield from pause(_REST_AFTER_S)
        self.place.backend.rest()

    def _take_sigio(self) -> None:
        self.loop.add(self._republish())
        self.loop.add(self.place.git.save_leased())

    def _republish(self) -> Steps[None]:
        """Something in the state folder was deleted, and perhaps our entry with it."""
        yield from pause(_REPUBLISH_AFTER_S)
        self.place.publish()

    def _attend(self) -> Steps[None]:
        peers = self.site.peers
        while True:
            while peers.inbox and (letter := peers.take()):
                self._handle(*letter)
            while peers.have_left:
                self._note_leaving(peers.have_left.pop())
            yield NEVER

    def _note_leaving(self, peer: Peer) -> None:
        self.site.peers.close(peer)

    def _handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Control):
            self.loop.add(self._answer(peer, message))
        elif isinstance(message, (Stop, Signal, OutputSeen)) and (command := self.place.commands.get(message.run_id)):
            command.hear(message)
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
                    peer.tell(Value((yield from self._steer(request))))
                finally:
                    self._steered.remove(request.run_id)
                    if self.place.borrower:
                        self.place.borrower.note_change()
                    self.loop.stir()
        except errors.EXPECTED as error:
            peer.tell(Error.of(error))

    def _stop(self, run_id: str, who: str, has_grace: bool) -> None:
        self._command(run_id).stop(who, has_grace)

    def _status(self, run_id: str) -> dict[str, Any]:
        status = self._command(run_id).status()
        loan = self.place.borrower.status() if self.place.borrower and not self.spec.is_lasting else {}
        return status | loan | {"enforced": status["enforced"] | self.place.enforced}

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
            change = command.enclosure.change if self.spec.is_lasting else self.place.change_limits
            yield from command.update(checked_changes(request.argument), change)
            self.place.publish()
        return None

    def _command(self, run_id: str) -> Command:
        command = self.place.commands.get(run_id)
        if command is None or not command.is_live:
            raise ProcessLookupError(errno.ESRCH, f"Run {run_id} has ended")
        return command

    def _answer_those_awaiting(self, run_id: str) -> None:
        """That run is gone and recorded."""
        for peer, awaited in self._awaiting_end:
            if awaited == run_id:
                peer.tell(Value())
        self._awaiting_end = [pair for pair in self._awaiting_end if pair[1] != run_id]

    def _vacate(self) -> None:
        """Leave the keeper's site ready for the next box."""
        self.site.entry.clear()
        self._answer_those_awaiting(self.spec.id)
        self.site.peers.close_others()


def check_thawable(enclosure: Enclosure) -> None:
    if folder := enclosure.frozen_from_above():
        raise errors.SandboxNotAvailable(f"{folder} was frozen from outside. Thaw that, as with `systemctl thaw`.")
