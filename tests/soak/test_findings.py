"""Each kind of fault that the soak has found, provoked on purpose."""

import asyncio
import contextlib
import errno
import json
import os
import signal
import subprocess
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support import callers, insides
from support.host import CGROUPS
from support.insides import Bus, Membership, end_run, remove_pool
from support.leftovers import is_dead, keeper_of, units
from support.policies import strict
from support.programs import KIB, misbehave, sh, survivors
from support.waiting import until

from governor import run_sandboxed_async


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


def records(state):
    return [json.loads(line) for path in state.glob("history/*.jsonl") for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("caller_dies", "outcome"), [(True, "cancelled"), (False, "signaled")])
def test_sigpipe_from_the_callers_death_is_not_blamed_on_the_agent(state, caller_dies, outcome):
    # The keeper is held, so that the agent's death is the first that it hears of.
    script = callers.script(f"""
        import psutil, time
        # The handle reads ahead, so an agent that didn't wait could finish before its output is closed.
        argv = ["sh", "-c", 'read _; exec "$@"', "sh", *misbehave("flood 8")]
        with SandboxedProcess(argv, SandboxPolicy(), stdin=PIPE) as run:
            agent = psutil.Process(run.pid)
            keeper = agent.parent()
            template = keeper.parent()
            template.suspend()  # It would resume the keeper as soon as the agent ends.
            keeper.suspend()
            print(keeper.pid, template.pid, flush=True)
            run.stdout.close()
            run.stdin.close()
            while agent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
            if {caller_dies}:
                os.kill(os.getpid(), signal.SIGKILL)
            keeper.resume()
            template.resume()
            run.wait()
    """)
    for pid in callers.call(script, "portable").stdout.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGCONT)
    [record] = until(lambda: records(state))
    assert (record["outcome"], record["exit_code"]) == (outcome, -signal.SIGPIPE)


def test_cancelling_a_call_whose_helpers_have_died_still_ends_its_tree(state):
    async def cancel():
        argv = sh("{daemon}; {main}", daemon="daemon sleep 20", main="say main sleep 20")
        with open(state.parent / "out", "wb") as out:
            call = asyncio.create_task(run_sandboxed_async(argv, stdout=out, backend="portable"))
            await asyncio.to_thread(until, (state.parent / "out").read_bytes)
        keeper = keeper_of(SimpleNamespace(pid=survivors()[0]))
        for helper in (keeper.parent(), keeper):
            helper.kill()
            until(lambda helper=helper: is_dead(helper))
        assert survivors()
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    asyncio.run(cancel())
    assert not survivors()
    assert [record["outcome"] for record in records(state)] == ["lost"]


@pytest.mark.backends("cgroup")
def test_an_isolated_run_that_is_killed_as_it_starts_has_a_true_duration(run):
    began_at = time.monotonic()
    result = run(misbehave(""), strict(), memory_bytes=32 * KIB)
    assert result.outcome == "memory"
    assert 0 <= result.duration_s <= time.monotonic() - began_at


@pytest.mark.kernel
def test_a_scope_whose_processes_died_before_systemd_moved_them_is_swept():
    # Nothing ever enters such a scope, so systemd never hears that it has emptied.
    run_id, bus = os.urandom(8).hex(), Bus()
    unit = f"governor-{run_id}.scope"
    with subprocess.Popen(misbehave("")) as zombie, contextlib.closing(bus):
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        properties = [("PIDs", "au", [zombie.pid]), ("CollectMode", "s", "inactive-or-failed")]
        bus.start_transient(unit, [("Slice", "s", "governor.slice"), *properties])
        until(lambda: bus.is_settled(unit))
        folder = f"{CGROUPS}{bus.manager_cgroup().rstrip('/')}/governor.slice/{unit}"
    end_run({"run_id": run_id, "unit": unit, "cgroup": folder})
    until(lambda: not units(run_id) and not os.path.exists(folder), timeout_s=10)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["slice", "scope"])
def test_a_unit_that_systemd_has_yet_to_start_is_swept(state, kind):
    # As when its keeper is killed during a reload. Here it waits behind a slow service instead.
    run_id, bus = os.urandom(8).hex(), Bus()
    unit, slow = f"governor-{run_id}.{kind}", f"slow-{os.urandom(4).hex()}.service"
    manager = "--user" if bus.is_user else "--system"
    subprocess.run(
        ["systemd-run", manager, "--no-block", "-Gqu", slow, "-p", "Type=oneshot", "sleep", "60"], check=True
    )
    with subprocess.Popen(misbehave("read"), stdin=subprocess.PIPE) as member, contextlib.closing(bus):
        try:
            properties = [("After", "as", [slow]), ("CollectMode", "s", "inactive-or-failed")]
            bus.start_transient(unit, properties + [("PIDs", "au", [member.pid])] * (kind == "scope"))
            folder = f"{CGROUPS}{bus.manager_cgroup().rstrip('/')}/governor.slice/{unit}"
            assert units(run_id) and not os.path.exists(folder)
            if kind == "scope":
                end_run({"run_id": run_id, "unit": unit, "cgroup": folder})
            else:
                pool = Membership.join({"name": run_id}, remove_pool)
                pool.provide(("systemd", folder), lambda: None)
                pool.leave()
            until(lambda: not units(run_id), timeout_s=10)
        finally:
            bus.stop(slow)


@pytest.mark.backends("systemd")
def test_a_unit_that_cannot_be_looked_into_is_not_stopped(start, monkeypatch):
    agent = start(misbehave("read"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", Mock(side_effect=OSError(errno.EMFILE, "")))
        remove_pool(("systemd", agent.cgroup))
    assert agent.communicate().ok


@pytest.mark.native
def test_a_keeper_whose_template_dies_as_it_is_born_still_serves_its_run(state):
    script = callers.script(f"""
        import psutil, threading, time
        {insides.DELAY_EACH_KEEPERS_BIRTH}

        run = threading.Thread(target=lambda: print(run_sandboxed(["true"]).outcome), daemon=True)
        run.start()
        while len(helpers := psutil.Process().children(recursive=True)) < 2:
            time.sleep(0.01)
        template, keeper = helpers
        time.sleep(0.2)
        template.kill()
        run.join(10)
        if run.is_alive():
            print("hung")
            keeper.kill()
    """)
    assert callers.call(script, "portable").stdout == "exited\n"
