"""A lasting box: many commands in one place, from `Open` until it is closed, left idle or lost."""

from __future__ import annotations

import os
import time

from governor import errors
from governor._keeper.box import Box
from governor._keeper.ceilings import Ceilings
from governor._keeper.command import KILL_AGAIN_S, OUT_OF_REACH_S, check_thawable
from governor._keeper.discard import Discarder
from governor._keeper.folders import Folders
from governor._keeper.member import Member
from governor._keeper.plan import Plan
from governor._keeper.spawner_link import LOST, SpawnerLink
from governor._kernel import procfs
from governor._kernel.branches import Branch, Census
from governor._kernel.tree import kill, note_reaped_writes
from governor._kernel.waiting import NEVER, finish, until
from governor._limits.base import KILL_WAIT_S, Order
from governor._protocol import messages
from governor._protocol.messages import (
    Attach,
    Discard,
    Error,
    FileDone,
    Gone,
    Opened,
    OpenFile,
    Pause,
    Resume,
    Start,
    Value,
)
from governor._protocol.spawning import OpenInView
from governor._values.limits import checked_changes, in_force
from governor._values.quantities import format_time
from governor._verdict.evidence import UNKNOWN_USAGE

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    from governor._keeper.command import Command
    from governor._keeper.peers import Peer
    from governor._keeper.site import Site
    from governor._kernel.waiting import Steps
    from governor._limits.base import Backend, Enclosure
    from governor._protocol.connection import Message
    from governor._protocol.messages import Control
    from governor._protocol.specs import BoxSpec
    from governor._verdict.evidence import Neighbours
else:
    import _signal as signal

_MOST_NOTES = 5
_MOST_LISTED = 200  # Background processes in a status.


