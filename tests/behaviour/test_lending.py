"""A pool lends memory between each run's reservation and its ceiling, and holds a run when it has none."""

import asyncio
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.callers import script
from support.command import output_of, status_of, waiters_for
from support.host import scaled
from support.leftovers import is_dead, keeper_of
from support.policies import hit_names, strict
from support.programs import MIB, misbehave
from support.sandboxes import SERVER, answers, line
from support.waiting import until

from governor import Held, Outcome, Pool, Sandbox, SandboxPolicy, SandboxPolicyError, run_sandboxed_async

PORTABLE = pytest.mark.backends("portable")  # For what the backend has no part in.
# The pool has room for one ceiling beside the reservations, and not for two bursts.
LIMITS = {"memory_bytes": 128 * MIB, "memory_reserved_bytes": 16 * MIB}
BURST = "hog 100 say full read"
# Slow enough for a sampler on a busy host to stop it in time.
GENTLE_BURST = "hog 20 sleep 0.2 " * 5 + "say full read"


@pytest.fixture
def pool(name):
    with Pool(name, memory_bytes=176 * MIB) as pool:
        yield pool


@pytest.fixture
def full(start, pool):
    """A run that has borrowed most of the pool, until it is given a line."""
    handle = start(misbehave(BURST), pool=pool, **LIMITS)
    assert handle.stdout.readline() == b"full\n"
    return handle


@pytest.fixture
def held(start, pool, full):
    return start_held(start, pool)


def start_held(start, pool, argv=None, **arguments):
    handle = start(argv or misbehave(GENTLE_BURST), pool=pool, **LIMITS | arguments)
    until_held(handle.run_id)
    return handle


def until_held(run_id):
    """The first holds are brief, since the other borrower gives back what it doesn't use."""
    until(lambda: (status_of(run_id)["held_for_s"] or 0) > scaled(0.4, 2.5))


def stands_still(handle):
    def size():
        return psutil.Process(handle.pid).memory_info().rss

    time.sleep(0.3)
    before = size()
    time.sleep(0.6)
    return size() == before < 100 * MIB


@pytest.mark.verdict
def test_a_run_is_held_until_there_is_room_and_the_hold_is_not_wall_time(start, pool, full):
    events = []
    arguments = {"pool": pool, "on_event": events.append, "wall_seconds": scaled(3, 15), **LIMITS}
    held = start(misbehave(GENTLE_BURST), **arguments)
    until_held(held.run_id)
    assert status_of(held.run_id)["state"] == "held" and stands_still(held)
    time.sleep(scaled(2, 0))
    assert full.communicate(b"\n").ok and full.wait().usage.held_s == 0
    result = held.communicate(b"\n")
    assert result.ok and result.usage.held_s > scaled(3, 1) and "held" not in result.message
    holds = [event for event in events if isinstance(event, Held)]
    assert (holds[0], holds[-1], holds[0].run_id) == (Held("memory", True), Held("memory", False), held.run_id)


@pytest.mark.slow_in_guest
def test_nothing_is_held_with_room_in_the_pool_or_with_no_ceiling_on_it(run, name):
    for pool in (Pool(name, memory_bytes=512 * MIB), Pool(name, max_running=4), None):
        result = run(misbehave("hog 100 sleep 0.2"), pool=pool, **LIMITS)
        assert result.ok and result.usage.held_s == 0


@pytest.mark.slow_in_guest
def test_a_run_within_its_reservation_is_never_held(start, pool, on_disk):
    """Its page cache is far more than its reservation."""
    modest = start(misbehave(f"read hog 10 files {on_disk} {scaled(8, 3)} 8192 sleep 0.3"), pool=pool, **LIMITS)
    assert start(misbehave(BURST), pool=pool, **LIMITS).stdout.readline() == b"full\n"
    start_held(start, pool)
    result = modest.communicate(b"\n")
    assert result.ok and result.usage.held_s == 0


