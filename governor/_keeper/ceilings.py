"""Who gives way when a lasting box reaches its ceiling on memory or on tasks.

With a cgroup the kernel chooses for memory, by the scores that `member` gives. The rest is chosen here, alike.
"""

from __future__ import annotations

import time

from governor._kernel.tree import kill, kill_all
from governor._kernel.waiting import NEVER, polled
from governor._verdict.evidence import Neighbours

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._keeper.member import Member, SharedPlace
    from governor._kernel.waiting import Steps

_NEARLY_ALL_TASKS = 0.75  # With fewer than this, whoever was refused a fork has gone already.
_FEW_FILES, _MOSTLY_FILES = 0.25, 0.75  # Shares of the ceiling on memory.
_PATIENCE_S = 1.0  # For a command that may cope with a refused fork, as it could in a run of its own.
_ROOM_WAIT_S = 10
_ROOM_TO_CLEAR_BYTES = 8 << 20  # For a shell and `rm`, when files have taken the whole ceiling.
_SIGKILL = 9


class Ceilings:
    def __init__(self, box: SharedPlace) -> None:
        self._box = box
        self.must_look = False
        self._look_at = NEVER
        self._looked_at = 0.0
        self._counts = {"memory": 0, "pids": 0}
        self._was_refused = False
        self._patient_until = NEVER

    def watch(self) -> Steps[None]:
        enclosure = self._box.enclosure
        while True:
            now = time.monotonic()
            if self.must_look or now >= self._look_at:
                if self.must_look or not enclosure.can_skip_look():
                    self._look()
                self._look_at, self._looked_at = NEVER, now
                if self._box.members or (enclosure.next_look_s and self._box.census.strays.members()):
                    self.expect_growth()
            if self._was_refused or now >= self._patient_until:
                self._was_refused, is_overdue = False, now >= self._patient_until
                self._patient_until = NEVER if is_overdue else self._patient_until
                self._relieve_tasks(is_urgent=is_overdue or "pids" in enclosure.always_fatal)
            if self._look_at != NEVER:
                self._box.loop.sample_by(self._look_at, self._looked_at)
            yield self._patient_until

    def expect_growth(self) -> None:
        """Schedule the next sample, where there are any. A box that holds no process takes none."""
        if (pause_s := self._box.enclosure.next_look_s) is not None:
            self._look_at = min(self._look_at, time.monotonic() + pause_s)

    def note_gone(self, member: Member) -> None:
        """A series of quick commands that leave nothing needs no sample, unless files may be filling the memory."""
        box = self._box
        if box.census.is_deserted and member.tmpfs_bytes_at_start < _FEW_FILES * box.limits.get("memory_bytes", NEVER):
            self._look_at = NEVER

    def note_refusal(self) -> None:
        self._was_refused = True
        self._box.loop.stir()

    def make_room(self) -> Steps[None]:
        """Before a command starts: if every task is taken, the tree with the most goes."""

        def has_room() -> bool:
            if self._tasks() < self._box.limits.get("nproc", NEVER):  # It can be lifted meanwhile.
                return True
            self._relieve_tasks(is_urgent=True, may_end_waited=False)
            return False

        if (
            "nproc" in self._box.limits
            and len(self._box.members) > 1
            and not (yield from polled(has_room, _ROOM_WAIT_S))
        ):
            raise BlockingIOError(11, "Running commands hold all of the sandbox's tasks. Wait for one, or raise nproc")

    def neighbours_of(self, member: Member) -> Neighbours:
        others = [other.enclosure.current() for other in self._started() if other is not member]
        limits = self._box.limits
        return Neighbours(
            limits.get("memory_bytes"),
            limits.get("nproc"),
            sum(memory_bytes or 0 for memory_bytes, _ in others),
            sum(tasks or 0 for _, tasks in others),
            self._box.isolation.tmpfs_bytes(),
        )

    def _started(self) -> list[Member]:
        return [member for member in self._box.members if member.is_live or member.is_in_background]

    def _tasks(self) -> int:
        return self._box.enclosure.current()[1] or 0

    def _look(self) -> None:
        self.must_look = False
        for limit, owner, count in self._box.enclosure.hits():
            if owner == "agent" and count > self._counts[limit]:
                self._counts[limit] = count
                if limit == "pids":
                    self._was_refused = True
                elif by_pid := self._box.enclosure.memory_by_pid():
                    self._relieve_memory(by_pid)

    def _relieve_memory(self, by_pid: dict[int, int]) -> None:
        box = self._box
        shares = box.census.shares(box.census.tree.members_as_seen())  # The very look that was over the ceiling.
        owners = {one.live_task: member for member in box.members for one in shares.get(member.tree, ())}
        ceiling_bytes = box.limits["memory_bytes"]
        victim = max(
            by_pid,
            key=lambda pid: by_pid[pid] + (owners[pid].oom_score if pid in owners else 0) * ceiling_bytes // 1000,
        )
        member = owners.get(victim)
        if member and not (member.is_live or member.is_in_background):
            return  # It has only just started, and the next look will find it.
        if member and sum(by_pid.values()) < _ROOM_TO_CLEAR_BYTES and _finds_it_filled(member, ceiling_bytes):
            return
        if member and member.is_ending and "memory" in member.kill_on:
            member.end("memory", grace_s=0)
        elif member:
            known = member.hits.find("memory", "sandbox")
            member.take_hit("memory", "sandbox", known.count + 1 if known else 1)
        is_whole = member is not None and "memory" in member.kill_on
        doomed = [pid for pid, owner in owners.items() if owner is member] if is_whole else [victim]
        box.enclosure.write_off(doomed)
        kill(victim, _SIGKILL)

    def _relieve_tasks(self, is_urgent: bool, may_end_waited: bool = True) -> None:
        box = self._box
        # All from one look. Otherwise a bomb that dies between two readings would leave the blame to a bystander.
        shares = box.census.shares(box.census.tree.last_members())
        tasks = {branch: sum(one.threads for one in share) for branch, share in shares.items()}
        if sum(tasks.values()) < _NEARLY_ALL_TASKS * box.limits.get("nproc", NEVER):
            return
        most = max(tasks, key=tasks.__getitem__)
        if most is box.census.strays:
            kill_all(shares[most])
        member = next((one for one in self._started() if one.tree is most), None)
        if member is None or (_is_waited_for(member) and not may_end_waited):
            return
        if member.is_ending:
            member.end("pids", grace_s=0)
            return
        member.note_hit("pids", "sandbox")
        if member.is_in_background:
            member.lose_background("pids", "sandbox", is_whole=True)
        elif is_urgent or "pids" in member.kill_on or not member.spec.is_waited_for:
            member.end("pids", grace_s=0)
        else:
            self._patient_until = min(self._patient_until, time.monotonic() + _PATIENCE_S)


def _finds_it_filled(member: Member, ceiling_bytes: int) -> bool:
    """Files that were there before it, and that it hasn't added to, hold the memory."""
    return _MOSTLY_FILES * ceiling_bytes <= member.box.isolation.tmpfs_bytes() <= member.tmpfs_bytes_at_start


def _is_waited_for(member: Member) -> bool:
    return member.spec.is_waited_for and not member.is_in_background
