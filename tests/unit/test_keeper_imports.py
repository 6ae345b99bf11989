"""Every live run has a keeper, so whatever a keeper imports is paid for hundreds of times."""

import sys

import pytest
from support import callers
from support.host import CHECKOUT
from support.policies import strict
from support.programs import misbehave

from governor import SANDBOX_DEFAULT, Pool, Sandbox, run_sandboxed

HEAVY = {"asyncio", "rich", "psutil"}


def imported(log):
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.fixture
def import_log(tmp_path, monkeypatch):
    """Makes the next template, and so its keepers, log each import."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -X importtime "$@" 2>>{tmp_path}/log\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "log"


def test_a_keeper_that_has_served_runs_has_imported_nothing_heavy(import_log):
    def outcome(script, policy=SANDBOX_DEFAULT, pool=None, **changes):
        return run_sandboxed(misbehave(script), policy.replace(**changes), pool=pool, backend="portable").outcome

    assert outcome("say hello", pool=Pool("imports", max_running=1)) == "exited"
    assert outcome("say hello", strict()) == "exited"
    assert outcome("raise 11") == "signaled"
    assert outcome("hog 32 sleep 30", memory_bytes=8 << 20) == "memory"
    assert outcome("sleep 30", wall_seconds=0.01) == "wall_time"
    modules = imported(import_log.read_text())
    assert "governor._keeper.processes.template" in modules
    assert not modules & HEAVY


def test_a_keeper_takes_only_the_bus_from_pystemd():
    code = "from governor._limits import bus; bus.slim_pystemd(); print(bus.load_pystemd().DBus.__name__)"
    done = callers.call([sys.executable, "-X", "importtime", "-c", code])
    assert done.stdout == "DBus\n" and "lxml" not in imported(done.stderr)


def test_the_cgroup_backends_import_nothing_heavy():
    modules = "governor._keeper.processes.template, governor._limits.delegation, governor._limits.systemd"
    log = callers.call([sys.executable, "-S", "-X", "importtime", "-c", f"import {modules}"], cwd=CHECKOUT).stderr
    assert "governor._limits.cgroup" in imported(log)
    assert not imported(log) & HEAVY


def test_exec_imports_neither_a_policy_nor_dataclasses():
    with Sandbox(backend="portable") as box:
        done = callers.call([sys.executable, "-X", "importtime", "-m", "governor", "exec", box.id, "--", "echo", "hi"])
    assert done.stdout == "hi\n"
    assert "governor._client.member" in imported(done.stderr)
    assert not imported(done.stderr) & {"governor.policy", "dataclasses", *HEAVY}
