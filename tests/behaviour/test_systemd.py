"""A scope as systemctl sees and changes it, through pystemd and through busctl."""

import subprocess

import pytest
from support import host
from support.callers import script, without_pystemd, words
from support.leftovers import remains
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Outcome

pytestmark = pytest.mark.backends("systemd")


def shown(agent, *names):
    lines = host.systemctl("show", agent.unit, "-p", ",".join(names)).splitlines()
    return [dict(line.split("=", 1) for line in lines)[name] for name in names]


def test_status_shows_the_agent_its_command_and_its_limits(start):
    agent = start(["sleep", "123"], memory_bytes=64 * MIB, nproc=8, agent="reviewer")
    status = host.systemctl("status", "--full", "--lines=0", agent.unit)
    for part in ("reviewer", "sleep 123", "max: 64.0M", "limit: 9", "governor.slice"):
        assert part in status


def test_show_stays_true_after_an_update_and_a_reload(start):
    agent = start(misbehave("read hog 24 sleep 60"), memory_bytes=64 * MIB, cpu_cores=1)
    assert shown(agent, "MemoryMax", "MemorySwapMax", "TasksMax") == [str(64 * MIB), "0", "infinity"]
    agent.update(memory_bytes=8 * MIB, cpu_cores=0.5)
    host.systemctl("daemon-reload")
    assert shown(agent, "MemoryMax", "CPUQuotaPerSecUSec") == [str(8 * MIB), "500ms"]
    assert agent.communicate(b"\n").outcome is Outcome.MEMORY


@pytest.mark.verdict
def test_the_verdict_quotes_a_limit_changed_with_set_property(start):
    agent = start(misbehave("read hog 24 sleep 60"), memory_bytes=64 * MIB)
    host.systemctl("set-property", "--runtime", agent.unit, "MemoryMax=12M")
    result = agent.communicate(b"\n")
    assert result.outcome is Outcome.MEMORY and "12 MiB" in result.message and "64" not in result.message


@pytest.mark.verdict
@pytest.mark.parametrize("agent_does", ["", "trap", "ignore 15"], ids=["dies", "exits-0", "ignores"])
def test_systemctl_stop_is_a_cancellation(start, backend, layer, agent_does):
    agent = start(misbehave(f"{agent_does} say up sleep 200"), layer, grace_seconds=0.5)
    agent.stdout.readline()
    host.systemctl("stop", "--no-block", agent.unit)
    result = agent.wait(45)
    assert result.outcome is Outcome.CANCELLED and result.exit_code < 0
    until(lambda: not remains(backend, agent.run_id))


def test_systemctl_freeze_is_a_pause(start):
    agent = start(misbehave("sleep 200"), wall_seconds=3)
    host.systemctl("freeze", agent.unit)
    with pytest.raises(subprocess.TimeoutExpired):
        agent.wait(3.2)
    host.systemctl("thaw", agent.unit)
    assert agent.wait(30).timed_out


@pytest.mark.verdict
def test_a_sigterm_from_elsewhere_is_not(run):
    assert run(misbehave("raise 15")).outcome is Outcome.SIGNALED


@pytest.mark.login_scope
def test_a_run_starts_from_a_plain_login(start):
    agent = start(misbehave("read"))
    assert host.cgroup_of(agent.pid).parent.name == agent.unit
    assert not host.cgroup_of(agent.pid).is_relative_to(host.cgroup_of())


@pytest.mark.verdict
@pytest.mark.parametrize("client", ["pystemd", "busctl"])
def test_either_bus_client_does_the_whole_job(backend, tmp_path, name, client):
    # A busctl that leaves a trace shows which client was used.
    (tmp_path / "busctl").write_text(f'#!/bin/sh\n: >{tmp_path}/used\nexec /usr/bin/busctl "$@"\n')
    (tmp_path / "busctl").chmod(0o755)
    caller = script("""
        import subprocess
        from governor import Pool
        policy = SandboxPolicy(memory_bytes=32 << 20, nproc=4, cpu_cores=1, wall_seconds=90)
        with Pool(os.environ["POOL"], memory_bytes=64 << 20) as pool:
            print(run_sandboxed(misbehave("storm 8"), policy, pool=pool, agent="-odd 'name' %n").outcome.value)
        with SandboxedProcess(misbehave("read hog 24"), policy, stdin=PIPE) as agent:
            agent.update(memory_bytes=8 << 20)
            print(agent.communicate(b"\\n").outcome.value)
        with SandboxedProcess(misbehave("sleep 60"), policy) as agent:
            subprocess.run(["systemctl", "--user" if os.geteuid() else "--system", "stop", agent.unit])
            print(agent.wait().outcome.value)
    """)
    env = {"POOL": name, "PATH": f"{tmp_path}:/usr/bin:/bin"} | (
        without_pystemd(tmp_path) if client == "busctl" else {}
    )
    assert words(caller, backend, env=env) == ["pids", "memory", "cancelled"]
    assert (tmp_path / "used").exists() == (client == "busctl")
    until(lambda: not remains(backend, name))