@pytest.mark.slow_in_guest
def test_when_all_burst_at_once_all_finish_where_overcommit_kills_some(backend, name):
    count = scaled(12, 6)

    async def outcomes(pool, reserved_bytes):
        policy = SandboxPolicy(memory_bytes=64 * MIB, memory_reserved_bytes=reserved_bytes, wall_seconds=120)
        argv = misbehave(f"sleep {scaled(1, 4)} " + "hog 14 sleep 0.1 " * 4 + f"sleep {0.2 if reserved_bytes else 3}")
        async with pool:
            runs = [run_sandboxed_async(argv, policy, pool=pool, backend=backend) for _ in range(count)]
            return await asyncio.gather(*runs)

    size_bytes = (56 + 8 * count) * MIB  # The reservations and one ceiling, with nothing to spare.
    lent = asyncio.run(outcomes(Pool(name, memory_bytes=size_bytes), 8 * MIB))
    assert all(result.ok for result in lent), [result.message for result in lent]
    assert any(result.usage.held_s for result in lent)
    squeezed = asyncio.run(outcomes(Pool(name, memory_bytes=size_bytes, overcommit=8), None))
    assert {result.outcome for result in squeezed} == {Outcome.EXITED, Outcome.CROWDED_OUT}
    if backend == "portable":  # Two of them fit, and Governor ends no more than it must. The kernel is less exact.
        assert sum(result.ok for result in squeezed) >= size_bytes // (58 * MIB)


@pytest.mark.slow_in_guest
def test_a_hog_gets_memory_at_its_own_ceiling(start, pool, full):
    hog = start_held(start, pool, misbehave("hog 20 sleep 0.2 " * 3 + "hog 200 sleep 60"))
    assert full.communicate(b"\n").ok
    result = hog.wait()
    assert (result.outcome, hit_names(result)) == (Outcome.MEMORY, {("memory", "agent")})


@pytest.mark.slow_in_guest
def test_a_run_that_needs_more_than_the_whole_pool_is_ended_at_once(run, name):
    result = run(
        misbehave("hog 200 sleep 60"), pool=Pool(name, memory_bytes=64 * MIB), **LIMITS | {"memory_bytes": "1G"}
    )
    assert (result.outcome, hit_names(result)) == (Outcome.CROWDED_OUT, {("memory", "pool")})
    assert result.usage.held_s < 10


@PORTABLE
def test_a_reservation_that_can_never_fit_raises(run, pool):
    with pytest.raises(SandboxPolicyError, match=r"never fit.*memory_reserved_bytes of 200 MiB"):
        run(["true"], pool=pool, memory_bytes="1G", memory_reserved_bytes="200M")
    assert run(["true"], pool=pool, memory_bytes="64M", memory_reserved_bytes="200M").ok


@pytest.mark.slow_in_guest
def test_a_loan_comes_back_when_its_borrower_shrinks(start, pool):
    first = start(misbehave(f"{BURST} free say empty read"), pool=pool, **LIMITS)
    assert first.stdout.readline() == b"full\n"
    held = start_held(start, pool)
    os.write(first.stdin.fileno(), b"\n")
    assert held.stdout.readline() == b"full\n"
    assert status_of(first.run_id)["memory_lent_bytes"] == 0 and first.poll() is None


@pytest.mark.parametrize("priority", ["low", "normal"])
@PORTABLE
def test_after_too_long_a_hold_the_youngest_of_the_lowest_priority_is_ended(start, name, priority):
    with Pool(name, memory_bytes=160 * MIB, max_hold_seconds=scaled(2, 4)) as pool:
        older = start(misbehave(BURST), pool=pool, priority=priority, **LIMITS)
        assert older.stdout.readline() == b"full\n"
        younger = start_held(start, pool)
        ended, spared = (older, younger) if priority == "low" else (younger, older)
        result = ended.wait(60)
        assert (result.outcome, result.retryable) == (Outcome.CROWDED_OUT, True)
        assert spared.communicate(b"\n").ok


@PORTABLE
def test_a_failure_after_a_long_hold_names_the_hold(start, pool, full):
    failing = start_held(start, pool, misbehave(GENTLE_BURST + " exit 3"))
    time.sleep(1.2)
    full.communicate(b"\n")
    result = failing.communicate(b"\n")
    assert result.exit_code == 3 and "The hold may be the cause" in result.message


