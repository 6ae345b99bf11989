import contextlib
import os
import time

import pytest
from support.policies import hit_names
from support.programs import misbehave

from governor import Outcome

pytestmark = [pytest.mark.verdict, pytest.mark.slow_in_guest]


@pytest.mark.also_in_guest
def test_a_chain_of_children_shares_one_budget(run, layer):
    result = run(misbehave("chain 20 spin 0.5"), layer, cpu_seconds=1)
    assert (result.outcome, result.rlimit_hit) == (Outcome.CPU_TIME, "cpu")
    assert not result.timed_out and not result.retryable
    assert hit_names(result) == {("cpu_time", "agent")}
    assert 0.95 <= result.usage.cpu_s < 5
    control = run(misbehave("chain 2 spin 0.1"), layer, cpu_seconds=1)
    assert control.ok and control.usage.cpu_s >= 0.18


def test_ignoring_the_signals_buys_a_busy_loop_nothing(run):
    assert run(misbehave("ignore 24 ignore 15 spin 60"), cpu_seconds=1, grace_seconds=0).outcome is Outcome.CPU_TIME


def test_dead_orphans_count_towards_the_budget(run):
    orphans = " ".join(misbehave("daemon spin 0.3"))
    result = run(["sh", "-c", f"for i in 1 2 3 4 5 6 7 8; do {orphans} | cat; done"], cpu_seconds=1)
    assert result.outcome is Outcome.CPU_TIME


def test_sleep_costs_no_cpu_time(run):
    assert run(misbehave("sleep 1.2"), cpu_seconds=1).ok


@pytest.mark.backends("cgroup", "systemd")
def test_cpu_cores_slows_the_tree_down(run):
    slowed = run(misbehave("children 2 spin 0.15"), cpu_cores=0.2)
    assert slowed.ok and slowed.enforced["cpu_cores"] == "cgroup"
    assert slowed.duration_s > 1.2 and slowed.usage.throttled_s > 0
    assert not run(misbehave("children 2 spin 0.15")).usage.throttled_s


@pytest.mark.backends("cgroup", "systemd")
def test_waiting_for_its_own_quota_is_not_starvation(run):
    result = run(misbehave("spin 60"), cpu_cores=0.05, wall_seconds=1.5)
    assert result.outcome is Outcome.WALL_TIME and not result.retryable


def test_a_loaded_host_changes_no_cpu_verdict_and_is_blamed_for_a_time_out(run, start):
    cpus = sorted(os.sched_getaffinity(0))[:2]

    def on(cpu, script):
        return ["taskset", "-c", str(cpu), *misbehave(script)]

    # The load is other runs, since the scheduler shares a CPU between cgroups before it does between processes.
    rivals = [start(on(cpu, "read spin 60")) for cpu in cpus * 3]
    for rival in rivals:
        rival.stdin.close()
    asleep = start(misbehave("sleep 60"), wall_seconds=1.5)
    starved = start(on(cpus[0], "spin 60"), wall_seconds=1.5)
    # A busy host moves a process about, which thins out the kernel's figure for its wait.
    time.sleep(0.6)
    with contextlib.suppress(ProcessLookupError):
        os.sched_setaffinity(starved.pid, cpus[-1:])
    starved, asleep = starved.wait(), asleep.wait()
    assert (starved.outcome, starved.retryable) == (Outcome.WALL_TIME, True)
    assert (asleep.outcome, asleep.retryable) == (Outcome.WALL_TIME, False)
    assert "CPU" in starved.message and "CPU" not in asleep.message

    for rival in rivals[1:]:
        rival.kill()
    under = run(on(cpus[0], "spin 0.6"), cpu_seconds=1)
    assert under.ok and under.duration_s > 0.9
    assert run(on(cpus[0], "spin 60"), cpu_seconds=1).outcome is Outcome.CPU_TIME