class LastingBox(Box):
    spawner: SpawnerLink
    folders: Folders

    def __init__(self, spec: BoxSpec, site: Site) -> None:
        super().__init__(spec, site, None)
        self.census = Census(self.tree, spec.id)
        self.ceilings = Ceilings(self)
        self.members: list[Member] = []  # Commands that have yet to end, and those with background processes.
        self.swap_bytes = spec.policy.swap_bytes  # It is among the limits only while there is one on memory.
        self.full_tmpfs: tuple[str, int] | None = None  # As it was last seen.
        self._discarder = Discarder(site.loop)
        self._shell: str | None = None
        self._plan_enforced: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        self._with_a_file: set[Peer] = set()
        self._files_part: Enclosure | None = None
        self._opened_at = self._idle_since = time.monotonic()
        self._paused_at = 0.0
        self._scratch: str | None = None
        self._used = {"cpu_s": 0.0, "write_bytes": 0}  # By the members that have gone.
        self.is_steered = False
        self._ending: tuple[str, str, bool] | None = None  # The commands' outcome, who asked, and whether with grace.
        self._why_gone = ""
        self._last_words: tuple[str, ...] = ()

    def carry_out(self, backend: Backend | Exception) -> Gone:
        """Raises one of EXPECTED only if it never opened."""
        try:
            self._open(backend)
        except errors.EXPECTED as error:
            self._give_up(error)
            raise
        except Exception as error:
            raise self._give_up_unexpectedly(error) from None
        self.site.peers.caller.tell(self._opened()._replace(unenforced=self._warnings(), fallback=self._fallback()))
        self._run(self._follow())
        self._remove()
        gone = Gone(self._why_gone, self._last_words)
        self.answer_those_awaiting(self.spec.id)
        for peer in self.site.peers.others:
            peer.tell(gone)
        self._vacate()
        return gone

    def publish(self) -> None:
        running = [command.description for command in self.commands.values()]
        self.site.entry.publish(self.description | {"commands": running})

    def admit(self) -> Steps[None]:
        """Raises unless one more command can start."""
        yield from self.ceilings.make_room()
        self.check_open()

    def note_refusal(self) -> None:
        self.ceilings.note_refusal()

    def neighbours_of(self, member: Member) -> Neighbours:
        return self.ceilings.neighbours_of(member)

    def check_view(self) -> None:
        """A holder that dies takes every command with it, and that can be known before its own end is."""
        if self.census.discarder and procfs.is_dying(self.census.discarder):
            self._note_lost_view()
            self.loop.stir()

    def gone(self) -> errors.SandboxGone | None:
        return errors.SandboxGone(self._why_gone) if self._ending else None

    def check_open(self) -> None:
        if error := self.gone():
            raise error

    def note_start(self, member: Member) -> None:
        self.ceilings.expect_growth()
        self.loop.stir()
        if self._ending:
            self._end_member(member)

    def note_verdict(self, member: Member) -> None:
        del self.commands[member.spec.run_id]
        self._idle_since = time.monotonic()
        self.publish()
        if not member.peer.is_there:
            self.site.peers.have_left.append(member.peer)
            self.loop.stir()

    def note_gone(self, member: Member) -> None:
        if member.main_pid:
            self._used["cpu_s"] += member.tree.cpu_s()
            self._used["write_bytes"] += member.tree.written_bytes() or 0
        member.is_in_background = False
        self.census.drop(member.tree)
        self.ceilings.note_gone(member)

    def leave_note(self, note: str) -> None:
        """For the next result's message."""
        if len(self._notes) < _MOST_NOTES:
            self._notes[note] = None

    def take_notes(self) -> tuple[str, ...]:
        for member in self.members:
            if member.is_in_background and member.enclosure.cgroup:  # The kernel announces a kill up to 10 ms late.
                member.look()
        notes, self._notes = tuple(self._notes), {}
        return notes

    def interruption(self, final: bool) -> Steps[tuple[str, str] | None]:
        if was_lost := self._is_lost():  # The SIGTERM of a stop ends bwrap too.
            yield from self.stops.await_signal()
        found = yield from super().interruption(final or was_lost)
        return found or (("lost", LOST) if self._is_lost() else None)

    def _open(self, backend: Backend | Exception) -> None:
        self._plan(backend, kill_all_on_oom=False)
        plan = Plan(self.limits, self.spec.rlimits, self.census.strays.mark)
        self.unenforced |= plan.unenforced
        self._plan_enforced = plan.enforced
        self._commit()
        self._undo += [self._discarder.close, self._kill_helpers]
        self.spawner = SpawnerLink(self.isolation, self.loop, self.census)
        self._undo.append(self.spawner.close)
        self.tree.helpers = (self.spawner.pid,)
        self.enclosure.open(self.spawner.pid)
        self.isolation.open(self.tree)
        holder_pid = self.census.discarder = self.isolation.holder_pid
        self.census.adopters = (self.spawner.pid, holder_pid) if holder_pid else (self.spawner.pid,)
        self._shell = self.spawner.enter(holder_pid, plan.rlimits)
        self.folders = Folders(self.isolation, self._shell, self._make_scratch)
        if holder_pid:
            self._listen_inside(holder_pid)

    def _make_scratch(self) -> str:
        self._scratch = self._scratch or super()._make_scratch()
        return self._scratch

    def _opened(self) -> Opened:
        spec, place = self.spec, (self.enclosure.unit, self.enclosure.cgroup, self.isolation.name)
        return Opened(
            spec.id, spec.agent, self.backend.name, spec.policy, self.isolation.workdir, self._shell, *place, {}, None
        )

    def _follow(self) -> Steps[None]:
        lost_fd = self.isolation.lost_fd
        if lost_fd is not None:
            self.loop.watch(lost_fd, self._note_lost_view)
        # Without isolation a command can stop its parent, and then nothing would start or be reaped.
        self.loop.on_signal[signal.SIGCHLD] = lambda: self.spawner.is_alive and kill(self.spawner.pid, signal.SIGCONT)
        self.loop.add(self.ceilings.watch())
        idle_s = self.spec.idle_seconds or NEVER
        while not self._ending:
            idle_at = NEVER if self.commands or self._with_a_file or self.is_paused else self._idle_since + idle_s
            if self._is_lost():
                self._interrupt(*(yield from self.interruption(final=True)) or ("lost", LOST))
            elif not self.site.peers.caller.is_there:
                self._end("cancelled", "the end of its sandbox's maker", False, "the process that made it has ended")
            elif time.monotonic() >= idle_at and self.enclosure.is_frozen():  # As by `systemctl freeze`.
                self._idle_since = time.monotonic()
            elif time.monotonic() >= idle_at:
                self._end("cancelled", "the end of its sandbox", True, f"it was idle for {format_time(idle_s)}")
            else:
                yield idle_at
        yield from until(lambda: not self.members and not self.is_steered)
        self.loop.forget(lost_fd or -1)
        self._last_words = yield from self.git.check(is_last=True)

    def _with_processes(self) -> list[Command]:
        return [member for member in self.members if member.is_live or member.is_in_background]

    def _is_lost(self) -> bool:
        return not self.spawner.is_alive or (self.isolation.holder_pid is not None and not self.census.discarder)

    def _note_lost_view(self) -> None:
        self.loop.forget(self.isolation.lost_fd or -1)
        self.census.discarder = None

    def _end(self, outcome: str, who: str, has_grace: bool, why: str) -> None:
        self._why_gone = self._why_gone or f"The sandbox {self.spec.id} has ended: {why}. Open another."
        self._ending = (outcome, who, has_grace)
        self._thaw()
        for member in self.members:
            if member.is_live or member.is_in_background:
                self._end_member(member)
        self.loop.stir()

    def _end_member(self, member: Member) -> None:
        assert self._ending
        outcome, who, has_grace = self._ending
        member.stopped_by = member.stopped_by if member.stopped_for else who
        member.end(outcome, member.limits["grace_seconds"] if has_grace else 0, send_sigterm=who != "systemd")

    def _interrupt(self, outcome: str, who: str) -> None:
        is_lost = outcome == "lost"
        self._end(outcome, who, not is_lost, LOST if is_lost else f"it was stopped by {who}")

    def _kill_helpers(self) -> None:
        """And any process that no command could be found for."""
        self.loop.run(self._until_empty())
        self.has_survivors = not self.tree.is_empty()
        note_reaped_writes()
        if self._files_part:
            finish(self._files_part.remove_part())

    def _until_empty(self) -> Steps[None]:
        tree, began = self.tree, time.monotonic()
        while not tree.is_empty():
            waited_s = time.monotonic() - began
            in_reach = tree.kill(thorough=waited_s > 0.2)
            if waited_s > (KILL_WAIT_S if in_reach else OUT_OF_REACH_S):
                return
            yield from until(tree.is_empty, KILL_AGAIN_S)

    def _stir(self) -> None:
        super()._stir()
        self.ceilings.must_look = True

    def _note_leaving(self, peer: Peer) -> None:
        self._note_file_done(peer)
        if not any(command.peer is peer for command in self.commands.values()):  # Otherwise it awaits the result.
            super()._note_leaving(peer)

    def _note_file_done(self, peer: Peer) -> None:
        if peer in self._with_a_file:
            self._with_a_file.remove(peer)
            self._idle_since = time.monotonic()

    def _handle(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Start):
            if self.network:
                self.network.catch_up()
            fds = peer.connection.take_fds(len(message.command.streams.numbers))
            member = Member(self, message.command, peer, fds, message.changes_folder)
            self.commands[message.command.run_id] = member
            self.members.append(member)
            self.loop.add(member.carry_out())
        elif isinstance(message, Discard):
            for fd in peer.connection.take_fds(message.count):
                self._discarder.add(fd)
        elif isinstance(message, OpenFile):
            self._with_a_file.add(peer)
            self.loop.add(self._open_file(peer, message))
        elif isinstance(message, FileDone):
            self._note_file_done(peer)
        elif isinstance(message, messages.Publish):
            self.loop.add(self._publish_port(peer, message.argument))
        elif isinstance(message, Attach) and message.sandbox == self.spec.id:
            peer.tell(self._opened())
        else:
            super()._handle(peer, message)

    def _publish_port(self, peer: Peer, port: int) -> Steps[None]:
        try:
            self.check_open()
            if not self.spec.policy.deny_network:
                raise errors.SandboxPolicyError(
                    "publish is an opening in a closed network. Without deny_network, its ports are the host's already."
                )
            if not (holder_pid := self.isolation.holder_pid):
                raise errors.SandboxNotAvailable("publish needs bubblewrap, and this sandbox has only Landlock.")
            peer.tell(Value((yield from self._opened_network().publish(port, holder_pid))))
        except errors.EXPECTED as error:
            peer.tell(Error.of(error))

    def _open_file(self, peer: Peer, request: OpenFile) -> Steps[None]:
        try:
            needs_cgroup = bool(request.size_to_write and self.enclosure.cgroup)
            yield from until(lambda: not (needs_cgroup and self.is_paused))
            yield from self.isolation.mend_view(self.tree)
            self.check_open()
            if needs_cgroup and not self._files_part:  # Its processes live for a moment, and are not watched.
                order = Order("files", "", {}, self.enclosure.order.pool, 0, False, False)
                self._files_part = self.enclosure.part(order, Branch(self.census, 0))
            cgroup_fd = self._files_part.cgroup_fd() if needs_cgroup and self._files_part else None
            path = os.fsencode(self.folders.resolve(os.fsdecode(request.path)))
            fds = [] if cgroup_fd is None else [cgroup_fd]
            fd = yield from self.spawner.open_file(OpenInView(path, request.size_to_write, bool(fds)), fds)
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
            self._end("cancelled", "the closing of its sandbox", has_grace, "it was closed")
        else:
            self._end("cancelled", who, has_grace, f"it was stopped by {who}")

    def _status(self, run_id: str) -> dict[str, Any]:
        if run_id != self.spec.id:
            return super()._status(run_id)
        if not self.is_steered:
            self._refresh_limits()
        now, (memory_bytes, tasks) = time.monotonic(), self.enclosure.current()
        is_frozen = self.is_paused or self.enclosure.is_frozen()
        return self.description | {
            "state": "ending" if self._ending else "paused" if is_frozen else "running",
            "pid": None,
            "duration_s": now - self._opened_at,
            "idle_s": None if self.commands else self._idle_s(),
            "enforced": self.enclosure.enforced | self.isolation.enforced | self._plan_enforced,
            "usage": self._usage(),
            "hits": [],
            "memory_bytes": memory_bytes,
            "tasks": tasks,
            "commands": [command.status() for command in self.commands.values() if command.is_live],
            "background": self._background(),
        }

    def _idle_s(self) -> float:
        """The idle clock stands still during a pause."""
        return max((self._paused_at if self.is_paused else time.monotonic()) - self._idle_since, 0)

    def _usage(self) -> dict[str, Any]:
        trees = [member.tree for member in self.members if member.is_live or member.is_in_background]
        usage = UNKNOWN_USAGE | self.enclosure.usage()
        if procfs.COUNTS_WRITES:
            usage["write_bytes"] = self._used["write_bytes"] + sum(tree.written_bytes() or 0 for tree in trees)
        if not self.enclosure.cgroup:  # The whole tree's figure would count the helpers, and lose the orphans.
            usage["cpu_s"] = self._used["cpu_s"] + sum(tree.cpu_s() for tree in trees)
        return usage

    def _background(self) -> list[dict[str, Any]]:
        found = [
            (member.spec.run_id, process)
            for member in self.members
            if member.is_in_background
            for process in member.tree.last_members()
            if process.is_alive
        ]
        return [
            {
                "run_id": run_id,
                "pid": process.pid,
                "name": procfs.name(process.pid).decode(errors="replace"),
                "memory_bytes": sum(procfs.resident_bytes(process.live_task)),
            }
            for run_id, process in found[:_MOST_LISTED]
        ]

    def _steer(self, request: Control) -> Steps[None]:
        if request.run_id != self.spec.id:
            yield from super()._steer(request)
            return
        yield from until(lambda: not self.is_steered)
        self.check_open()
        self.is_steered = True
        try:
            if isinstance(request, Pause):
                yield from self._pause()
            elif isinstance(request, Resume):
                check_thawable(self.enclosure)
                self._thaw()
            else:
                yield from self._update(checked_changes(request.argument))
        finally:
            self.is_steered = False
            self.loop.stir()

    def _pause(self) -> Steps[None]:
        self._paused_at = self._paused_at if self.is_paused else time.monotonic()
        self.is_paused = True
        try:
            yield from until(lambda: not self.spawner.is_busy, KILL_WAIT_S)  # What it is starting must be paused too.
            yield from self.enclosure.freeze()
        except BaseException:
            self.is_paused = False
            raise
        for command in self.commands.values():
            if command.is_live:
                command.stop_clock(self.is_paused)

    def _thaw(self) -> None:
        self._idle_since = time.monotonic() - self._idle_s()
        was_paused, self.is_paused = self.is_paused, False
        if was_paused:
            self.enclosure.thaw()
            for command in self.commands.values():
                if command.is_live:
                    command.enclosure.thaw()
                    command.stop_clock(False)

    def _update(self, changes: dict[str, Any]) -> Steps[None]:
        """New ceilings hold at once. New budgets are for the commands that start from now on."""
        self._refresh_limits()
        wanted = {"swap_bytes": self.swap_bytes} | self.limits | changes
        yield from self.enclosure.change(limits := in_force(wanted))
        self.swap_bytes = wanted["swap_bytes"]
        self.limits.clear()
        self.limits.update(limits)
        self._pass_down_ceilings()
        self.ceilings.must_look = True

    def _refresh_limits(self) -> None:
        before = dict(self.limits)
        self.enclosure.refresh_limits()
        if self.limits != before:
            self._pass_down_ceilings()

    def _pass_down_ceilings(self) -> None:
        for member in self.members:
            member.follow_ceilings()
        if self._files_part:
            self._files_part.follow()
        self.publish()
