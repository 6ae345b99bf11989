"""One queue for real runs of several processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.callers import GOVERNOR, environment, script
from support.command import waiters_for
from support.host import scaled
from support.programs import misbehave, sh
from support.waiting import until

from governor import Pool, Sandbox, SandboxPolicy

PORTABLE = pytest.mark.backends("portable")


@pytest.fixture
def pool(monkeypatch, tmp_path):
    name = f"line{os.getpid()}"
    monkeypatch.setenv("GOVERNOR_CONFIG", str(tmp_path / "config.toml"))
    (tmp_path / "config.toml").write_text(f"[pools.{name}]\nmax_running = 1\n")
    return Pool(name, max_running=1, shared_queue=True)


@pytest.mark.backends("portable", "systemd")
@pytest.mark.slow_in_guest
def test_max_running_holds_for_many_commands(cli, start, spawn, backend, pool, tmp_path):
    count = scaled(20, 2)
    alone = sh(f"mkdir {tmp_path}/seat && sleep 0.05 && rmdir {tmp_path}/seat")
    with start(misbehave("read"), pool=pool, agent="first"):
        words = [*GOVERNOR, "run", "--quiet", "--pool", pool.name, "--agent", "queued", "--", *alone]
        commands = [spawn(words, backend) for _ in range(count)]
        waiters = until(lambda: len(found := waiters_for(pool.name)) == count and found, 200)
        assert {waiter["agent"] for waiter in waiters} == {"queued"} and "mkdir" in waiters[0]["command"]
    assert [command.wait(200) for command in commands] == [0] * count
    first, *rest = sorted(cli("history", "--json", "-n", 100).json, key=lambda run: run["started_at"])
    assert [run["run_id"] for run in rest] == [waiter["run_id"] for waiter in waiters]
    assert first["waited_s"] == 0 and all(run["waited_s"] > 0 for run in rest)


@PORTABLE
def test_a_waiting_command_can_be_interrupted(start, spawn, pool):
    with start(misbehave("read"), pool=pool):
        command = spawn([*GOVERNOR, "run", "--pool", pool.name, "--", "true"], "portable")
        until(lambda: waiters_for(pool.name), 120)
        command.send_signal(2)
        assert command.wait(60) in (130, -2) and not waiters_for(pool.name)


@PORTABLE
def test_a_sandbox_holds_one_place_for_all_its_commands(cli, run, pool):
    with ThreadPoolExecutor() as threads:
        with Sandbox(SandboxPolicy(), pool=pool, backend="portable") as box:
            behind = threads.submit(run, ["true"], pool=pool)
            until(lambda: waiters_for(pool.name))
            assert box.run(["true"]).ok and not behind.done()
        assert behind.result(60).ok
    assert [run.get("waited_s") is None for run in cli("history", "--json").json].count(True) == 1


@PORTABLE
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_run_inside_a_run_of_the_same_pool_does_not_queue(run, pool, is_lasting):
    inner = [*GOVERNOR, "run", "--quiet", "--pool", pool.name, "--", "echo", "in"]
    middle = script(f"print(run_sandboxed({inner}).stdout.decode(), end='')")
    if is_lasting:
        with Sandbox(SandboxPolicy(), pool=pool, backend="portable", env=environment()) as box:
            result = box.run(middle, timeout=90)
    else:
        result = run(middle, pool=pool, env=environment())
    assert (result.outcome, result.stdout) == ("exited", b"in\n"), result.stderr
