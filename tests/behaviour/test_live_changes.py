"""pause, resume and update."""

import select
import subprocess
import time

import pytest
from support import host
from support.policies import hit_names, strict
from support.programs import MIB, misbehave, sh
from support.waiting import until

from governor import Outcome, SandboxNotAvailable, SandboxPolicyError

pytestmark = pytest.mark.slow_in_guest


@pytest.mark.also_in_guest
def test_pause_stops_the_whole_tree_until_resume(start, layer):
    agent = start(sh("{spinner}; echo up; read line; echo woke", spinner="daemon spin 100"), layer)
    assert agent.stdout.readline() == b"up\n"
    agent.pause()
    paused_at_s = agent.usage().cpu_s
    agent.stdin.close()
    assert not select.select([agent.stdout], [], [], 0.5)[0]
    assert agent.usage().cpu_s - paused_at_s < 0.03
    agent.resume()
    assert agent.stdout.readline() == b"woke\n"
    assert agent.wait().ok


def test_a_pause_is_not_wall_time(start):
    agent = start(misbehave("sleep 200"), wall_seconds=1.5)
    agent.pause()
    with pytest.raises(subprocess.TimeoutExpired):
        agent.wait(2)
    agent.resume()
    assert agent.wait(30).timed_out


@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_a_paused_agent_can_be_ended(start, end):
    agent = start(misbehave("trap say up sleep 200"), grace_seconds=60)
    agent.stdout.readline()
    agent.pause()
    getattr(agent, end)()
    result = agent.communicate(timeout=30)
    assert (result.outcome, result.stdout) == (Outcome.CANCELLED, b"term\n" if end == "terminate" else b"")


def test_a_raised_memory_limit_lets_the_agent_through(start):
    agent = start(misbehave("read hog 24 sleep 0.5"), memory_bytes=8 * MIB)
    agent.update(memory_bytes=64 * MIB)
    assert agent.communicate(b"\n").ok


@pytest.mark.verdict
def test_a_lowered_memory_limit_is_the_one_quoted(start):
    agent = start(misbehave("read hog 24 sleep 60"), memory_bytes=64 * MIB)
    agent.update(memory_bytes=8 * MIB)
    result = agent.communicate(b"\n")
    assert result.outcome is Outcome.MEMORY and "8 MiB" in result.message


@pytest.mark.verdict
@pytest.mark.parametrize(
    ("line", "mib"), [("head -c 20M /dev/zero >/tmp/x; {wait}", 12), ("{hog}", 1)], ids=["tmpfs", "hog"]
)
def test_memory_lowered_below_what_is_in_use_ends_the_run_with_memory(start, line, mib):
    line = sh(line, wait="say up sleep 60", hog="hog 10 say up sleep 60")
    for _ in range(3):
        agent = start(line, strict(), memory_bytes=64 * MIB)
        assert agent.stdout.readline() == b"up\n"
        agent.update(memory_bytes=mib * MIB)
        result = agent.wait(30)
        assert (result.outcome, result.retryable) == (Outcome.MEMORY, False) and f"limit {mib} MiB" in result.message


@pytest.mark.backends("cgroup", "systemd")
def test_a_tiny_memory_limit_holds_and_can_be_raised(run, start):
    for size_bytes, shown in ((512, "512 B"), (100 * 1024, "100 KiB"), (2 * MIB, "2 MiB")):
        result = run(misbehave("hog 3"), memory_bytes=size_bytes)
        assert (result.outcome, result.enforced["memory_bytes"]) == ("memory", "cgroup") and shown in result.message
    agent = start(misbehave("read hog 12"), memory_bytes=3 * MIB)
    agent.update(memory_bytes=32 * MIB)
    assert agent.communicate().ok


@pytest.mark.verdict
@pytest.mark.backends("cgroup", "systemd")
@pytest.mark.parametrize(
    ("script", "name", "before", "after", "outcome", "shown"),
    [("storm 9", "nproc", 4, 50, "pids", "4"), ("hog 24", "memory_bytes", 8 * MIB, 64 * MIB, "memory", "8 MiB")],
    ids=["pids", "memory"],
)
def test_a_limit_that_was_raised_after_a_hit_is_quoted_as_it_was(start, script, name, before, after, outcome, shown):
    agent = start(sh("{hit}; echo over; read word; exit 1", hit=script), kill_on=(), **{name: before})
    until(lambda: agent.stdout.readline() == b"over\n")
    agent.update(**{name: after})
    result = agent.communicate()
    assert (result.outcome, hit_names(result)) == (outcome, {(outcome, "agent")})
    assert f"(limit {shown})" in result.message


def test_nproc_changes_live(start, layer):
    raised = start(misbehave("read storm 7 sleep 0.3"), layer, nproc=2)
    raised.update(nproc=8)
    assert raised.communicate(b"\n").ok
    lowered = start(misbehave("read storm 7 sleep 60"), layer, nproc=16)
    lowered.update(nproc=7)
    assert lowered.communicate(b"\n").outcome is Outcome.PIDS


def test_budgets_can_be_extended(start):
    agent = start(misbehave("read spin 3.2"), cpu_seconds=1, wall_seconds=3)
    agent.update(cpu_seconds=60, wall_seconds=None)
    result = agent.communicate(b"\n")
    assert result.ok, result.message


@pytest.mark.parametrize(
    ("change", "outcome"),
    [({"wall_seconds": 0.2}, "wall_time"), ({"cpu_seconds": 1}, "cpu_time"), ({"write_bytes": MIB}, "disk")],
    ids=["wall", "cpu", "write"],
)
def test_a_budget_can_be_set_on_a_run_that_had_none(start, on_disk, change, outcome):
    agent = start(misbehave("files . 1 2048 spin 60"), wall_seconds=None, cwd=on_disk)
    agent.update(**change)
    assert agent.wait(50).outcome == outcome


@pytest.mark.backends("cgroup", "systemd")
def test_cpu_cores_changes_live(start):
    agent = start(misbehave("spin 60"))
    time.sleep(0.3)
    assert not agent.usage().throttled_s
    agent.update(cpu_cores=0.05)
    until(lambda: agent.usage().throttled_s)


def test_an_update_that_cannot_be_made_changes_nothing(start):
    agent = start(misbehave("read hog 24 sleep 0.5"), memory_bytes=64 * MIB)
    for impossible in ({"nproc": -1}, {"use_bubblewrap": True}, {"no_such_limit": 1}):
        with pytest.raises(SandboxPolicyError, match=next(iter(impossible))):
            agent.update(memory_bytes=8 * MIB, **impossible)
    assert agent.communicate(b"\n").ok


@pytest.mark.backends("portable")
def test_an_update_that_the_backend_cannot_enforce_raises(start):
    agent = start(misbehave("read hog 24 sleep 0.5"), memory_bytes=64 * MIB)
    with pytest.raises(SandboxNotAvailable, match="cpu_cores"):
        agent.update(memory_bytes=8 * MIB, cpu_cores=1)
    assert agent.communicate(b"\n").ok


@pytest.mark.backends("systemd")
def test_resume_raises_while_systemd_holds_the_run_frozen(start):
    agent = start(misbehave("read"))
    host.systemctl("freeze", agent.unit)
    with pytest.raises(SandboxNotAvailable, match="systemctl thaw"):
        agent.resume()
    host.systemctl("thaw", agent.unit)
    agent.resume()
    assert agent.communicate().ok
