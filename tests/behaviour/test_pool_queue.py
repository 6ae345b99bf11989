"""A pool's tickets, between threads, tasks and processes, with no run behind them."""

import asyncio
import functools
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.callers import script
from support.waiting import until

from governor import Pool, SandboxPolicy, SandboxPolicyError
from governor._named_pool import pool_request
from governor._pool import membership, queue_files, steering

HOLDER = script("""
    from governor import Pool
    from governor._named_pool import pool_request
    ticket = pool_request(Pool("p", max_running=1)).ticket(SandboxPolicy(), "", os.environ["WHO"], [])
    ticket.wait()
    if os.environ["WHO"] == "parent" and not os.fork():
        os.read(0, 1)
        os._exit(0)
    print("in", flush=True)
    sys.stdin.readline()
    ticket.leave()
""")


@pytest.fixture(autouse=True)
def state(monkeypatch, tmp_path):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


def ticket_for(pool, memory_bytes=None, agent=""):
    return pool_request(pool).ticket(SandboxPolicy(memory_bytes=memory_bytes), "", agent, [])


def waiters():
    return [waiter["agent"] for waiter in queue_files.waiting()]


def holding(spawn, who="holder"):
    holder = spawn(HOLDER, WHO=who)
    assert holder.stdout.readline() == "in\n"
    return holder


def queued(spawn, who):
    waiter = spawn(HOLDER, WHO=who)
    until(lambda: who in waiters())
    return waiter


def in_background(ticket):
    """An event that is set once the ticket is admitted."""
    admitted = threading.Event()
    threading.Thread(target=lambda: (ticket.wait(), admitted.set()), daemon=True).start()
    return admitted


def test_processes_are_admitted_in_the_order_in_which_they_came(spawn, state):
    line = [holding(spawn), *(queued(spawn, who) for who in "abc")]
    for index, (ahead, behind) in enumerate(itertools.pairwise(line)):
        assert waiters() == list("abc"[index:])
        ahead.communicate("\n")
        assert behind.stdout.readline() == "in\n"
        until(lambda index=index: waiters() == list("abc"[index + 1 :]))
    line[-1].communicate("\n")
    assert not list((state / "queues").iterdir())


def test_a_holder_or_waiter_that_dies_frees_its_place_though_its_fork_lives_on(spawn, state):
    holder, first, second = holding(spawn, "parent"), queued(spawn, "first"), queued(spawn, "second")
    first.kill()
    until(lambda: waiters() == ["second"])
    holder.kill()
    assert second.stdout.readline() == "in\n"
    second.communicate("\n")
    assert list((state / "queues").iterdir())
    membership.remove_unused(lambda place: None)
    assert not list((state / "queues").iterdir())


def test_a_waiter_that_is_stopped_is_passed_over_and_keeps_its_place(spawn):
    holder = holding(spawn)
    stopped, second, third = (queued(spawn, who) for who in ("stopped", "second", "third"))
    stopped.send_signal(signal.SIGSTOP)
    holder.communicate("\n")
    assert second.stdout.readline() == "in\n"
    stopped.send_signal(signal.SIGCONT)
    until(lambda: sum(summary.turn is not None for summary in queue_files.summaries(queue_files.files_of("p"))) == 2)
    second.communicate("\n")
    assert stopped.stdout.readline() == "in\n"
    assert third.poll() is None and "third" in waiters()


def test_each_waiter_is_admitted_by_its_own_values(spawn):
    holding(spawn)
    for pool in (Pool("p", max_running=1, shared_queue=False), Pool("p", max_running=2), Pool("other", max_running=1)):
        ticket = ticket_for(pool)
        ticket.wait()
        assert ticket.waited_s == 0
        ticket.leave()


def test_a_shared_queue_counts_the_runs_of_a_process_that_keeps_its_own(spawn):
    ticket = ticket_for(Pool("p", shared_queue=False))
    ticket.wait()
    waiter = queued(spawn, "waiter")
    ticket.leave()
    assert waiter.stdout.readline() == "in\n"


