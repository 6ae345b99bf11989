"""The soak's short form, and its audit shown the faults that it is there to find."""

import dataclasses
import json
import sys

import pytest
from support import callers, host

from governor import Outcome, SandboxNotAvailable, SandboxResult
from soak.audit import Entry, Kill, audit
from soak.jobs import Job


@pytest.mark.parametrize(
    "backend",
    [
        "portable",
        # One user each, to keep the guest's share short.
        pytest.param("cgroup", marks=[pytest.mark.root] * host.IN_GUEST),
        pytest.param("systemd", marks=[pytest.mark.ordinary_user] * host.IN_GUEST),
    ],
)
def test_a_short_soak_finds_no_fault(backend):
    runs = host.scaled(200, in_guest=30)
    argv = [sys.executable, "-m", "soak", backend, "--runs", runs, "--runs-per-blow", host.scaled(4, in_guest=2)]
    done = callers.call(argv, env={"PYTHONPATH": f"{host.CHECKOUT}/tests:{host.CHECKOUT}"})
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads(done.stdout)
    assert summary["runs"] == runs and summary["endings"]["exited"] and sum(summary["blows"].values()) >= 3


@pytest.mark.slow_in_guest
def test_a_short_soak_of_sandboxes_finds_no_fault(backend):
    runs = host.scaled(600, in_guest=60)
    argv = [sys.executable, "-m", "soak.sandboxes", backend, "--runs", runs]
    argv += ["--runs-per-blow", runs // host.scaled(12, 4), "--density", host.scaled(1.5, in_guest=0.5)]
    if host.IN_GUEST:
        argv.append("--no-engine")  # Debian 12 can't run it.
    done = callers.call(argv, env={"PYTHONPATH": f"{host.CHECKOUT}/tests:{host.CHECKOUT}"})
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads(done.stdout)
    assert summary["runs"] >= runs and any(key.startswith("killed") for key in summary["counts"])
    if not host.IN_GUEST:  # A blow may cut a scene's only turn short.
        assert sum(count == 0 for count in summary["scenes"].values()) <= len(summary["scenes"]) // 3


CALLER = 100
HOGS = [job for number in range(100) if (job := Job(1, number, "soak")).name == "hog"]


def faults(*outcomes, kills=(), recorded=None, was_full=False):
    """Of hogs that ran from second 10 to second 11. An outcome of None is a killed caller."""
    entries, records = [], []
    for job, outcome in zip(HOGS, outcomes, strict=False):
        report = outcome and {"result": None, "error": outcome, "faults": []}
        if isinstance(outcome, str):
            result = SandboxResult(-9, b"", b"", 0.5, False, None, True, Outcome(outcome), run_id=job.agent)
            report |= {"result": dataclasses.replace(result, retryable=outcome == "lost"), "error": None}
        entries.append(Entry(job, CALLER, 10, 11, report))
        for word in [outcome] if recorded is None else recorded:
            records.append({"kind": "run", "run_id": job.agent, "agent": job.agent, "outcome": word})
    return list(audit(entries, kills, records, lambda since, until: was_full))


def kill(role="keeper", owner=CALLER, at=10.5):
    return [Kill(role, owner, at, at)]


def test_the_audit_knows_a_wrong_verdict():
    assert not faults("memory")
    assert faults("signaled")
    assert not faults(None, recorded=["cancelled"])
    assert faults(None, recorded=["signaled"])


def test_the_audit_wants_a_killed_helper_for_each_lost_run():
    assert not faults("lost", kills=kill())
    assert not faults("lost", kills=kill("anchor", HOGS[0].agent))
    for kills in ([], kill("template"), kill(owner=CALLER + 1), kill(at=9), kill(at=12), kill("anchor", "another")):
        assert faults("lost", kills=kills)
    assert len(faults("lost", "lost", kills=kill())) == 1


def test_the_audit_wants_a_killed_helper_for_a_refused_start():
    assert not faults(SandboxNotAvailable("helper died"), kills=kill("template"), recorded=[])
    assert faults(SandboxNotAvailable("helper died"), recorded=[])
    assert faults(SandboxNotAvailable("no cgroup"), kills=kill("template"), recorded=[])
    assert faults(FileNotFoundError(), kills=kill(), recorded=[])


def test_the_audit_wants_one_true_record_for_each_run():
    assert not faults("memory", recorded=[], was_full=True)
    for recorded in ([], ["lost"], ["memory", "memory"]):
        assert faults("memory", recorded=recorded)
