import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.callers import script, words
from support.host import scaled
from support.leftovers import cgroups, is_dead, remains
from support.policies import hit_names
from support.programs import MIB, misbehave, sh
from support.waiting import until

from governor import Outcome, Pool, SandboxPolicy, SandboxPolicyError, run_sandboxed_async

pytestmark = pytest.mark.slow_in_guest

KERNEL = pytest.mark.backends("cgroup", "systemd")


@pytest.mark.parametrize(
    ("ceiling", "limits"),
    [
        ({"max_running": 1}, {}),
        ({"memory_bytes": 48 * MIB}, {"memory_bytes": 32 * MIB}),
        ({"nproc": 12}, {"nproc": 8}),
    ],
    ids=["max_running", "memory_bytes", "nproc"],
)
def test_a_run_waits_until_it_fits_and_the_wait_is_not_wall_time(run, start, name, ceiling, limits):
    with Pool(name, **ceiling) as pool, ThreadPoolExecutor() as threads:
        with start(misbehave("read"), pool=pool, **limits):
            waiting = threads.submit(run, misbehave(""), pool=pool, wall_seconds=1, **limits)
            time.sleep(1.2)
            assert not waiting.done()
        assert waiting.result(60).ok


def test_overcommit_admits_more_than_the_ceiling(run, start, name):
    with Pool(name, memory_bytes=48 * MIB, overcommit=1.5) as pool:
        first = start(misbehave("read"), pool=pool, memory_bytes=32 * MIB)
        assert run(["true"], pool=pool, memory_bytes=32 * MIB).ok
        assert first.communicate().ok


def test_admission_is_first_come_for_threads_and_tasks_alike(run, start, backend, name, tmp_path):
    def sign(word):
        return sh(f"echo {word} >>{tmp_path}/order")

    async def main(pool):
        def task(word, mib):
            policy = SandboxPolicy(memory_bytes=mib * MIB)
            return run_sandboxed_async(sign(word), policy, pool=pool, backend=backend)

        with start(misbehave("read"), pool=pool, memory_bytes=32 * MIB):
            queued = []
            # The small one would fit at once, but must not pass the large one before it.
            for call in (
                task("large", 64),
                task("cancelled", 64),
                asyncio.to_thread(run, sign("small"), pool=pool, memory_bytes=16 * MIB),
                task("last", 64),
            ):
                queued.append(asyncio.create_task(call))
                await asyncio.sleep(0.4)
            queued.pop(1).cancel()
            assert not (tmp_path / "order").exists()
        await asyncio.gather(*queued)

    with Pool(name, memory_bytes=64 * MIB) as pool:
        asyncio.run(main(pool))
    assert (tmp_path / "order").read_text().split() == ["large", "small", "last"]


def test_a_run_that_can_never_fit_or_fails_to_start_holds_no_place(run, name):
    with Pool(name, memory_bytes=32 * MIB, max_running=1) as pool:
        with pytest.raises(SandboxPolicyError, match=name):
            run(["true"], pool=pool, memory_bytes=64 * MIB)
        with pytest.raises(FileNotFoundError):
            run(["no-such-program"], pool=pool, memory_bytes=32 * MIB)
        assert run(["true"], pool=pool, memory_bytes=32 * MIB).ok


def test_a_crowd_over_the_ceiling_is_queued_and_all_finish(backend, name):
    count = scaled(200, 24)

    async def main():
        policy = SandboxPolicy(memory_bytes=12 * MIB)
        async with Pool(name, memory_bytes=48 * MIB) as pool:
            argv = misbehave("hog 8 sleep 0.05")
            return await asyncio.gather(
                *(run_sandboxed_async(argv, policy, pool=pool, backend=backend) for _ in range(count))
            )

    assert [result.outcome for result in asyncio.run(main())] == [Outcome.EXITED] * count
    until(lambda: not remains(backend, name))


@KERNEL
@pytest.mark.verdict
def test_the_victim_of_an_overcommitted_pool_is_not_blamed(run, start, name):
    with Pool(name, memory_bytes=40 * MIB, overcommit=2) as pool:
        large = start(misbehave("hog 28 say up read"), pool=pool, memory_bytes=36 * MIB)
        assert large.stdout.readline() == b"up\n"
        small = run(misbehave("hog 16"), pool=pool, memory_bytes=36 * MIB)
        victim = large.communicate(b"\n")
    assert (victim.outcome, victim.retryable) == (Outcome.CROWDED_OUT, True)
    assert hit_names(victim) == {("memory", "pool")} and name in victim.message
    assert small.outcome in (Outcome.EXITED, Outcome.CROWDED_OUT)