@pytest.mark.slow_in_guest
def test_a_hold_never_undoes_a_pause_nor_a_resume_a_hold(full, held):
    held.pause()
    assert status_of(held.run_id)["state"] == "paused"
    held.resume()
    assert status_of(held.run_id)["state"] == "held" and stands_still(held)
    held.pause()
    assert full.communicate(b"\n").ok
    assert stands_still(held) and status_of(held.run_id)["state"] == "paused"
    held.resume()
    assert held.communicate(b"\n").ok


@pytest.mark.parametrize("how", ["kill", "terminate", "signal"])
@pytest.mark.slow_in_guest
def test_a_held_run_can_be_ended(held, how):
    held.send_signal(signal.SIGTERM) if how == "signal" else getattr(held, how)()
    assert held.wait(30).outcome is Outcome.CANCELLED


@PORTABLE
def test_a_held_run_goes_on_in_a_drained_pool(name, full, held):
    output_of("pool", "drain", name)
    try:
        assert full.communicate(b"\n").ok and held.communicate(b"\n").ok
    finally:
        output_of("pool", "open", name)


@pytest.mark.slow_in_guest
def test_a_lowered_ceiling_ends_a_held_run(held):
    held.update(memory_bytes=8 * MIB)
    assert held.wait(30).outcome is Outcome.MEMORY


@PORTABLE
def test_a_raised_pool_lets_a_held_run_go_on(name, full, held):
    output_of("pool", "set", name, "--memory", "512M")
    assert held.stdout.readline() == b"full\n" and full.poll() is None


@pytest.mark.slow_in_guest
def test_a_lowered_pool_ends_a_borrower_and_leaves_nothing_held(name, full, held):
    output_of("pool", "set", name, "--memory", "110M")
    until(lambda: any(result and result.outcome is Outcome.CROWDED_OUT for result in (full.poll(), held.poll())))
    assert {handle.communicate(b"\n").outcome for handle in (full, held)} <= {Outcome.EXITED, Outcome.CROWDED_OUT}


@pytest.mark.parametrize("whose", ["the borrower's", "the held run's"])
@pytest.mark.slow_in_guest
def test_a_dead_keeper_leaves_nothing_lent_or_frozen(full, held, whose):
    lost, other = (full, held) if whose == "the borrower's" else (held, full)
    process = psutil.Process(lost.pid)
    keeper_of(lost).kill()
    assert lost.wait(60).outcome is Outcome.LOST and is_dead(process)
    assert other.communicate(b"\n").ok


CALLER = script("""
    from governor import Pool
    pool = Pool(os.environ["POOL"], memory_bytes=176 << 20, max_running=int(os.environ["MOST"]))
    policy = SandboxPolicy(memory_bytes="128M", memory_reserved_bytes="16M")
    with SandboxedProcess(misbehave("hog 100 say full sleep 60"), policy, pool=pool) as agent:
        agent.stdout.readline()
        print(agent.pid, flush=True)
        agent.wait()
""")


@PORTABLE
def test_a_dead_callers_loan_goes_to_a_run_of_another_process(spawn, start, backend, pool, name):
    caller = spawn(CALLER, backend, POOL=name, MOST=9)
    caller.stdout.readline()
    held = start_held(start, pool)
    caller.kill()
    assert held.communicate(b"\n").ok


@PORTABLE
def test_a_runs_place_is_free_when_it_ends_though_its_caller_is_stopped(spawn, run, backend, name):
    caller = spawn(CALLER, backend, POOL=name, MOST=1)
    agent = psutil.Process(int(caller.stdout.readline()))
    caller.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(run, ["true"], pool=Pool(name, memory_bytes=176 * MIB, max_running=1))
        until(lambda: waiters_for(name))
        agent.kill()
        assert waiting.result(30).ok


@pytest.mark.slow_in_guest
def test_an_update_takes_no_more_than_the_pool_has(start, name):
    with Pool(name, memory_bytes=160 * MIB, nproc=40) as pool:
        first, second = (start(misbehave("read"), pool=pool, memory_bytes=64 * MIB, nproc=16) for _ in range(2))
        for too_much in ({"memory_bytes": 128 * MIB}, {"nproc": 32}):
            with pytest.raises(SandboxPolicyError, match="has no room for"):
                first.update(**too_much)
        assert status_of(first.run_id)["limits"]["memory_bytes"] == 64 * MIB
        second.update(memory_reserved_bytes=16 * MIB, nproc=8)
        first.update(memory_bytes=128 * MIB, memory_reserved_bytes=16 * MIB, nproc=32)
        assert status_of(first.run_id)["memory_reserved_bytes"] == 16 * MIB


