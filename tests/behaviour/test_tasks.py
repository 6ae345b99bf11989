import os
import queue
import signal
import sys

import pytest
from support.policies import hit_names
from support.programs import misbehave, sh, survivors
from support.waiting import until

from governor import LimitHit, Outcome

KERNEL = pytest.mark.backends("cgroup", "systemd")


@KERNEL
@pytest.mark.verdict
def test_a_fork_bomb_is_held_while_a_sibling_forks(run, start):
    events = queue.Queue()
    bomb = start(misbehave("bomb"), nproc=12, on_event=events.put)
    hit = events.get(timeout=60)
    assert isinstance(hit, LimitHit) and (hit.limit, hit.owner) == ("pids", "agent")
    assert len(survivors()) == 12
    assert run(misbehave("storm 20"), nproc=32).ok
    assert bomb.poll() is None
    bomb.kill()
    assert bomb.wait().usage.tasks_peak == 12


@KERNEL
@pytest.mark.verdict
def test_a_bomb_held_until_the_deadline_shows_in_the_hits(run):
    result = run(misbehave("bomb"), nproc=4, wall_seconds=1.5)
    assert result.outcome is Outcome.WALL_TIME and not result.retryable
    assert ("pids", "agent") in hit_names(result)


@pytest.mark.verdict
@pytest.mark.also_in_guest
def test_a_bomb_ends_the_run_when_pids_is_in_kill_on(run):
    result = run(misbehave("bomb"), nproc=12, kill_on=("pids",))
    assert result.outcome is Outcome.PIDS and not result.retryable
    assert "12" in result.message


@pytest.mark.verdict
@pytest.mark.also_in_guest
@pytest.mark.parametrize("kind", ["storm", "threads"])
def test_an_agent_gets_exactly_nproc_tasks(run, backend, layer, kind):
    assert run(misbehave(f"{kind} 7 sleep 0.5"), layer, nproc=8).ok
    over = run(misbehave(f"{kind} 8 sleep 60"), layer, nproc=8)
    assert over.outcome is Outcome.PIDS and hit_names(over) == {("pids", "agent")}
    if backend == "portable":
        assert over.enforced["nproc"] == "watchdog"
    else:
        assert (over.stdout, over.enforced["nproc"]) == (b"7\n", "cgroup")


@KERNEL
@pytest.mark.verdict
def test_a_refused_fork_that_the_agent_survives_is_only_a_hit(run):
    result = run(sh("{storm}; true", storm="storm 20"), nproc=8)
    assert result.ok and hit_names(result) == {("pids", "agent")}


@pytest.mark.also_in_guest
@pytest.mark.slow_in_guest
def test_the_users_other_processes_do_not_count(run, spawn):
    crowd = spawn(misbehave("storm 500 read"))
    try:
        assert crowd.stdout.readline() == "500\n"
        result = run(misbehave("storm 7 sleep 0.3"), nproc=8)
    finally:
        os.killpg(crowd.pid, signal.SIGKILL)
    assert result.ok and result.stdout == b"7\n"
    until(lambda: not survivors())


def test_thread_pool_variables_follow_cpu_cores(run):
    show = sh("echo $OMP_NUM_THREADS,$OPENBLAS_NUM_THREADS,$GOMAXPROCS")
    assert run(show, env={}, cpu_cores=0.5).stdout == b"1,1,1\n"
    # OpenBLAS's own variable would override the caller's choice, so it stays unset.
    assert run(show, env={"OMP_NUM_THREADS": "7"}, cpu_cores=2).stdout == b"7,,2\n"
    assert run(show, env={}).stdout == b",,\n"


@pytest.mark.native  # Debian's numpy starts no threads.
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs more cores than cpu_cores")
def test_numpy_starts_no_more_threads_than_cpu_cores(run):
    count = [sys.executable, "-c", "import numpy, os; print(len(os.listdir('/proc/self/task')))"]
    result = run(count, env={}, cpu_cores=1, nproc=1)
    assert result.ok and not result.hits and result.stdout == b"1\n"
    assert int(run(count, env={}).stdout) > 1