@KERNEL
@pytest.mark.verdict
def test_an_agent_that_fills_the_pool_alone_is_not_retryable(run, name):
    with Pool(name, memory_bytes=16 * MIB, overcommit=4) as pool:
        result = run(misbehave("hog 32"), pool=pool, memory_bytes=48 * MIB)
    assert (result.outcome, result.retryable) == (Outcome.CROWDED_OUT, False)
    assert run(misbehave("hog 32"), memory_bytes=48 * MIB).ok


@KERNEL
@pytest.mark.verdict
def test_a_fork_refused_at_the_pools_limit_is_crowded_out(run, start, name):
    with Pool(name, nproc=24, overcommit=2) as pool:
        with start(misbehave("storm 15 read"), pool=pool, nproc=20) as first:
            assert first.stdout.readline() == b"15\n"
            second = run(misbehave("storm 15"), pool=pool, nproc=20)
            bystander = first.communicate(b"\n")
        assert (second.outcome, second.retryable) == (Outcome.CROWDED_OUT, True)
        assert hit_names(second) == {("pids", "pool")}
        assert bystander.ok and not bystander.hits
        assert run(misbehave("storm 15"), pool=pool, nproc=20).ok


@KERNEL
@pytest.mark.verdict
def test_a_pool_that_refuses_the_last_fork_that_the_run_may_make_gets_the_blame(run, name):
    with Pool(name, nproc=7, overcommit=2) as pool:
        result = run(misbehave("storm 7"), pool=pool, nproc=8)
    assert (result.outcome, hit_names(result)) == (Outcome.CROWDED_OUT, {("pids", "pool")})
    with Pool(name, nproc=8) as pool:
        result = run(misbehave("storm 7"), pool=pool, nproc=8)  # a scope's anchor takes one of the pool's
    assert result.outcome == ("crowded_out" if result.backend == "systemd" else "exited")
    assert run(misbehave("storm 7"), nproc=8).ok


@KERNEL
@pytest.mark.verdict
def test_a_run_that_outlived_its_own_limit_is_not_blamed_for_the_pools(start, name):
    line = sh("{own}; echo over; read word; exec {shared}", own="hog 48", shared="hog 34 sleep 60")
    with Pool(name, memory_bytes=48 * MIB, overcommit=4) as pool:
        agent = start(line, pool=pool, memory_bytes=40 * MIB, kill_on=())
        assert agent.stdout.readline() == b"over\n"
        with start(misbehave("hog 18 say up read"), pool=pool, memory_bytes=40 * MIB) as neighbour:
            assert neighbour.stdout.readline() == b"up\n"
            result = agent.communicate(b"\n")
    assert (result.outcome, result.retryable) == (Outcome.CROWDED_OUT, True)
    assert hit_names(result) == {("memory", "agent"), ("memory", "pool")}


def test_pages_shared_after_a_fork_count_once_in_a_pool(run, name):
    with Pool(name, memory_bytes=64 * MIB) as pool:
        assert run(misbehave("hog 24 children 8 spin 0.2 sleep 0.5"), pool=pool, memory_bytes=None).ok
        unshared = run(misbehave("children 8 hog 24 sleep 60"), pool=pool, memory_bytes=None)
    assert ("memory", "pool") in hit_names(unshared)


@KERNEL
def test_a_pool_too_small_for_any_run_is_refused(run, name):
    with pytest.raises(SandboxPolicyError, match="512 bytes"):
        run(["true"], pool=Pool(name, memory_bytes=512))
    assert not cgroups(name)


@KERNEL
def test_a_pools_cpu_cores_slows_its_agents(run, name):
    with Pool(name, cpu_cores=0.2) as pool:
        assert run(misbehave("spin 0.3"), pool=pool).duration_s > 1.2


