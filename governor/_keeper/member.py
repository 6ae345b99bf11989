"""A command in a lasting box. The spawner starts it, and what it leaves behind goes on in the background."""

from __future__ import annotations

import os
import time

from governor import errors
from governor._keeper import filters, judgment
from governor._keeper.box import RECORDS_COMMANDS
from governor._keeper.command import Command
from governor._keeper.plan import Plan
from governor._kernel import procfs
from governor._kernel.spawn import FIRST_VICTIM, ROOM_TO_SPAWN_BYTES
from governor._kernel.waiting import NEVER, until
from governor._limits import rlimits
from governor._limits.base import Order
from governor._protocol.messages import Error, Finished, Started
from governor._protocol.spawning import Spawn
from governor._values.limits import CGROUP_LIMITS, check_below, in_force
from governor._values.names import command_line, printable
from governor._verdict import messages
from governor._verdict.judge import outcome_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from governor._keeper.command import Place
    from governor._keeper.folders import Folders
    from governor._keeper.git_watch import GitWatch
    from governor._keeper.peers import Peer
    from governor._keeper.spawner_link import SpawnerLink
    from governor._kernel.branches import Branch, Census
    from governor._kernel.tree import Tree
    from governor._kernel.waiting import Steps
    from governor._protocol.messages import Hit, Warned
    from governor._protocol.specs import CommandSpec
    from governor._state.live import Description
    from governor._values.limits import Limits
    from governor._verdict.evidence import Crowding, Evidence, Neighbours

    class SharedPlace(Place, Protocol):
        """What a command needs of a box that it shares with others."""

        limits: Limits
        swap_bytes: int | None
        description: Description
        census: Census
        spawner: SpawnerLink
        folders: Folders
        git: GitWatch
        tree: Tree
        members: list[Member]
        is_steered: bool
        full_tmpfs: tuple[str, int] | None

        def admit(self) -> Steps[None]: ...
        def note_start(self, member: Member) -> None: ...
        def gone(self) -> errors.SandboxGone | None: ...
        def check_view(self) -> None: ...
        def note_refusal(self) -> None: ...
        def neighbours_of(self, member: Member) -> Neighbours: ...
        def leave_note(self, note: str) -> None: ...
        def take_notes(self) -> tuple[str, ...]: ...
        def note_verdict(self, member: Member) -> None: ...
        def answer_those_awaiting(self, run_id: str) -> None: ...
        def note_gone(self, member: Member) -> None: ...


# The OOM killer adds a thousandth of the ceiling to a process's size for each point. So one in the background goes
# first only if it is larger by half of the ceiling.
LATER_VICTIM = FIRST_VICTIM // 2
_MOST_SHOWN_CHARACTERS = 1000
_TRIFLING_BYTES = 4096  # A line of output, or what the spawner itself writes to start a command.


