"""A pool's queue, against a model that counts everything afresh."""

import asyncio
import os

from hypothesis import strategies as st

from governor._pool.admission import Admission, Ticket
from unit.seeded import for_all

CAPACITY = (10, 3)
needs = st.tuples(st.integers(0, 10), st.just(1))
steps = st.tuples(st.sampled_from(["enter", "enter", "leave", "resize"]), st.integers(0, 20), needs)


def fits(tickets):
    return all(sum(ticket.need[index] for ticket in tickets) <= most for index, most in enumerate(CAPACITY))


def is_admitted_at_once(queue):
    return queue.enter(Ticket(queue, (1,)))


@for_all(st.lists(steps, min_size=5, max_size=30), examples=100)
def test_tickets_are_woken_once_in_order_and_as_soon_as_they_fit(script):
    queue, tickets, woken = Admission(CAPACITY), [], []
    waiting, running, expected = [], [], []
    for verb, index, need in script:
        if verb == "enter" or not tickets:
            ticket = Ticket(queue, need)
            ticket.wake = lambda ticket=ticket: woken.append(ticket)
            tickets.append(ticket)
            assert queue.enter(ticket) == (not waiting and fits([*running, ticket]))
            waiting.append(ticket)
        elif verb == "resize":
            tickets[index % len(tickets)].resize(need)
        else:
            ticket = tickets[index % len(tickets)]  # maybe for the second time
            ticket.leave()
            waiting, running = ([each for each in group if each is not ticket] for group in (waiting, running))
        while waiting and fits([*running, waiting[0]]):
            running.append(waiting.pop(0))
            expected.append(running[-1])
        assert woken == expected


def test_a_ticket_whose_event_loop_has_closed_takes_no_room():
    queue = Admission((1,))
    first = Ticket(queue, (1,))
    first.wait()

    async def give_up_without_leaving():
        task = asyncio.create_task(Ticket(queue, (1,)).wait_async())
        await asyncio.sleep(0)
        assert not task.done()

    asyncio.run(give_up_without_leaving())
    first.leave()
    assert is_admitted_at_once(queue)


def test_a_fork_starts_with_an_empty_queue():
    queue = Admission((1,))
    assert is_admitted_at_once(queue)
    if not (pid := os.fork()):
        try:
            os._exit(not is_admitted_at_once(queue))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert not is_admitted_at_once(queue)