@PORTABLE
def test_a_queue_serves_the_highest_priority_first(run, start, name, tmp_path):
    with Pool(name, max_running=1) as pool, ThreadPoolExecutor() as threads, start(misbehave("read"), pool=pool):
        for count, priority in enumerate(("low", "normal", "high"), start=1):
            threads.submit(run, ["sh", "-c", f"echo {priority} >>{tmp_path}/order"], pool=pool, priority=priority)
            until(lambda count=count: len(waiters_for(name)) == count)
    assert Path(tmp_path / "order").read_text().split() == ["high", "normal", "low"]


@pytest.fixture
def box(backend, pool):
    policy = strict().replace(nproc=None, cpu_cores=None, fsize_bytes=None, tmp_bytes="120M", **LIMITS)
    with Sandbox(policy, pool=pool, backend=backend) as box:
        yield box


@pytest.mark.slow_in_guest
def test_in_a_sandbox_only_the_growing_command_is_held_and_a_new_one_can_end_it(box, full):
    box.run(SERVER)
    hog = box.start(f"echo $$ >/tmp/pid; exec {line(GENTLE_BURST)}")
    until_held(box.id)
    assert answers(box) and hog.usage().held_s > 0
    killer = box.run("kill $(cat /tmp/pid)")
    assert killer.ok and killer.usage.held_s == 0
    assert hog.wait(30).exit_code == -signal.SIGTERM
    until(lambda: (status_of(box.id)["state"], status_of(box.id)["memory_lent_bytes"]) == ("running", 0))
    assert box.usage().held_s > 0


@pytest.mark.slow_in_guest
def test_files_in_a_sandboxs_tmp_are_borrowed_until_they_are_deleted(box, full):
    writer = box.start(f"for n in 1 2 3 4 5; do {line('files /tmp 1 20480')}; sleep 0.2; done")
    until_held(box.id)
    assert full.communicate(b"\n").ok and writer.wait(60).ok
    assert status_of(box.id)["memory_lent_bytes"] >= 80 * MIB
    assert box.run("find /tmp -maxdepth 1 -type f -delete").ok
    until(lambda: status_of(box.id)["memory_lent_bytes"] == 0)


@pytest.mark.slow_in_guest
def test_pausing_and_resuming_a_sandbox_leaves_its_hold_in_place(box, full):
    hog = box.start(misbehave(GENTLE_BURST))
    until_held(box.id)
    box.pause()
    box.resume()
    assert stands_still(hog)
    box.pause()
    assert full.communicate(b"\n").ok and stands_still(hog)
    box.resume()
    assert hog.wait(60).ok


@PORTABLE
def test_a_refused_reservation_does_not_stay_as_a_loan(full, held):
    assert stands_still(held)
    lent_bytes = status_of(held.run_id)["memory_lent_bytes"]
    for _ in range(3):
        with pytest.raises(SandboxPolicyError, match="has no room for"):
            held.update(memory_reserved_bytes=120 * MIB)
    assert stands_still(held) and status_of(held.run_id)["memory_lent_bytes"] <= lent_bytes + 8 * MIB


@pytest.mark.slow_in_guest
def test_an_idle_sandbox_gets_a_raised_reservation_at_once(box):
    box.update(memory_reserved_bytes=None)
    result = box.run(misbehave("hog 100"), timeout=20)
    assert result.ok and result.usage.held_s == 0


@PORTABLE
def test_a_small_command_is_not_ended_for_files_that_it_cannot_free(backend, start, name):
    with Pool(name, memory_bytes=160 * MIB, max_hold_seconds=scaled(2, 4)) as pool:
        policy = strict().replace(priority="low", fsize_bytes=None, tmp_bytes="120M", **LIMITS)
        with Sandbox(policy, pool=pool, backend=backend) as box:
            assert box.run(misbehave("files /tmp 1 92160 sleep 0.1")).ok
            small = box.start(misbehave("sleep 60"))
            assert start_held(start, pool).wait(60).outcome is Outcome.CROWDED_OUT
            assert small.poll() is None


