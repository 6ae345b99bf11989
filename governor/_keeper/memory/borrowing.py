"""A box's account in its pool: it borrows as the box grows, holds the box when it is refused, and gives loans back.

With a cgroup the grant is `memory.high`, so the kernel slows a box that passes it and wakes the keeper. On `portable`
the keeper sees that in its samples. `_pool/lending.py` has the rule.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from typing import Any

from governor._keeper.command.command import Command
from governor._keeper.memory.holds import Holds
from governor._keeper.memory.tmpfs import TmpfsLedger
from governor._limits.base import Enclosure
from governor._linux import huge_pages
from governor._linux.waiting import NEVER, Steps, until
from governor._policy.limits import PRIORITIES, Limits, reservation
from governor._policy.quantities import format_size
from governor._pool import accounts, lending, queue_files
from governor._pool.lending import Account
from governor._pool.membership import Membership
from governor._protocol.specs import BoxSpec
from governor.errors import SandboxPolicyError

# A box is near its grant when it uses this share of it.
_NEAR = 0.9
_NEAR_WHEN_GROWING = 0.7
_LONGEST_THROTTLE_S = 2.2
_LEAST_STEP_BYTES = 1 << 20
# This room is for a `kill` or an `rm` in a sandbox that is held, or for a held command's last words.
_ROOM_TO_STEER_BYTES = 16 << 20
_TRIES = 3
_LOOK_WHEN_WANTED_S = 0.05
_LOOK_WHEN_BORROWING_S = 0.25
_LOOK_OTHERWISE_S = 1.0
_SHARE_FOR_TIMED_LOOKS = 0.1  # All of a pool's keepers together may spend this much of a core on them.
_LONGEST_REST_S = 10
# A loan that has not grown for this long no longer stops the pool from lending the rest of its memory.
_SETTLED_AFTER_S = 30.0
_SETTLED_IN_BACKGROUND_AFTER_S = 1.0


class Borrower:
    """Making one raises OSError if the ledger has no room for its account."""

    def __init__(
        self,
        spec: BoxSpec,
        membership: Membership,
        enclosure: Enclosure,
        tmpfs: TmpfsLedger,
        with_processes: Callable[[], list[Command]],
        commands: Collection[Command],
    ) -> None:
        assert spec.pool and spec.max_hold_seconds is not None
        self._name = spec.pool["name"]
        self._is_lasting = spec.is_lasting
        self._overcommit = spec.overcommit
        self._max_hold_s = spec.max_hold_seconds
        self._membership = membership
        self._enclosure = enclosure
        self._with_processes = with_processes
        self._commands = commands  # This live view includes those that are about to start, or being cleared away.
        self._holds = Holds(tmpfs, spec.is_lasting)
        self._pool = membership.ceiling
        self._is_limited = self._pool["memory_bytes"] is not None
        account = Account(spec.id, priority=PRIORITIES.index(spec.policy.priority), pid=os.getpid())
        self._account = self._with_overdraft(_with_limits(account, enclosure.limits))
        self._ledger = accounts.Ledger(membership.fd, self._account)
        self._others: list[Account] = []
        self._has_queue = False
        self._due = NEVER
        self._grown_to = 0
        self._grown_at = 0.0
        self._raised_at = 0.0  # This is when its grant was last raised.
        self._times_past_grant = 0
        self._is_writing = False  # A new grant is on its way to the kernel.
        self._is_changing = False  # New limits are on their way.
        self._victim: Command | None = None
        enclosure.grant_bytes = self._grant_in_force()
        # Even a box that can't borrow gets no huge pages, since new limits could make a borrower of it at any time.
        self._allow_huge_pages = huge_pages.forbid() if self._is_limited else None

    @property
    def held_s(self) -> float:
        return self._holds.held_s

    @property
    def held_for_s(self) -> float | None:
        """For how long the box has been waiting for memory, or None if it is not waiting now."""
        return time.monotonic() - self._account.held_since if self._account.wanted else None

    def status(self) -> dict[str, Any]:
        account = self._account
        return {"memory_reserved_bytes": account.reserved, "memory_lent_bytes": account.grant - account.reserved}

    def room_bytes(self) -> float:
        """Return how much the box could take between two samples on `portable` before that mattered to its pool."""
        if not self._is_limited or 0 < self._account.ceiling == self._account.grant:
            return NEVER
        unused = self._size() - sum(max(one.grant, one.used) for one in (*self._others, self._account))
        return max(0, self._account.grant - self._account.used) + max(0, unused) / 4

    def wake(self) -> None:
        """The box's memory, its commands or the ledger have changed."""
        may_borrow = self._account.reserved < self._account.ceiling or self._enclosure.grant_bytes
        if self._is_limited and (may_borrow or self._enclosure.cgroup is None):
            self._due = 0

    def note_event(self) -> None:
        """One of the event files of the box's cgroup has changed, which in a sandbox happens with every command."""
        if not self._enclosure.grant_bytes:
            return
        times = self._enclosure.times_past_grant()
        if times != self._times_past_grant:
            self._times_past_grant = times
            self.wake()

    def note_sample(self, used_bytes: int) -> None:
        if abs(used_bytes - self._account.used) >= _LEAST_STEP_BYTES or used_bytes > self._account.grant > 0:
            self.wake()

    def prepare_start(self) -> Steps[None]:
        """Put the right grant in force for a new command, which could otherwise spend a loan that has gone back."""
        yield from until(lambda: not (self._is_writing or self._is_changing))
        is_over = self._account.used > self._account.grant > 0
        if is_over or self._enclosure.grant_bytes != self._grant_in_force():
            yield from self._look(is_for_start=True)

    def note_start(self) -> None:
        if max(self._account.used, self._account.grant) > self._account.reserved > 0:
            self.wake()
        elif self._is_limited and self._enclosure.cgroup is None:
            self._due = min(self._due, time.monotonic() + _LOOK_WHEN_WANTED_S)

    def note_change(self) -> None:
        """A command has ended, or has been paused or resumed."""
        if max(self._account.used, self._account.grant) > self._account.reserved:
            self.wake()

    def watch(self) -> Steps[None]:
        while True:
            if time.monotonic() >= self._due and not (self._is_writing or self._is_changing):
                yield from self._look()
            yield NEVER if self._is_writing or self._is_changing else self._due

    def change(self, limits: Limits, put_in_force: Steps[None]) -> Steps[None]:
        """Change the box's limits, if the pool has room for the new ones."""
        yield from until(lambda: not self._is_writing)
        before = self._account
        after = _with_limits(before, limits)
        # Until the kernel has the new limits, the box may use the larger of the old and the new.
        both = _with_sizes(before, max(before.reserved, after.reserved), max(before.ceiling, after.ceiling))
        self._post(both._replace(tasks=max(before.tasks, after.tasks)))
        self._is_changing = True
        try:
            self._read()
            self._check_room(before, after)
            yield from put_in_force
        finally:
            self._is_changing = False
            # This starts from the account as it was, since a reservation that was refused must not stay as a loan.
            self._post(_with_limits(before, self._enclosure.limits))
            if self._is_limited:
                self._due = 0

    def close(self) -> None:
        if self._allow_huge_pages:
            self._allow_huge_pages()
        self._ledger.post(None)
        self._ring([])

    def _check_room(self, before: Account, after: Account) -> None:
        room_bytes = (self._pool["memory_bytes"] or NEVER) * self._overcommit
        room_tasks = (self._pool["nproc"] or NEVER) * self._overcommit
        others_tasks = sum(other.tasks for other in self._others)
        takes_more = after.reserved > before.reserved or after.headroom(room_bytes) > before.headroom(room_bytes)
        if takes_more and not lending.may_admit(room_bytes, self._others, after):
            taken = format_size(sum(other.grant for other in self._others))
            lack = f"that much memory: of its {format_size(room_bytes)}, other runs have {taken}"
        elif after.tasks > max(before.tasks, room_tasks - others_tasks):
            lack = f"{after.tasks} tasks: of its {room_tasks:g}, other runs have {others_tasks}"
        else:
            return
        raise SandboxPolicyError(
            f"Pool {self._name!r} has no room for {lack}. Ask for less, wait until they end, "
            "or raise the pool's limit with `governor pool set`."
        )

    def _look(self, is_for_start: bool = False) -> Steps[None]:
        commands = self._with_processes()
        has_commands = bool(self._commands)
        now = time.monotonic()
        cpu_before_s = time.process_time()
        self._due = NEVER
        if self._victim in self._commands:  # Until its memory is free, the ledger must go on saying that it will be.
            self._due = now + _LOOK_WHEN_WANTED_S / 5
            return
        used, cached = self._enclosure.memory_use()
        growers = self._holds.read(commands)
        self._read()
        is_growing = used > self._account.used + _LEAST_STEP_BYTES
        if used > self._grown_to * 17 // 16:
            self._grown_to = used
            self._grown_at = now
        enough = None
        if self._account.reserved < self._account.ceiling:
            enough = self._resize(used, cached if has_commands else 0, has_commands, is_growing, now)
        is_over = used > self._account.grant and self._account.grant < self._account.ceiling
        if is_over:
            self._holds.hold(growers)
        self._report(used, commands, is_over and self._holds.is_waiting(), now)
        self._give_way_if_named(now)
        if has_commands:  # A box with no process can't grow, so its page cache may stay until the pool needs the room.
            interval_s = _LOOK_WHEN_WANTED_S if is_growing else self._interval_s()
            rest_s = self._rest_s(time.process_time() - cpu_before_s, interval_s, now)
            self._due = min(self._due, now + max(interval_s, rest_s))
            grant = self._grant_with_allowance(used, commands, is_for_start) if is_over else self._grant_in_force()
            yield from self._put_in_force(enough or grant)
        # What follows must wait until the kernel has the grant. Before that, the box could still spend what it had.
        if enough and (self._enclosure.grant_bytes == enough or not has_commands):
            self._give_back(enough)
        if not is_over:
            self._holds.release(self._with_processes())

    def _put_in_force(self, grant: int | None) -> Steps[None]:
        self._is_writing = True
        try:
            yield from self._enclosure.put_grant(grant)
        finally:
            self._is_writing = False

    def _give_back(self, enough: int) -> None:
        used, _ = self._enclosure.memory_use()
        if used <= enough:
            self._grown_to = used
            self._post(self._account._replace(grant=enough, kept=min(self._account.kept, enough)))
        else:  # It has grown meanwhile, so the next look puts its loan in force again.
            self._due = 0

    def _read(self) -> None:
        paths = queue_files.files_of(self._name)
        shares = queue_files.summaries(paths)
        self._pool = self._membership.ceiling_given(paths)
        self._has_queue = any(share.turn for share in shares)
        self._others = accounts.starting(shares) + self._ledger.others()

    def _size(self) -> float:
        return float((self._pool["memory_bytes"] or NEVER) * max(1, self._overcommit))

    def _is_wanted(self) -> bool:
        return self._has_queue or any(other.wanted for other in self._others)

    def _resize(self, used: int, cached: int, has_processes: bool, is_growing: bool, now: float) -> int | None:
        """Borrow if the box needs more. If a smaller grant would be enough, return that."""
        account = self._account
        # One that is growing asks early, since the kernel puts it to sleep as soon as it passes its grant.
        if used > max(account.reserved, (_NEAR_WHEN_GROWING if is_growing else _NEAR) * account.grant):
            wish = (2 if self._is_wanted() else 4) * used + cached if has_processes else used
            self._borrow(_least_for(used, account) if has_processes else used, wish, now)
        elif used + cached > _NEAR * account.grant and not self._is_wanted():
            # Page cache is lent only from the first half of the pool, so it never makes anyone wait for long.
            spare = self._size() / 2 - sum(other.grant for other in self._others)
            self._borrow(account.grant + _LEAST_STEP_BYTES, int(min(2 * (used + cached), spare)), now)
        elif not has_processes or (not is_growing and now >= self._raised_at + self._kept_unused_s(used)):
            level = used + (0 if self._is_wanted() else cached)
            grant = account.reserved if level <= account.reserved else level * 9 // 8
            if grant < account.grant and (grant == account.reserved or grant < _NEAR * account.grant):
                return grant
        return None

    def _kept_unused_s(self, used: int) -> float:
        """How long a new loan stays before its unused part goes back. A throttled process only seems not to need it."""
        may_be_throttled = self._enclosure.cgroup and used >= _NEAR * self._grown_to
        if may_be_throttled:
            return _LONGEST_THROTTLE_S
        return 0.1 if self._is_wanted() else 1

    def _borrow(self, least: int, wish: int, now: float) -> None:
        before = self._account
        if not wish >= least > before.grant:
            return
        for _ in range(_TRIES):
            grant = lending.offer(self._size(), self._others, before, now, least, wish)
            if grant == before.grant:
                return
            after = self._with_overdraft(before._replace(grant=grant))
            self._ledger.post(after)
            self._read()
            if grant <= lending.most_grant(self._size(), self._others, before, now):
                self._account = after
                self._raised_at = now
                return
            self._ledger.post(before)

    def _report(self, used: int, commands: list[Command], is_waiting: bool, now: float) -> None:
        account = self._account
        patience_s = min(_SETTLED_AFTER_S, self._max_hold_s / 2)
        if not any(command.is_live for command in commands):
            patience_s = min(patience_s, _SETTLED_IN_BACKGROUND_AFTER_S) if commands else 0
        is_settled = now >= self._grown_at + patience_s and not is_waiting
        held_since = (account.held_since or now) if is_waiting else 0.0
        first_to_go = self._holds.first_to_go(account.grant)
        self._post(
            account._replace(
                used=used,
                kept=max(account.kept, min(used, account.grant)) if is_settled else account.kept,
                running_since=first_to_go.description["started_at"] if first_to_go else 0.0,
                wanted=_least_for(used, account) if is_waiting else 0,
                held_since=held_since,
                overdue_at=held_since + self._max_hold_s,
                is_stuck=is_waiting and not any(one.is_live and not one.is_held for one in commands),
                freeing=0,
            )
        )

    def _give_way_if_named(self, now: float) -> None:
        account = self._account
        named = self._box_to_give_way(now)
        victim = self._holds.first_to_go(account.grant) if named is account else None
        if victim:
            # Another box may be giving way just now, for the same shortage. So say it first, and then read again.
            giving = account._replace(freeing=self._holds.size_of(victim))
            self._ledger.post(giving)
            self._read()
            named = self._box_to_give_way(now)
            if named is account:
                self._account = giving
                self._victim = victim
                victim.take_hit("memory", "pool", is_fatal=True)
                victim.enclosure.kill()
                named = self._box_to_give_way(now)
            else:
                self._ledger.post(account)
                self._due = min(self._due, now + _LOOK_WHEN_WANTED_S / 5)
        if named:
            accounts.ring([named])

    def _box_to_give_way(self, now: float) -> Account | None:
        everyone = [*self._others, self._account]
        named = lending.who_is_ended(self._size(), everyone, now)
        if named or self._enclosure.cgroup:
            return named
        return lending.who_overfills(self._pool["memory_bytes"] or NEVER, everyone)

    def _interval_s(self) -> float:
        """Whoever frees memory rings those who wait. These looks are for shrinking, and for keepers that have died."""
        account = self._account
        if account.grant > account.reserved:
            return _LOOK_WHEN_WANTED_S if account.wanted or self._is_wanted() else _LOOK_WHEN_BORROWING_S
        if account.wanted:
            is_next = account in lending.next_to_ask([*self._others, account])
            return _LOOK_WHEN_WANTED_S if is_next else 2 * _LOOK_WHEN_BORROWING_S
        return _LOOK_OTHERWISE_S if account.used > account.reserved or not self._enclosure.cgroup else NEVER

    def _rest_s(self, look_cpu_s: float, interval_s: float, now: float) -> float:
        """The more boxes look by the clock, the less often each does, or their keepers would starve the agents."""
        lookers = 1 + sum(bool(other.wanted or other.grant > other.reserved) for other in self._others)
        if interval_s == _LOOK_OTHERWISE_S and not self._enclosure.cgroup:  # There even an idle box looks, so all do.
            lookers = 1 + len(self._others)
        patience_s = self._account.overdue_at - now if self._account.wanted else NEVER
        return min(look_cpu_s * lookers / _SHARE_FOR_TIMED_LOOKS, _LONGEST_REST_S, patience_s)

    def _grant_in_force(self) -> int | None:
        return self._account.grant if self._is_limited and self._account.grant < self._account.ceiling else None

    def _grant_with_allowance(self, used: int, commands: list[Command], is_for_start: bool) -> int | None:
        """The kernel slows every process in a cgroup that is past `memory.high`, and some must not be slowed."""
        grant = self._grant_in_force()
        in_force = self._enclosure.grant_bytes or self._account.ceiling
        if not (grant and self._enclosure.cgroup):
            return grant
        must_steer = self._is_lasting and (is_for_start or self._account.wanted)
        if used >= in_force and (must_steer or any(command.is_ending for command in commands)):
            return min(used, 2 * grant) + _ROOM_TO_STEER_BYTES
        return max(grant, min(in_force, used + _ROOM_TO_STEER_BYTES))

    def _with_overdraft(self, account: Account) -> Account:
        """Without a cgroup, an overdraft harms nobody's promise, and counting it could leave no box able to end."""
        return account.in_a_cgroup() if self._enclosure.cgroup else account

    def _post(self, account: Account) -> None:
        before = self._account
        account = self._with_overdraft(account)
        self._account = account
        if account != before:
            self._ledger.post(account)
        if account.wanted and not before.wanted:
            accounts.ring(other for other in self._others if other.grant > other.reserved and not other.wanted)
        frees_something = account.grant < before.grant or account.kept > before.kept or account.tasks < before.tasks
        if frees_something or account.ceiling < before.ceiling or (before.wanted and not account.wanted):
            self._ring([account])

    def _ring(self, own: list[Account]) -> None:
        """Wake one held box, which wakes the next as it goes on. If none can, the first in line looks for a deadlock.

        The ledger is read afresh, so that of two boxes that free memory at once, one sees what both have freed.
        """
        everyone = self._ledger.others() + own if self._is_limited else []
        served = lending.who_can_go_on(self._size(), everyone, time.monotonic())
        accounts.ring([served] if served else lending.next_to_ask(everyone)[:1])
        queue_files.ring_first(queue_files.files_of(self._name), but="")


def _least_for(used: int, account: Account) -> int:
    return min(account.ceiling, max(used, account.grant) + max(_LEAST_STEP_BYTES, used // 32))


def _with_limits(account: Account, limits: Limits) -> Account:
    sized = _with_sizes(account, reservation(limits), limits.get("memory_bytes", 0))
    return sized._replace(tasks=limits.get("nproc", 0))


def _with_sizes(account: Account, reserved: int, ceiling: int) -> Account:
    grant = min(max(account.grant, reserved), ceiling)
    kept = reserved if account.kept == account.reserved else min(max(account.kept, reserved), grant)
    return account._replace(reserved=reserved, ceiling=ceiling, grant=grant, kept=kept)