@pytest.mark.verdict
def test_bad_agents_get_their_own_verdicts_beside_good_ones(backend, name):
    policy = SandboxPolicy(memory_bytes=24 * MIB, nproc=12, cpu_seconds=1, wall_seconds=90, kill_on=("memory", "pids"))
    good = "children 3 hog 2 sleep 1"
    expected = [(good, "exited"), ("bomb", "pids"), ("hog 64 sleep 60", "memory"), ("spin 60", "cpu_time")]
    expected += [(good, "exited")] * 2

    async def main():
        async with Pool(name, memory_bytes=256 * MIB, nproc=128) as pool:
            runs = (run_sandboxed_async(misbehave(job), policy, pool=pool, backend=backend) for job, _ in expected)
            return await asyncio.gather(*runs)

    results = asyncio.run(main())
    assert [result.outcome for result in results] == [outcome for _, outcome in expected]
    assert all(result.ok and not result.hits for result in results if result.outcome is Outcome.EXITED)


@KERNEL
def test_processes_share_a_pool_by_name_and_the_last_one_out_removes_it(start, backend, spawn, name):
    code = """
        from governor import Pool
        with Pool(os.environ["POOL"], memory_bytes=64 << 20) as pool:
            with SandboxedProcess(misbehave("sleep 200"), SandboxPolicy(memory_bytes=8 << 20), pool=pool) as agent:
                print(os.path.dirname(agent.cgroup), flush=True)
                input()
    """
    # A dash would nest a slice, and the slash and space are not allowed in one.
    awkward = f"{name}-a/b c"
    with Pool(awkward, memory_bytes=64 * MIB) as pool:
        agent = start(misbehave("read"), pool=pool, memory_bytes=8 * MIB)
        ceiling = Path(agent.cgroup).parent
        other = spawn(script(code), backend, POOL=awkward)
        assert other.stdout.readline() == f"{ceiling}\n"
        agent.communicate()
    assert int((ceiling / "memory.max").read_text()) == 64 * MIB
    assert name not in ceiling.parent.name
    other.communicate("\n")
    until(lambda: not remains(backend, name))


def test_other_limits_under_a_name_in_use_are_refused(run, backend, name):
    rival = script("""
        from governor import Pool, SandboxPolicyError
        try:
            with Pool(os.environ["POOL"], memory_bytes=32 << 20) as pool:
                print(run_sandboxed(["true"], SandboxPolicy(memory_bytes=8 << 20), pool=pool).outcome.value)
        except SandboxPolicyError as error:
            print("refused" if os.environ["POOL"] in str(error) else error)
    """)
    with Pool(name, memory_bytes=64 * MIB) as pool:
        assert run(["true"], pool=pool, memory_bytes=8 * MIB).ok
        assert words(rival, backend, env={"POOL": name}) == ["refused"]
    assert words(rival, backend, env={"POOL": name}) == ["exited"]


def test_a_dead_callers_pool_does_not_hold_its_name(run, backend, spawn, name):
    code = """
        from governor import Pool
        with Pool(os.environ["POOL"], memory_bytes=8 << 20) as pool:
            print(run_sandboxed(["true"], SandboxPolicy(memory_bytes=8 << 20), pool=pool).ok, flush=True)
            input()
    """
    caller = spawn(script(code), backend, POOL=name)
    assert caller.stdout.readline() == "True\n"
    its_helpers = psutil.Process(caller.pid).children(recursive=True)
    caller.kill()
    until(lambda: all(map(is_dead, its_helpers)))
    with Pool(name, memory_bytes=64 * MIB) as pool:
        assert run(misbehave("hog 24"), pool=pool, memory_bytes=32 * MIB).ok
    until(lambda: not remains(backend, name))


@pytest.mark.backends("portable")
def test_pools_of_one_name_share_their_room_whatever_their_max_running(start, name):
    first = start(["cat"], memory_bytes=64 * MIB, pool=Pool(name, memory_bytes=64 * MIB, max_running=1))
    with ThreadPoolExecutor() as threads:
        pool = Pool(name, memory_bytes=64 * MIB, max_running=2)
        second = threads.submit(start, ["true"], memory_bytes=64 * MIB, pool=pool)
        with pytest.raises(TimeoutError):
            second.result(0.5)
        first.communicate()
        assert second.result().wait().ok


@pytest.mark.verdict
@pytest.mark.backends("cgroup")
def test_a_loop_that_uses_its_pools_whole_cpu_quota_was_not_starved(run, name):
    # On one CPU, since moving between them thins out the stall figure.
    loop = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *misbehave("spin 60")]
    result = run(loop, wall_seconds=2.5, pool=Pool(name, cpu_cores=0.1))
    assert (result.outcome, result.retryable) == (Outcome.WALL_TIME, False)
    assert result.usage.cpu_stall_s > 1.25  # which alone would read as starvation
