"""In the bullseye guest, as root. Linux 5.10 has no pids.peak, memory.peak, oom_group_kill, cgroup.kill or Landlock."""

import pytest
from support.policies import hit_names
from support.programs import MIB, misbehave

from governor import SANDBOX_WORKSPACE, Outcome, Pool, Sandbox, SandboxNotAvailable, SandboxPolicy

pytestmark = pytest.mark.backends("cgroup", "systemd")


def test_a_runs_own_limits_are_its_own(run):
    stormed, hogged = (
        run(misbehave("storm 12"), nproc=8),
        run(misbehave("children 3 hog 16 sleep 60"), memory_bytes="24M"),
    )
    assert (stormed.outcome, hit_names(stormed)) == (Outcome.PIDS, {("pids", "agent")})
    assert (hogged.outcome, [(hit.owner, hit.count) for hit in hogged.hits]) == (Outcome.MEMORY, [("agent", 1)])
    assert hogged.usage.memory_peak_bytes is None and stormed.usage.tasks_peak is None
    assert run(misbehave("storm 4 hog 8"), nproc=8, memory_bytes="24M").ok


def test_a_pool_that_is_larger_than_the_runs_limit_but_full_gets_the_blame(run, start):
    with Pool("tasks", nproc=24, overcommit=2) as pool:
        with start(misbehave("storm 15 read"), pool=pool, nproc=20) as first:
            assert first.stdout.readline() == b"15\n"
            second = run(misbehave("storm 15"), pool=pool, nproc=20)
        assert (second.outcome, hit_names(second)) == (Outcome.CROWDED_OUT, {("pids", "pool")})
        assert run(misbehave("storm 15"), pool=pool, nproc=20).ok


def test_the_victim_of_a_pools_memory_is_not_blamed(run, start):
    with Pool("memory", memory_bytes=40 * MIB, overcommit=2) as pool:
        large = start(misbehave("hog 28 say up read"), pool=pool, memory_bytes=36 * MIB)
        assert large.stdout.readline() == b"up\n"
        run(misbehave("hog 16"), pool=pool, memory_bytes=36 * MIB)
        victim = large.communicate(b"\n")
    assert (victim.outcome, hit_names(victim)) == (Outcome.CROWDED_OUT, {("memory", "pool")})


def test_a_sandboxs_ceiling_is_told_from_a_commands_limit(backend):
    with Sandbox(SandboxPolicy(nproc=12), backend=backend) as box:
        assert hit_names(box.run(misbehave("storm 8"), nproc=4)) == {("pids", "agent")}
    with Sandbox(SandboxPolicy(nproc=12), backend=backend) as box:
        assert hit_names(box.run(misbehave("storm 20"))) == {("pids", "sandbox")}


def test_the_workspace_gets_the_old_bubblewrap_and_landlock_names_the_kernel_that_it_needs(run):
    assert run(["true"], SANDBOX_WORKSPACE).isolation == "bubblewrap"
    with pytest.raises(SandboxNotAvailable, match=r"5\.13"):
        run(["true"], SANDBOX_WORKSPACE, use_bubblewrap=False)
