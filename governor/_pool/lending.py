"""The rule by which a pool admits boxes and lends them memory. These are pure functions of the pool's accounts.

Each box is promised its reservation, and may borrow from there up to its ceiling. A loan comes back only when its
borrower shrinks or ends, and a borrower may need its whole ceiling before it can end. So the pool lends only while
there is an order in which the borrowers could finish, one after another, each with what the earlier ones gave back.
This is Dijkstra's banker's rule.

Some memory doesn't come back, such as that of a server which stays in the background. It counts as `kept`, and the
rule then aims for as much of each ceiling as the rest of the pool can give.

A cgroup slows a box only once it has passed its grant, and the box creeps on until its keeper freezes it. In a full
pool those overdrafts would leave no borrower able to finish, so room for one is set aside for each box from the start.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from governor._policy.limits import PASSED_OVER_S

# The kernel's delay grows with the share by which a grant is passed. At a sixteenth, it lets a box take 1 MiB a second.
_GRANT_PER_OVERDRAFT = 16
LEAST_OVERDRAFT_BYTES = 1 << 20
MOST_OVERDRAFT_BYTES = 4 << 20


class Account(NamedTuple):
    """One box's part in its pool. Sizes are in bytes. Without a ceiling, a box has no reservation and no grant."""

    id: str
    reserved: int = 0
    ceiling: int = 0
    grant: int = 0  # This is what the box may use now: its reservation and its loan.
    kept: int = 0  # The part of the grant that nobody can count on coming back. It is at least the reservation.
    tasks: int = 0
    used: int = 0
    overdraft: int = 0  # This is what the box has taken, or may take, beyond its grant before the kernel stops it.
    priority: int = 1  # This is an index into `PRIORITIES`.
    pid: int = 0  # This is the pid of the box's keeper.
    # This is the start time of the command that would be ended to free memory, or 0 if there is no command.
    running_since: float = 0.0
    wanted: int = 0  # This is the least grant with which a held box could go on, or 0 if the box is not held.
    held_since: float = 0.0  # This and `overdue_at` are on the monotonic clock.
    overdue_at: float = 0.0
    is_stuck: bool = False  # The box is held, and has no other command that could free anything.
    freeing: int = 0  # This is the part of `used` that belongs to a command which has been ended to make room.

    @classmethod
    def opening(cls, box_id: str, reserved: int, ceiling: int, tasks: int = 0) -> Account:
        return cls(box_id, reserved=reserved, ceiling=ceiling, grant=reserved, kept=reserved, tasks=tasks)

    def in_a_cgroup(self) -> Account:
        """Return the account with its overdraft set. That counts only where a cgroup enforces the pool's ceiling."""
        usual = min(_usual_overdraft(self.grant), self.ceiling - self.reserved)
        return self._replace(overdraft=max(usual, self.used - self.grant) if self.ceiling else 0)

    @property
    def loan(self) -> int:
        """The memory that the box will give back when it finishes."""
        return self.grant - self.kept

    def headroom(self, size: float) -> float:
        """Return how much of the pool must stay unreserved so that this box can grow to its ceiling.

        A ceiling above the pool's size counts as half of the pool.
        """
        return max(self.ceiling if self.ceiling <= size else size / 2, self.wanted, self.reserved) - self.reserved


class _Books:
    def __init__(self, size: float, accounts: Sequence[Account]) -> None:
        size -= sum(account.overdraft for account in accounts)
        self.free = size - sum(account.grant for account in accounts)
        self.unkept = size - sum(account.kept for account in accounts)
        borrowers = (account for account in accounts if account.loan)
        self.borrowers = sorted(borrowers, key=lambda account: (self.need(account), account.id))

    def need(self, account: Account) -> float:
        """Return how much more the box may take before it finishes."""
        return max(0, min(account.ceiling, account.kept + self.unkept) - account.grant)


def may_admit(size: float, accounts: Sequence[Account], newcomer: Account) -> bool:
    """Whether the newcomer's grant fits, and everyone could still reach their ceiling in turn."""
    if not newcomer.grant:
        return True
    everyone = [*accounts, newcomer]
    books = _Books(size, everyone)
    free = books.free
    for borrower in books.borrowers:
        if books.need(borrower) > free:
            return False
        free += borrower.loan
    unreserved = size - sum(account.reserved + account.overdraft for account in everyone)
    rooms = [(one, one.headroom(size) - one.overdraft) for one in everyone]
    # Memory that is `kept` never comes back. Even without it, at least one box must be able to reach its ceiling.
    needs = [room - (one.kept - one.reserved) for one, room in rooms if one.ceiling > one.reserved]
    has_headroom = unreserved >= max(room for _, room in rooms) and books.unkept >= min(needs, default=0)
    return books.free + newcomer.overdraft >= 0 and has_headroom