@PORTABLE
def test_a_command_that_fails_while_its_server_is_held_is_told_so(box, full):
    box.run(f"{line(GENTLE_BURST.replace('read', 'sleep 60'))} &")
    until_held(box.id)
    assert "other processes of its sandbox were held" in box.run("sleep 1.5; false").message
    assert "held" not in box.run("false").message


@pytest.mark.backends("cgroup", "systemd")
def test_sandboxes_that_burst_again_and_again_never_crowd_each_other_out(backend, name):
    """Each command may find an earlier one's loan, or the room that a held sandbox gets, and must take neither."""
    policy = SandboxPolicy(memory_bytes=64 * MIB, memory_reserved_bytes=16 * MIB)

    def outcomes(pool):
        with Sandbox(policy, pool=pool, backend=backend) as box:
            box.run(f"{line('sleep 200')} &")
            return [box.run(misbehave("hog 54 sleep 0.05")).outcome for _ in range(scaled(30, 8))]

    with Pool(name, memory_bytes=104 * MIB) as pool, ThreadPoolExecutor() as threads:
        assert {one for lane in threads.map(outcomes, [pool] * 3) for one in lane} == {Outcome.EXITED}


@pytest.mark.verdict
@pytest.mark.slow_in_guest
@pytest.mark.backends("cgroup", "systemd")
def test_runs_that_burst_inside_one_system_call_all_finish(run, name):
    """With huge pages, such a `read` goes through `memory.high` unseen, unless it chances on an ordinary page."""
    burst = ["sh", "-c", "dd if=/dev/zero bs=140M count=1 iflag=fullblock | sleep 1"]
    limits = {"memory_bytes": "160M", "memory_reserved_bytes": "16M"}
    with Pool(name, memory_bytes="400M") as pool, ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: run(burst, pool=pool, **limits), range(4)))
    assert all(result.ok for result in results), [result.message for result in results]


@pytest.mark.slow_in_guest
def test_only_a_pool_with_a_ceiling_on_memory_keeps_huge_pages_from_its_runs(run, backend, name, pool):
    ask = ["grep", "THP_enabled", "/proc/self/status"]
    assert run(ask, pool=pool, **LIMITS).stdout.split()[1] == b"0"
    with Sandbox(strict().replace(nproc=None, cpu_cores=None, **LIMITS), pool=pool, backend=backend) as box:
        assert box.run(ask).stdout.split()[1] == b"0"
    on_the_host = subprocess.check_output(ask)
    assert run(ask, pool=Pool(name + "-open", max_running=1), **LIMITS).stdout == on_the_host


@pytest.mark.slow_in_guest
def test_a_paused_command_stays_paused_when_its_sandbox_is_paused_and_resumed(open_box):
    box = open_box()
    paused, other = (box.start(misbehave("read say done"), stdin=subprocess.PIPE) for _ in range(2))
    paused.pause()
    box.pause()
    box.resume()
    os.write(paused.stdin.fileno(), b"\n")
    assert other.communicate(b"\n").ok
    time.sleep(0.3)
    assert paused.poll() is None
    paused.resume()
    assert paused.wait(30).ok


@PORTABLE
def test_a_sampled_pool_stays_near_its_ceiling_when_all_burst_at_once(start, name):
    """Whoever gets its memory keeps it, so the sum stops rising once every run is full or held."""

    def is_at_rest(handle):
        return status_of(handle.run_id)["state"] == "held" or size_bytes(handle) > 100 * MIB

    def size_bytes(handle):
        memory = psutil.Process(handle.pid).memory_info()
        return memory.rss - memory.shared

    with Pool(name, memory_bytes=256 * MIB) as pool:
        limits = {"memory_bytes": 128 * MIB, "memory_reserved_bytes": 8 * MIB}
        handles = [start(misbehave("read hog 100 read"), pool=pool, **limits) for _ in range(12)]
        time.sleep(0.3)
        for handle in handles:
            os.write(handle.stdin.fileno(), b"\n")
        until(lambda: all(map(is_at_rest, handles)))
        assert 100 * MIB < sum(map(size_bytes, handles)) <= (256 + 128) * MIB
