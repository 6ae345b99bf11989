"""A fork needs a place in the pool while its parent keeps one, so it is turned away where it could never start."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.callers import script
from support.command import waiters_for
from support.policies import strict
from support.waiting import until

from governor import AsyncSandbox, Pool, Sandbox, SandboxPolicyError

pytestmark = [pytest.mark.backends("portable"), pytest.mark.timeout(90)]  # The backend has no part in the queue.
POLICY = strict().replace(memory_bytes="64M", nproc=16, cpu_cores=None)
STUCK = "would wait for ever"


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture
def open_in(backend, threads):
    """It comes after `threads`, so that its sandboxes close first and no thread is left waiting."""
    with contextlib.ExitStack() as boxes:
        yield lambda pool: boxes.enter_context(Sandbox(POLICY, pool=pool, backend=backend))


def until_waiting(name, count):
    until(lambda: len(waiters_for(name)) == count)


@pytest.mark.parametrize(
    "room", [{"max_running": 1}, {"memory_bytes": "100M"}, {"nproc": 20}, {"max_running": 1, "shared_queue": False}]
)
def test_the_only_sandbox_that_a_pool_has_room_for_cannot_fork(open_in, name, room):
    box = open_in(Pool(name, **room))
    with pytest.raises(SandboxPolicyError, match=STUCK):
        box.fork()
    with box.fork(pool=None) as fork:
        assert fork.run("true").ok


def test_that_holds_for_each_of_many_forks_under_asyncio(backend, name):
    async def forks():
        async with AsyncSandbox(POLICY, pool=Pool(name, max_running=1), backend=backend) as box:
            return await asyncio.gather(*(box.fork() for _ in range(3)), return_exceptions=True)

    assert [STUCK in str(error) for error in asyncio.run(forks())] == [True] * 3


def test_only_the_last_of_the_forks_whose_parents_fill_the_pool_raises(open_in, threads, name):
    pool = Pool(name, max_running=2)
    first, second = open_in(pool), open_in(pool)
    waiting = threads.submit(first.fork)
    until_waiting(name, 1)
    with pytest.raises(SandboxPolicyError, match=STUCK):
        second.fork()
    assert not waiting.done()
    second.close()
    waiting.result(30).close()


def test_a_fork_raises_behind_a_run_that_waits_for_its_parents_room(open_in, threads, run, name):
    pool = Pool(name, memory_bytes="160M")
    box = open_in(pool)
    box.fork().close()
    large = threads.submit(run, ["true"], pool=pool, memory_bytes="128M")
    until_waiting(name, 1)
    with pytest.raises(SandboxPolicyError, match=STUCK):
        box.fork()
    box.close()
    assert large.result(30).ok


FORKER = script("""
    from governor import SANDBOX_STRICT, Pool, Sandbox, SandboxPolicyError
    pool = Pool(os.environ["POOL"], max_running=int(os.environ["MOST"]))
    with Sandbox(SANDBOX_STRICT, pool=pool) as box:
        try:
            box.fork().close()
            print("forked")
        except SandboxPolicyError as error:
            print(error)
""")


def test_the_parents_may_be_in_different_processes(open_in, spawn, backend, name):
    box = open_in(Pool(name, max_running=2))
    other = spawn(FORKER, backend, POOL=name, MOST=2)
    until_waiting(name, 1)
    with pytest.raises(SandboxPolicyError, match=STUCK):
        box.fork()
    box.close()
    assert "forked" in str(other.stdout.readline())


def test_a_fork_raises_inside_a_run_of_the_same_pool_too(run, name):
    result = run(FORKER, pool=Pool(name, max_running=1), extra_env={"POOL": name, "MOST": "1"})
    assert STUCK in result.stdout.decode(), result.stderr