class Member(Command):
    box: SharedPlace
    tree: Branch

    def __init__(self, box: SharedPlace, spec: CommandSpec, peer: Peer, fds: list[int], changes_folder: bool) -> None:
        shown = command_line(spec.argv) if spec.shown_as is None else printable(spec.shown_as[:_MOST_SHOWN_CHARACTERS])
        unbudgeted = {} if spec.is_waited_for else {"wall_seconds": None, "cpu_seconds": None}
        description = box.description | {
            "run_id": spec.run_id,
            "started_at": time.time(),
            "waited_s": None,  # It was the sandbox that waited.
            "command": shown if RECORDS_COMMANDS else None,
            "limits": in_force({"swap_bytes": box.swap_bytes} | box.limits | unbudgeted | (spec.limits or {})),
        }
        super().__init__(box, spec, peer, description)
        self._fds = fds
        self._pipes = filters.pipes_among(fds)
        self._changes_folder = changes_folder
        self._notes: tuple[str, ...] = ()
        self._own_ceilings = {name for name in CGROUP_LIMITS if (spec.limits or {}).get(name) is not None}
        self._was_full = box.full_tmpfs = box.isolation.full_tmpfs()
        self.tmpfs_bytes_at_start = box.isolation.tmpfs_bytes()
        self._events: dict[int, int] = {}
        self.tree = box.census.new_branch()
        self.oom_score = FIRST_VICTIM if spec.is_waited_for else LATER_VICTIM
        self.is_in_background = self._is_concluded = False

    def carry_out(self) -> Steps[None]:
        box, run_id = self.box, self.spec.run_id
        try:
            yield from self._launch()
        except errors.EXPECTED as error:
            box.check_view()  # A fork into a PID namespace that is dying fails as if for lack of memory.
            yield 0
            box.note_verdict(self)
            self.peer.tell(Error.of(box.gone() or error))
        else:
            yield from self.watch()
            evidence, has_background = yield from self._wind_up()
            self.is_live = False
            if has_background:
                self._go_into_background()
            report = yield from judgment.conclude(self, evidence, has_background)
            self._is_concluded = True
            box.note_verdict(self)
            self.peer.tell(Finished(report, has_background, None, box.site.history.failure))
            box.answer_those_awaiting(run_id)
            self._close_fds()
            if has_background:
                yield from self._linger()
        self._close_fds()
        for fd in self._events:
            box.loop.forget(fd)
        box.note_gone(self)
        if hasattr(self, "enclosure"):
            yield from self.enclosure.remove_part()
        box.members.remove(self)

    def until_unsteered(self) -> Steps[None]:
        """A ceiling that is being lowered can be what ended it, and its verdict must quote the new one."""
        while self._is_steered or self.box.is_steered:
            yield NEVER

    def look(self) -> None:
        before = self.hits
        super().look()
        if self.hits.find("pids", "sandbox") != before.find("pids", "sandbox"):
            self.box.note_refusal()

    def take_hit(self, limit: str, owner: str, count: int) -> None:
        known = self.hits.find(limit, owner)
        if not self.is_in_background:
            super().take_hit(limit, owner, count)
        elif count > (known.count if known else 0):
            self.note_hit(limit, owner, count)
            if limit == "memory" or (owner == "agent" and "pids" in (*self.kill_on, *self.enclosure.always_fatal)):
                self.lose_background(limit, owner, is_whole=limit != "memory" or limit in self.kill_on)

    def end(self, outcome: str, grace_s: float, send_sigterm: bool = True) -> None:
        self.notice_end()
        if self.is_in_background and outcome == "disk":
            self.lose_background(outcome, "agent", is_whole=True)
        elif outcome == "pids" and self.main_has_ended and self.tree.root_status == 0:  # Its shell has just exited.
            self.lose_background(outcome, dict(self.hits.last_owners)["pids"], is_whole=True)
        else:
            super().end(outcome, grace_s, send_sigterm)

    def give_way(self, crowding: Crowding) -> None:
        if self.is_in_background:
            self.lose_background(crowding.limit, "container", is_whole=True)
        super().give_way(crowding)

    def lose_background(self, limit: str, owner: str, is_whole: bool) -> None:
        """A limit has killed one of its background processes, or calls for the end of them all."""
        if not self.is_ending:
            limits = self.box.limits if owner == "sandbox" else self.limits
            self.box.leave_note(messages.background_killed(self.description, limit, owner, limits))
        if is_whole:
            super().end(limit, grace_s=0)

    def follow_ceilings(self) -> None:
        """The box's ceilings have changed."""
        for name in set(CGROUP_LIMITS) - self._own_ceilings:
            self.limits.pop(name, None)
            self.limits.update({name: self.box.limits[name]} if name in self.box.limits else {})
        if hasattr(self, "enclosure"):
            self.enclosure.follow()

    def _launch(self) -> Steps[None]:
        box, spec, streams = self.box, self.spec, self.spec.streams
        check_below(spec.limits or {}, box.limits)
        yield from self._await_turn()
        yield from box.git.before_command()
        yield from box.isolation.mend_view(box.tree)
        self.plan = plan = Plan(self.limits, spec.rlimits or box.spec.rlimits, self.tree.mark)
        plan.note_output(self.limits, streams, self.kill_on)
        fds = dict(zip(streams.numbers, self._fds, strict=True))
        plan.check_logs(self.limits, streams, fds)
        box.isolation.hand_over(fds, streams.terminal_number)
        self.folder = box.folders.resolve(spec.folder)
        order = box.enclosure.order
        self.enclosure = part = box.enclosure.part(
            Order(
                spec.run_id,
                "",
                self._for_part(self.limits),
                order.pool,
                0,
                "memory" in self.kill_on,
                order.require_cgroup,
            ),
            self.tree,
        )
        self.description["cgroup"] = part.cgroup
        self.container_times = box.container.times_enforced()
        box.publish()  # First, so that the run is recorded even if the keeper dies.
        cgroup_fd = part.cgroup_fd()
        request = Spawn(
            spec.argv,
            spec.extra_env,
            self.folder,
            streams.numbers,
            streams.terminal_number,
            plan.rlimits | box.enclosure.backstops() | part.backstops(),
            self.oom_score,
            cgroup_fd is not None,
            self._room_bytes() < ROOM_TO_SPAWN_BYTES,
            spec.is_waited_for and streams.terminal_number is not None,
        )
        sent_fds = self._fds + [cgroup_fd or 0] * request.has_cgroup_fd
        try:
            spawned, self._notes = yield from box.folders.start(
                request, lambda request: box.spawner.spawn(request, sent_fds, self.tree), self._changes_folder
            )
        except (FileNotFoundError, PermissionError) as error:
            if error.filename != self.folder:
                box.isolation.check_program(spec.argv[0], box.isolation.env | (spec.extra_env or {}), self.folder)
            raise
        self.files = {n: fd for n, fd in fds.items() if n in streams.file_numbers}
        self._close_fds(keep=list(self.files.values()))  # So that the other ends of its pipes see it close them.
        self._events = part.events()
        for fd, mask in self._events.items():
            box.loop.watch(fd, lambda fd=fd: self._take_event(fd), mask)  # type: ignore[misc]
        self.begin(spawned.pid, spawned.released_at)
        box.note_start(self)
        warnings = part.unenforced | plan.unenforced | box.isolation.warnings_for(spec.argv)
        if warnings or not streams.captures:
            place = (part.unit, part.cgroup, box.isolation.name)
            self.peer.tell(Started(spawned.pid, *place, self.enforced(), warnings, None))

    def _room_bytes(self) -> float:
        """The memory that it can have, if every other process gives way. Files can't, and cost more than they hold."""
        shared_bytes: float = self.box.limits.get("memory_bytes", NEVER) - 1.25 * self.tmpfs_bytes_at_start
        return min(shared_bytes, self.limits.get("memory_bytes") or NEVER)

    def _await_turn(self) -> Steps[None]:
        box = self.box
        while self.peer.is_there:
            if box.is_paused:  # A child that is born frozen would hold up the spawner.
                yield from until(lambda: not box.is_paused or not self.peer.is_there)
                continue
            yield from box.admit()
            if self.peer.is_there and not box.is_paused:  # Either can change during the wait for room.
                return
        raise ConnectionResetError

    def _wind_up(self) -> Steps[tuple[Evidence, bool]]:
        """The evidence, and whether any process goes on. A command that was ended takes its whole tree."""
        box, tree, orphans = self.box, self.tree, 0
        if not self.is_ending and not tree.is_empty():
            yield from filters.until_drained(tree, self._pipes, self._must_not_wait)
        if not tree.is_empty() and self.is_ending:  # Once it is known to be empty, no reading has to search for it.
            orphans = yield from self._clear_away()
        if tree.root_status and not self.stopped_for:
            box.check_view()
        evidence = yield from judgment.gather(self, judgment.returncode_of(tree.root_status))
        was_ended = (evidence.hits.touches or evidence.stopped_for) and outcome_of(evidence) not in (
            "exited",
            "signaled",
        )
        if was_ended and not self.is_ending:
            orphans = yield from self._clear_away()
        notes = box.take_notes() if self.spec.is_waited_for and self.peer.is_there else ()  # Others may go unread.
        notes += self._notes
        notes += yield from box.git.check(is_last=False)
        if box.full_tmpfs and not self.full_tmpfs and evidence.returncode != 0:
            notes += (messages.still_full(*box.full_tmpfs),)
        if orphans or notes or was_ended:
            neighbours = box.neighbours_of(self)
            evidence = evidence._replace(
                orphans_killed=orphans, survivors=self.survivors, neighbours=neighbours, notes=notes
            )
        return evidence, not was_ended and not self.is_ending and self._has_processes()

    def _must_not_wait(self) -> bool:
        self.keep_up(time.monotonic())  # Its limits still hold meanwhile.
        return self.is_ending or self.box.is_paused or not self.peer.is_there

    def _has_processes(self) -> bool:
        return not self.tree.is_empty() or self.enclosure.is_populated()

    def _clear_away(self) -> Steps[int]:
        if self.tree.is_empty():
            return 0
        self.tree.written_bytes()  # Now, since the figures of orphans go with them.
        self.enclosure.cpu_s()
        orphans = len(self.tree.agent_members()) if self.main_has_ended else 0
        yield from self.kill_all()
        return orphans

    def _go_into_background(self) -> None:
        """From here on only the ceilings and write_bytes hold its processes."""
        self.is_in_background, self.oom_score = True, LATER_VICTIM
        had_cpu_budget, done = "cpu_seconds" in self.limits, set[int]()
        self.limits = {name: value for name, value in self.limits.items() if name != "cpu_seconds"}
        for _ in range(3):  # Again, for what forked meanwhile.
            pids = [member.pid for member in self.tree.agent_members() if member.pid not in done]
            if not pids:
                break
            done.update(pids)
            for pid in pids:
                procfs.set_oom_score(pid, LATER_VICTIM)
            if had_cpu_budget:
                rlimits.apply_to(pids, rlimits.cpu_backstop(None))

    def _linger(self) -> Steps[None]:
        self.must_look = True
        while (due := self.keep_up(now := time.monotonic())) and now < self._kill_at and self._has_processes():
            yield min(due, self._kill_at, now + 0.02 if self.is_ending else NEVER)
        self.look()  # The last of them may have died of a limit.
        yield from self._clear_away()

    def _take_event(self, fd: int) -> None:
        self.enclosure.rearm(fd)
        self.must_look = True

    def _tell_event(self, event: Hit | Warned) -> None:
        if not self._is_concluded:  # Afterwards its connection may be another command's.
            super()._tell_event(event)

    def _has_main_ended(self) -> bool:
        if not self.box.spawner.is_alive and self.tree.root_status is None:
            self.tree.root_status = 9  # Nobody is left to say how it ends, and SIGKILL is what it will get.
        return self.tree.root_status is not None

    def _newly_full_tmpfs(self) -> tuple[str, int] | None:
        may_be_anothers = self.box.full_tmpfs or len(self.box.members) > 1
        self.box.full_tmpfs = full = self.box.isolation.full_tmpfs()
        self._was_full = self._was_full and full
        is_bystander = may_be_anothers and self.tree.passed_to_write_bytes < _TRIFLING_BYTES
        return None if self._was_full or is_bystander else full

    def _enclose_anew(self, limits: Limits, changes: Limits) -> Steps[None]:
        check_below(changes, self.box.limits)
        before = self._own_ceilings
        self._own_ceilings = {name for name in CGROUP_LIMITS if changes.get(name, name in before or None) is not None}
        try:
            yield from self.enclosure.change(own := self._for_part(limits))
        except BaseException:
            self._own_ceilings = before
            raise
        self.enclosure.order.limits.clear()
        self.enclosure.order.limits.update(own)
        limits.update(
            {name: value for name, value in self.box.limits.items() if name in CGROUP_LIMITS and name not in limits}
        )

    def _for_part(self, limits: Limits) -> Limits:
        own = self._own_ceilings | ({"swap_bytes"} if "memory_bytes" in self._own_ceilings else set())
        return {name: value for name, value in limits.items() if name in own or name not in CGROUP_LIMITS}

    def _close_fds(self, keep: list[int] | None = None) -> None:
        for fd in set(self._fds).difference(keep or ()):
            os.close(fd)
        self._fds = keep or []
        self.files = self.files if keep else {}