@pytest.mark.parametrize("shared", [True, False])
def test_a_crowd_of_processes_threads_and_tasks_never_overfills_a_shared_queue(spawn, tmp_path, shared):
    crowd = script("""
        import asyncio, fcntl, threading, time
        from governor import Pool
        from governor._named_pool import pool_request
        pool, overfull = Pool("p", max_running=2, shared_queue=os.environ["SHARED"] == "True"), []

        def take_a_seat():
            for seat in "01":
                file = open(os.environ["SEATS"] + seat, "w")
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return file
                except BlockingIOError:
                    file.close()
            overfull.append(1)
            return open(os.devnull)

        def seated():
            with open(os.environ["SEATS"], "w") as door:
                fcntl.flock(door, fcntl.LOCK_EX)
                return take_a_seat()

        def on_thread():
            for _ in range(15):
                ticket = pool_request(pool).ticket(SandboxPolicy(), "", "", [])
                ticket.wait()
                with seated():
                    time.sleep(0.002)
                ticket.leave()

        async def on_loop():
            ticket = pool_request(pool).ticket(SandboxPolicy(), "", "", [])
            await ticket.wait_async()
            with seated():
                await asyncio.sleep(0.002)
            ticket.leave()

        async def main():
            await asyncio.gather(*(on_loop() for _ in range(40)), *(asyncio.to_thread(on_thread) for _ in range(2)))

        print("ready", flush=True)
        input()
        asyncio.run(main())
        print(len(overfull))
    """)
    callers = [spawn(crowd, SHARED=shared, SEATS=tmp_path / "seat") for _ in range(4)]
    assert [caller.stdout.readline() for caller in callers] == ["ready\n"] * 4
    for caller in callers:
        print(file=caller.stdin, flush=True)
    assert (sum(int(caller.stdout.readline()) for caller in callers) == 0) == shared


def test_thousands_of_waiters_take_two_descriptors_and_are_all_listed():
    pool = Pool("p", max_running=1)

    async def take_turn(ticket):
        await ticket.wait_async()
        ticket.leave()

    async def main():
        before = psutil.Process().num_fds()
        first = pool_request(pool).ticket(SandboxPolicy(), "", "", [])
        await first.wait_async()
        tasks = [
            asyncio.create_task(take_turn(pool_request(pool).ticket(SandboxPolicy(), "", str(n), [])))
            for n in range(2000)
        ]
        await asyncio.sleep(0)
        until(lambda: len(waiters()) == 2000)
        until(lambda: psutil.Process().num_fds() <= before + 2)
        for task in tasks[20:]:
            task.cancel()
        first.leave()
        await asyncio.wait(tasks)
        assert [task.cancelled() for task in tasks] == [False] * 20 + [True] * 1980

    asyncio.run(main())
    assert not queue_files.files_of()


def test_a_waiter_that_an_operator_leaves_no_room_for_is_refused_and_the_next_goes_on():
    pool = Pool("p", memory_bytes=100 << 20)
    holder, large, small = (ticket_for(pool, mib << 20, agent=str(mib)) for mib in (40, 80, 10))
    holder.wait()
    with ThreadPoolExecutor() as threads:
        refused = threads.submit(large.wait)
        until(waiters)
        admitted = in_background(small)
        until(lambda: waiters() == ["80", "10"])
        steering.set_changes("p", {"memory_bytes": 60 << 20})
        with pytest.raises(SandboxPolicyError, match=r"80 MiB, and it has 60 MiB since `governor pool set`"):
            refused.result(60)
    assert admitted.wait(60)
    with pytest.raises(SandboxPolicyError, match="never fit"):
        ticket_for(pool, 80 << 20).wait()
    holder.leave()
    small.leave()
    assert not queue_files.files_of()


def test_a_queue_outlives_the_deletion_of_the_state_folder(state):
    pool = Pool("p", max_running=1)
    holder, waiter = ticket_for(pool), ticket_for(pool, agent="waiter")
    holder.wait()
    admitted = in_background(waiter)
    until(lambda: len(queue_files.files_of()) == 2 and waiters())
    for path in queue_files.files_of():
        os.unlink(path)
    until(lambda: waiters() == ["waiter"])
    assert not admitted.is_set()
    holder.leave()
    assert admitted.wait(60)
    waiter.leave()


class InterruptAt:
    """Raises KeyboardInterrupt at the nth of the points where Python runs signal handlers: around each call."""

    def __init__(self, count):
        self.left = count

    def __call__(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.left -= 1
            if not self.left:
                raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("step", ["wait", "resize", "leave"])
def test_an_interrupt_at_any_moment_leaks_no_place(step):
    pool = Pool("p", memory_bytes=100 << 20, max_running=1)
    descriptors = psutil.Process().num_fds()
    for moment in itertools.count(2):  # The first is the call itself, before any of its code has run.
        ticket, behind = ticket_for(pool, 1 << 20), ticket_for(pool)
        woken, interrupt = [], InterruptAt(moment)
        if step != "wait":
            ticket.wait()
            behind.wake = functools.partial(woken.append, True)
            behind._queue.enter(behind)
        try:
            sys.setprofile(interrupt)
            ticket.resize((2 << 20, 0, 1)) if step == "resize" else getattr(ticket, step)()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if step == "resize" or interrupt.left:
            ticket.leave()
        assert in_background(behind).wait(30) if step == "wait" else woken, moment
        behind.leave()
        assert not queue_files.files_of(), moment
        if interrupt.left:
            break
    assert moment > 20
    until(lambda: psutil.Process().num_fds() <= descriptors)
