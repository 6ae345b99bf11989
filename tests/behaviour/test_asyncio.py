import asyncio
import contextlib
import pickle
import random
import resource
import signal
import subprocess
import threading
import time

import pytest
from support.host import scaled
from support.leftovers import footprint, growth, helpers, keeper_of, runs_left
from support.programs import MIB, misbehave, survivors
from support.waiting import until

from governor import SANDBOX_DEFAULT, AsyncSandboxedProcess, Outcome, SandboxPolicy, run_sandboxed_async

pytestmark = pytest.mark.slow_in_guest

QUICK_END = SANDBOX_DEFAULT.replace(grace_seconds=0.1)
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def test_async_runs_give_the_same_results_and_errors(backend):
    async def main():
        def run(argv, policy=QUICK_END, **options):
            return run_sandboxed_async(argv, policy, backend=backend, **options)

        with pytest.raises(FileNotFoundError):
            await run(["no-such-program"])
        return await asyncio.gather(
            run(["cat"], stdin=b"x" * MIB),
            run(misbehave("hog 16 sleep 60"), SandboxPolicy(memory_bytes=8 * MIB)),
            run(misbehave("sleep 60"), SandboxPolicy(wall_seconds=0.2)),
            run(misbehave("flood 1"), SandboxPolicy(output_bytes=1000), stdin=b"x" * MIB),
        )

    echo, hog, sleeper, flood = asyncio.run(main())
    assert echo.ok and echo.stdout == b"x" * MIB
    assert (hog.outcome, sleeper.outcome) == (Outcome.MEMORY, Outcome.WALL_TIME)
    assert flood.ok and flood.stdout_dropped == MIB - 1000


def test_an_async_handle_does_all_that_the_plain_one_does(backend):
    async def main():
        events = []
        argv = misbehave("read say heard read hog 24 sleep 60")
        async with AsyncSandboxedProcess(argv, QUICK_END, backend=backend, on_event=events.append, **PIPES) as agent:
            await agent.pause()
            agent.stdin.write(b"\n")
            await agent.stdin.drain()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(agent.stdout.readline(), 0.3)
            await agent.resume()
            assert await agent.stdout.readline() == b"heard\n"
            with pytest.raises(subprocess.TimeoutExpired):
                await agent.wait(0.05)
            assert agent.poll() is None and (await agent.usage()).tasks_peak == 1
            await agent.update(memory_bytes=8 * MIB)
            result = await agent.communicate(b"\n")
        assert result.outcome is Outcome.MEMORY and agent.poll() == result
        assert [event.limit for event in events] == ["memory"]

    asyncio.run(main())


def test_an_async_handle_has_a_pty_and_ends_with_its_block(backend):
    async def main():
        async with AsyncSandboxedProcess(["sh", "-c", "tty; cat"], QUICK_END, backend=backend, pty=True) as agent:
            assert (await agent.stdout.readline()).startswith(b"/dev/pts/")
        assert agent.poll().outcome is Outcome.CANCELLED

    asyncio.run(main())


async def cancel(task, times=1):
    for _ in range(times):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task


def test_cancelling_at_any_point_ends_the_tree(backend, name):
    async def main():
        def launch(words):
            return asyncio.create_task(run_sandboxed_async(misbehave(words), QUICK_END, backend=backend, agent=name))

        await launch("")
        began = time.monotonic()
        await launch("")
        launch_s, baseline = time.monotonic() - began, footprint()
        for step in range(scaled(30, 8)):
            task = launch("ignore 15 storm 2 sleep 200")
            await asyncio.sleep(launch_s * 1.5 * step / scaled(30, 8))
            await cancel(task)
            assert not survivors()
        impatient = launch("ignore 15 storm 2 sleep 200")
        await asyncio.sleep(launch_s * 2)
        await cancel(impatient, times=5)
        await launch("")
        return baseline

    baseline = asyncio.run(main())
    until(lambda: not runs_left(backend, name) and not growth(baseline))


@contextlib.contextmanager
def stopped(processes):
    """Hold Governor's helpers still. If that blocks the event loop too, a timer lets them go and the test fails."""
    rescued = threading.Event()

    def release():
        for process in processes:
            process.send_signal(signal.SIGCONT)

    timer = threading.Timer(20, lambda: (rescued.set(), release()))
    timer.start()
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        timer.cancel()
        release()
    assert not rescued.is_set(), "the event loop was blocked"


def test_neither_launch_nor_clean_up_blocks_the_loop(backend):
    async def hold(started):
        # More than a socket's buffer, so that even sending the request has to wait.
        large = {f"LARGE_{number}": "x" * 100_000 for number in range(5)}
        async with AsyncSandboxedProcess(misbehave("sleep 200"), QUICK_END, backend=backend, extra_env=large) as agent:
            started.set_result(agent)
            await agent.wait()

    async def main():
        await run_sandboxed_async(["true"], backend=backend)
        started = asyncio.get_running_loop().create_future()
        with stopped(helpers("governor-tmpl") + helpers("governor-keeper")):
            task = asyncio.create_task(hold(started))
            await asyncio.sleep(0.3)
            assert not started.done()
        with stopped([keeper_of(await started)]):
            task.cancel()
            await asyncio.sleep(0.3)
            assert not task.done()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())


@pytest.fixture
def usual_file_limit():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_crowd_half_cancelled_leaves_nothing(backend, name, usual_file_limit):
    count, chance = scaled(200, 30), random.Random(4)
    thread_counts = set()

    async def one(number):
        words = "storm 1 sleep 200" if number % 2 else f"sleep 1 say {number}"
        task = asyncio.create_task(run_sandboxed_async(misbehave(words), QUICK_END, backend=backend, agent=name))
        if number % 2:
            await asyncio.sleep(chance.uniform(0, 3))
            thread_counts.add(threading.active_count())
            await cancel(task)
        else:
            assert (await task).stdout == b"%d\n" % number

    async def crowd(size):
        await asyncio.gather(*map(one, range(size)))

    asyncio.run(crowd(1))
    baseline = footprint()
    asyncio.run(crowd(count))
    assert not survivors()
    assert max(thread_counts) <= baseline["threads"] + 1
    until(lambda: not runs_left(backend, name) and not growth(baseline), 60)


def test_output_can_be_collected_after_a_timeout_and_the_end_of_the_block():
    async def main():
        async with AsyncSandboxedProcess(misbehave("say ready say more sleep 60"), QUICK_END) as agent:
            await agent.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired) as timeout:
                await agent.communicate(timeout=0.3)
        assert pickle.loads(pickle.dumps(timeout.value)).timeout == 0.3
        return await agent.communicate()

    assert asyncio.run(main()).stdout == b"more\n"
