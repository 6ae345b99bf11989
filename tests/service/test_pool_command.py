"""`governor pool`, against pools with real runs in them."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.command import waiters_for
from support.insides import queue_files
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Pool, SandboxPolicyError

PORTABLE = pytest.mark.backends("portable")


@pytest.fixture
def name():
    return f"evals-{os.getpid()}"


@pytest.fixture(autouse=True)
def config(monkeypatch, tmp_path):
    monkeypatch.setenv("GOVERNOR_CONFIG", str(tmp_path / "config.toml"))
    (tmp_path / "config.toml").write_text("")
    return tmp_path / "config.toml"


@pytest.fixture
def threads(cli, name):
    with ThreadPoolExecutor() as threads:
        yield threads
        cli("pool", "open", name)  # so that a test that failed still ends


@PORTABLE
def test_a_drained_pool_lets_running_work_end_and_holds_new_work_until_it_is_opened(cli, run, start, name, threads):
    running = start(misbehave("read"), pool=Pool(name))
    assert "1 still running" in cli("pool", "drain", name).out
    assert running.communicate().ok
    until(lambda: not cli("pool", "--json").json[0]["in_use"])

    held = threads.submit(run, ["true"], pool=Pool(name))
    until(lambda: waiters_for(name))
    assert run(["true"], pool=Pool(name + "2")).ok
    [row] = cli("pool", "list", "--json").json
    assert (row["pool"], row["drained"], row["running"], row["waiting"]) == (name, True, 0, 1)
    assert row["longest_wait_s"] > 0 and not held.done()
    assert cli("pool").out.splitlines()[1].split()[:4] == [name, "drained", "0", "1"]

    assert "1 waiting" in cli("pool", "open", name).out
    assert held.result(60).ok
    assert cli("pool", "--json").json == []


@PORTABLE
def test_max_running_is_changed_live_and_the_change_goes_with_the_pool(cli, run, start, name, threads):
    pool = Pool(name, max_running=1)
    with pool:
        first = start(misbehave("read"), pool=pool)
        second = threads.submit(start, misbehave("read"), pool=pool)
        until(lambda: waiters_for(name))
        assert cli("pool", "set", name, "--max-running", 2).out == f"pool {name!r}: max_running 1 -> 2\n"
        assert second.result(60).communicate().ok and first.communicate().ok
        [row] = cli("pool", "--json", "list").json
        assert (row["limits"]["max_running"], row["changed"]) == (2, ["max_running"])
    assert not queue_files()
    with start(misbehave("read"), pool=pool):
        third = threads.submit(run, ["true"], pool=pool)
        until(lambda: waiters_for(name))
    assert third.result(60).ok


@pytest.mark.backends("cgroup", "systemd")
@pytest.mark.slow_in_guest
def test_a_ceiling_is_changed_in_the_kernel_and_callers_still_join(cli, run, start, name):
    pool = Pool(name, memory_bytes=64 * MIB, nproc=40, overcommit=4)
    with start(misbehave("read"), pool=pool) as agent:
        assert run(misbehave("hog 32"), pool=pool).ok
        said = cli("pool", "set", name, "--memory", "24M", "--tasks", "none", "--cpus", "0.5")
        assert (said.status, said.err, "(" in said.out) == (0, "", False)
        folder = Path(agent.cgroup).parent
        found = [(folder / file).read_text().split()[0] for file in ("memory.max", "pids.max", "cpu.max")]
        assert found == [str(24 * MIB), "max", "50000"]
        assert run(misbehave("hog 32"), pool=pool).outcome == "crowded_out"
        assert run(["true"], pool=Pool(name, memory_bytes=24 * MIB, cpu_cores=0.5)).ok
        with pytest.raises(SandboxPolicyError, match="other limits"):
            run(["true"], pool=Pool(name, memory_bytes=32 * MIB))

        assert "at least 4 MiB" in cli("pool", "set", name, "--memory", "512").err
        assert cli("pool", "--json").json[0]["limits"]["memory_bytes"] == 24 * MIB
    assert run(misbehave("hog 32"), pool=pool).ok


@PORTABLE
def test_a_raised_ceiling_admits_a_run_that_could_not_fit(cli, run, name):
    with Pool(name, memory_bytes=32 * MIB) as pool:
        with pytest.raises(SandboxPolicyError, match="never fit"):
            run(["true"], pool=pool, memory_bytes=64 * MIB)
        assert "the kernel does not hold this" in cli("pool", "set", name, "--memory", "64M", "--tasks", "99").out
        assert run(["true"], pool=pool, memory_bytes=64 * MIB).ok


def test_a_pool_of_the_config_file_is_listed_and_can_be_drained_before_its_first_run(cli, config):
    config.write_text("[pools.evals]\nmax_running = 3\n")
    assert cli("pool").out.splitlines()[1].split()[:5] == ["evals", "idle", "0", "/", "3"]
    assert cli("pool", "drain", "evals", "--json").json[0]["drained"]
    config.write_text("broken")
    assert cli("pool", "open", "evals").status == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("drain evils", "Did you mean 'evals'?"),
        ("set evals", "Say what to change"),
        ("set evals --max-running 0", "governor pool drain"),
        ("set evals --max-running 1.5", "whole number"),
        ("set evals --memory lots", "--memory"),
        ("set evals --max-running 2", "not in use"),
    ],
)
def test_a_bad_order_is_refused_and_changes_nothing(cli, config, words, cause):
    config.write_text("[pools.evals]\n")
    said = cli("pool", *words.split())
    assert said.status == 1 and cause in said.err
    assert not queue_files()