def most_grant(size: float, others: Sequence[Account], asker: Account, now: float) -> float:
    """The largest grant that the pool could give the asker, if that had no ceiling."""
    books = _Books(size, [*others, asker._replace(overdraft=0)])
    free = books.free
    need = books.need(asker)
    # A borrower that can finish skips the queue, because the others are waiting for it to give its loan back. If no
    # borrower can finish, as in a pool whose ceiling was lowered, the one that needs the least goes first.
    rivals = [borrower for borrower in books.borrowers if borrower.id != asker.id]
    can_a_rival_finish = any(books.need(rival) <= free - asker.overdraft + rival.overdraft for rival in rivals)
    if asker.loan and (need <= free or (books.borrowers[0].id == asker.id and not can_a_rival_finish)):
        return asker.grant + max(free, 0)
    turn = _turn(asker if asker.wanted else asker._replace(held_since=now))
    if any(other.wanted and _turn(other) < turn for other in others):
        return asker.grant
    # Its own overdraft is free for the asker to finish with. If it must wait for others, that stays set aside.
    room = free
    for borrower in books.borrowers:
        if need <= free:
            break
        if borrower.id != asker.id:
            spare = free - books.need(borrower)
            set_aside = _usual_overdraft(asker.grant + spare) if asker.overdraft else 0
            room = min(room, spare - set_aside)
            free += borrower.loan
    return asker.grant + max(room, 0)


def offer(size: float, others: Sequence[Account], asker: Account, now: float, least: int, wish: int) -> int:
    """Return the asker's new grant, or its old one if the pool can't raise it to `least`.

    Unless `least` needs more, the asker gets at most half of the room that is left, so that others can borrow too.
    """
    most = most_grant(size, others, asker, now)
    least = min(least, asker.ceiling)
    return asker.grant if most < least else int(max(least, min(wish, (asker.grant + most) / 2, asker.ceiling)))


def next_to_ask(accounts: Sequence[Account]) -> list[Account]:
    """The held boxes that the rule might serve now: the first in line, and those that are borrowers already."""
    held = sorted((account for account in accounts if account.wanted), key=_turn)
    return held[:1] + [account for account in held[1:] if account.loan]


def who_can_go_on(size: float, accounts: Sequence[Account], now: float) -> Account | None:
    """One of the held boxes that the rule would serve now: if possible, the one that is nearest to its ceiling."""
    for waiter in sorted(next_to_ask(accounts), key=lambda one: one.ceiling - one.grant):
        if most_grant(size, [other for other in accounts if other is not waiter], waiter, now) >= waiter.wanted:
            return waiter
    return None


def who_is_ended(size: float, accounts: Sequence[Account], now: float) -> Account | None:
    """The box that must give up a command because waiting can't help, or has gone on for too long."""
    if any(account.freeing for account in accounts):
        return None
    held = [account for account in accounts if account.wanted]
    hopeless = [account for account in held if account.wanted > size]
    if hopeless:
        return hopeless[0]
    is_deadlock = bool(held) and all(account.is_stuck for account in accounts if account.grant)
    if not is_deadlock and not any(now >= account.overdue_at for account in held):
        return None
    if who_can_go_on(size, accounts, now):
        return None
    borrowers = (one for one in accounts if one.running_since and one.ceiling and one.used > one.reserved)
    return min(borrowers, key=lambda one: (one.priority, -one.running_since, one.id), default=None)


def who_overfills(size: float, accounts: Sequence[Account]) -> Account | None:
    """Return the box that must give up a command because the pool is past its ceiling, where no cgroup enforces that.

    While every box has a grant and the grants fit in the pool, freezing is enough. A box that overshot its grant before
    it was frozen is then left alone.
    """
    is_exposed = sum(one.grant for one in accounts) > size or not all(one.ceiling for one in accounts)
    if not is_exposed or sum(one.used - one.freeing for one in accounts) <= size:
        return None
    running = (one for one in accounts if one.running_since and not one.freeing)
    return max(running, key=lambda one: (one.used > one.reserved, one.used, one.id), default=None)


def _usual_overdraft(grant: float) -> int:
    return int(min(max(grant / _GRANT_PER_OVERDRAFT, LEAST_OVERDRAFT_BYTES), MOST_OVERDRAFT_BYTES))


def _turn(account: Account) -> tuple[float, str]:
    return account.held_since + PASSED_OVER_S[account.priority], account.id
