"""The lending rule's promises, over generated lives of a pool. The model here plays the keepers and the queue."""

from dataclasses import dataclass
from unittest import mock

from hypothesis import strategies as st

from governor._policy.limits import PASSED_OVER_S
from governor._pool import lending
from governor._pool.lending import Account, may_admit, most_grant, offer, who_is_ended, who_overfills
from unit.seeded import for_all

SIZE = 1000
OVERDRAFT = 30


@dataclass
class Agent:
    account: Account
    levels: list[int]  # The memory that it will use, in order. It ends after the last.
    was_held: bool = False


@st.composite
def agents(draw, most_ceiling=SIZE):
    ceiling = draw(st.integers(10, most_ceiling))
    reserved = draw(st.integers(1, min(ceiling, draw(st.sampled_from([20, 200, SIZE])))))
    levels = draw(st.lists(st.sampled_from([reserved, ceiling]) | st.integers(0, ceiling), min_size=1, max_size=4))
    return reserved, ceiling, draw(st.integers(0, 2)), levels


class Model:
    """`may_settle` lets a loan count as never coming back, as that of a server or of a run that sits on it does.

    With `has_cgroups`, each account has room for an overdraft, which everyone may be using at once.
    """

    def __init__(self, cast, may_settle=False, has_cgroups=False):
        self.posted = Account.in_a_cgroup if has_cgroups else lambda account: account
        self.queue = [
            Agent(Account.opening(f"{at:02}", reserved, ceiling)._replace(priority=priority), list(levels))
            for at, (reserved, ceiling, priority, levels) in enumerate(cast)
        ]
        for agent in self.queue:
            agent.account = self.posted(agent.account)
        self.running, self.finished, self.ended = [], [], []
        self.now, self.may_settle = 0.0, may_settle

    def accounts(self, but=None):
        return [agent.account for agent in self.running if agent is not but]

    def play(self, choices):
        """First as the choices say, and then fairly until everyone has gone."""
        for choice in choices:
            if choice % 3 == 0 or not self.running:
                self.admit()
            elif choice % 7 == 1 and self.may_settle:
                agent = self.running[choice % len(self.running)]
                agent.account = agent.account._replace(kept=max(agent.account.kept, agent.account.used))
            else:
                self.step(self.running[choice // 3 % len(self.running)])
        while self.queue or self.running:
            moves = [self.admit(), *(self.step(agent) for agent in list(self.running)), self.end_one()]
            assert any(moves), f"nothing can move: {self.accounts()}"
        return self

    def admit(self):
        if not (self.queue and may_admit(SIZE, self.accounts(), self.queue[0].account)):
            return False
        self.now += 0.001
        self.running.append(agent := self.queue.pop(0))
        agent.account = agent.account._replace(running_since=self.now)
        self.check()
        return True

    def step(self, agent):
        self.now += 0.001
        before = account = agent.account
        if not agent.levels:
            self.running.remove(agent)
            self.finished.append(agent)
            return True
        level = agent.levels[0]
        if level <= account.grant:
            grant = max(account.reserved, level)
            account = account._replace(used=agent.levels.pop(0), grant=grant, kept=min(account.kept, grant))
        else:
            least = min(level, account.grant + 40)
            grant = offer(SIZE, self.accounts(but=agent), account, self.now, least, wish=2 * account.grant)
            account = account._replace(grant=grant, used=min(level, grant + 1))
            if grant == before.grant:
                since, agent.was_held = account.held_since or self.now, True
                agent.account = account._replace(wanted=least, held_since=since, overdue_at=since + 300, is_stuck=True)
                return agent.account != before
        agent.account = self.posted(account._replace(wanted=0, held_since=0, is_stuck=False))
        self.check()
        return True

    def end_one(self):
        if named := who_is_ended(SIZE, self.accounts(), self.now):
            assert named.used > named.reserved
            self.ended.append(agent := next(agent for agent in self.running if agent.account is named))
            self.running.remove(agent)
        return bool(named)

    def check(self):
        assert sum(account.grant for account in self.accounts()) <= SIZE
        assert all(account.reserved <= account.grant <= account.ceiling for account in self.accounts())
        if not self.may_settle and all(account.ceiling <= SIZE for account in self.accounts()):
            assert can_all_reach_their_ceilings(self.accounts())
            assert who_is_ended(SIZE, self.accounts(), self.now) is None


def can_all_reach_their_ceilings(accounts):
    """One after another, with nobody giving back more than a loan."""

    def taken(account):
        return min(account.ceiling, account.grant + account.overdraft)

    free, left = SIZE - sum(map(taken, accounts)), list(accounts)
    while able := next((account for account in left if account.ceiling - taken(account) <= free), None):
        left.remove(able)
        # What is set aside for an overdraft follows the grant, so it shrinks as the loan comes back.
        repaid = able._replace(grant=able.reserved, used=able.reserved)
        free += taken(able) - taken(repaid.in_a_cgroup() if able.overdraft else repaid)
    return not left


CHOICES = st.lists(st.integers(0, 200), max_size=120)


@for_all(st.lists(agents(), min_size=1, max_size=14), CHOICES, examples=300)
def test_everyone_finishes_and_can_always_reach_the_ceiling(cast, choices):
    model = Model(cast).play(choices)
    assert (len(model.finished), model.ended) == (len(cast), [])


@for_all(st.lists(agents(most_ceiling=SIZE // 2), min_size=3, max_size=14), CHOICES, examples=300)
def test_that_holds_with_cgroups_too_though_everyone_may_overdraw(cast, choices):
    with mock.patch.multiple(lending, LEAST_OVERDRAFT_BYTES=OVERDRAFT // 4, MOST_OVERDRAFT_BYTES=OVERDRAFT):
        model = Model(cast, has_cgroups=True).play(choices)
    assert (len(model.finished), model.ended) == (len(cast), [])


@for_all(st.lists(agents(most_ceiling=2 * SIZE), min_size=1, max_size=14), CHOICES, examples=300)
def test_whatever_others_keep_or_ask_for_a_run_within_its_reservation_is_left_alone(cast, choices):
    model = Model(cast, may_settle=True).play(choices)
    for agent in model.ended + [agent for agent in model.finished if agent.was_held]:
        reserved, _, _, levels = cast[int(agent.account.id)]
        assert max(levels) > reserved


def test_the_model_does_provoke_holds_and_endings():
    assert any(agent.was_held for agent in Model([(10, 900, 1, [900, 900])] * 3).play([0, 0, 0]).finished)
    assert Model([(10, 1500, 1, [1500])]).play([]).ended


def test_a_pool_of_four_ceilings_admits_49_that_reserve_a_sixteenth():
    accounts = []
    while may_admit(64, accounts, new := Account.opening(str(len(accounts)), 1, 16)):
        accounts.append(new)
    assert len(accounts) == 49


def borrower(name, **fields):
    return Account(name, reserved=10, ceiling=900, kept=10, grant=10, used=11, running_since=1)._replace(**fields)


def waiter(name, since, **fields):
    return borrower(name, wanted=400, held_since=since, overdue_at=since + 300, is_stuck=True, **fields)


def test_waiters_are_served_by_priority_but_none_is_passed_over_for_ever():
    low = waiter("low", since=1, priority=0)

    def is_passed_by_one_that_comes_after(delay_s):
        high = waiter("high", since=1 + delay_s, priority=2)
        served = [most_grant(SIZE, [other], asker, 500) > 10 for asker, other in ((high, low), (low, high))]
        assert sum(served) == 1
        return served[0]

    assert is_passed_by_one_that_comes_after(max(PASSED_OVER_S) - 1)
    assert not is_passed_by_one_that_comes_after(max(PASSED_OVER_S) + 1)


def test_after_too_long_a_hold_the_youngest_borrower_of_the_lowest_priority_is_ended():
    others = [
        borrower("old and low", grant=400, used=400, priority=0, running_since=1),
        borrower("young and low", grant=400, used=400, priority=0, running_since=2),
        borrower("youngest", grant=100, used=100, running_since=3),
        borrower("within its reservation", used=10, priority=0, running_since=4),
    ]
    accounts = [*others, waiter("held", since=1)]
    assert who_is_ended(SIZE, accounts, now=300) is None
    assert who_is_ended(SIZE, accounts, now=301).id == "young and low"
    assert who_is_ended(2 * SIZE, accounts, now=301) is None  # It can be served.


def test_a_sampled_pool_ends_a_run_only_where_holds_cannot_keep_it_within_its_ceiling():
    late = [borrower("a", grant=500, used=700), borrower("b", grant=400, used=400)]
    assert who_overfills(SIZE, late) is None
    assert who_overfills(800, late).id == "a"
    assert who_overfills(SIZE, [late[1], Account("unlimited", used=700, running_since=1)]).id == "unlimited"


def test_nobody_is_ended_for_memory_that_is_about_to_be_free():
    def crowd(count):
        return [borrower(str(n), grant=900, used=400 + n) for n in range(count)]

    dying = borrower("dying", grant=900, used=390, freeing=390)
    assert who_overfills(SIZE, [*crowd(2), dying._replace(freeing=0)]).id == "1"
    assert who_overfills(SIZE, [*crowd(2), dying]) is None
    assert who_overfills(SIZE, [*crowd(3), dying._replace(used=500, freeing=500)]).id == "2"
    assert who_is_ended(SIZE, [waiter("held", since=1), dying._replace(freeing=0)], now=301)
    assert who_is_ended(SIZE, [waiter("held", since=1), dying], now=301) is None


def test_with_cgroups_a_full_pool_leaves_room_for_every_overdraft():
    """Each box passes its grant by 3 MiB before it is stopped, and one must still reach its ceiling."""
    mib, admitted = 1 << 20, []
    newcomers = (Account.opening(str(n), 256 * mib, 4096 * mib).in_a_cgroup() for n in range(100))
    while may_admit(16384 * mib, admitted, newcomer := next(newcomers)):
        admitted.append(newcomer)
    first, *others = (one._replace(used=259 * mib).in_a_cgroup() for one in admitted)
    assert len(admitted) == 48 and most_grant(16384 * mib, others, first, 0) >= first.ceiling
    assert may_admit(4096 * mib, [], newcomer) and may_admit(256 * mib, [], newcomer)


def test_a_box_that_must_wait_for_another_cannot_borrow_its_own_overdraft():
    mib = 1 << 20
    first, second = (Account.opening(name, 16 * mib, 64 * mib) for name in "ab")
    ahead = first._replace(grant=60 * mib).in_a_cgroup()
    behind = second._replace(grant=most_grant(100 * mib, [ahead], second.in_a_cgroup(), 0)).in_a_cgroup()
    left_bytes = 100 * mib - ahead.ceiling - ahead.overdraft - behind.grant - behind.overdraft
    assert behind.overdraft > mib and 0 <= left_bytes < mib / 4


def test_the_borrower_that_needs_least_waits_for_one_that_can_finish_with_its_overdraft():
    def account(name, reserved, grant, ceiling, overdraft):
        return Account.opening(name, reserved, ceiling)._replace(grant=grant, overdraft=overdraft)

    able, nearest = account("able", 52, 354, 500, 22), account("nearest", 63, 126, 268, 7)
    rest = [account("small", 1, 41, 500, 7), account("large", 300, 300, 500, 18)]
    assert most_grant(1000, [able, *rest], nearest, 0) == nearest.grant
    assert most_grant(1000, [nearest, *rest], able, 0) >= able.ceiling
