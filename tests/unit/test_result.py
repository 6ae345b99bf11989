"""The result's fields, and its ways out of a process."""

import dataclasses
import json
import pickle
import subprocess

import pytest

from governor import BudgetWarning, Denial, LimitHit, Outcome, SandboxKilled, SandboxResult, Usage
from governor.result import result_from

RESULT = SandboxResult(
    *(-9, b"out\xff", b"err", 1.5, False, "memory", True),
    outcome=Outcome.MEMORY,
    message="Killed.",
    hits=(LimitHit("memory", "agent", 1, 1.4),),
    usage=Usage(cpu_s=0.5),
    enforced={"memory_bytes": "cgroup"},
    run_id="0123456789abcdef",
    agent="näme",
    backend="cgroup",
    sandbox="fedcba9876543210",
    isolation="bubblewrap",
    denied=(Denial("example.com", 443, 2),),
)
FIELDS = {
    SandboxResult: "exit_code stdout stderr duration_s timed_out rlimit_hit killed outcome message retryable hits "
    "usage enforced stdout_dropped stderr_dropped orphans_killed run_id agent backend sandbox isolation denied "
    "snapshot",
    Usage: "cpu_s memory_peak_bytes tasks_peak write_bytes throttled_s cpu_stall_s memory_stall_s held_s",
    LimitHit: "limit owner count at_s run_id",
    BudgetWarning: "limit used budget run_id",
    Denial: "host port count",
}


@pytest.mark.parametrize("kind", FIELDS)
def test_the_fields_and_their_order(kind):
    assert [field.name for field in dataclasses.fields(kind)] == FIELDS[kind].split()


def test_outcomes_are_their_strings():
    names = "exited signaled memory pids cpu_time wall_time file_size disk output crowded_out cancelled lost"
    assert [f"{outcome}" for outcome in Outcome] == list(Outcome) == names.split()
    assert all(outcome.name == outcome.upper() for outcome in Outcome)


def test_to_dict_is_plain_json_with_all_but_the_streams():
    plain = RESULT.to_dict()
    assert plain.keys() == {*FIELDS[SandboxResult].split(), "ok"} - {"stdout", "stderr"}
    assert repr(json.loads(json.dumps(plain))) == repr(plain)
    assert plain["usage"]["tasks_peak"] is None
    assert result_from(plain, RESULT.stdout, RESULT.stderr) == RESULT


def test_changing_the_dict_leaves_the_result_alone():
    before, plain = repr(RESULT), RESULT.to_dict()
    for part in (plain["hits"][0], plain["usage"], plain["enforced"], plain):
        part.clear()
    assert repr(RESULT) == before


def test_a_result_is_a_frozen_value():
    twin = pickle.loads(pickle.dumps(RESULT))
    assert twin == RESULT and hash(twin) == hash(RESULT) and twin.outcome is Outcome.MEMORY
    with pytest.raises(dataclasses.FrozenInstanceError):
        twin.exit_code = 0


@pytest.mark.parametrize(("exit_code", "ok"), [(0, True), (1, False), (137, False)])
def test_an_exit_with_any_code_does_not_raise(exit_code, ok):
    result = SandboxResult(exit_code, b"", b"", 0.1, False, None, False)
    result.raise_if_killed()
    assert result.ok is ok


@pytest.mark.parametrize("outcome", [outcome for outcome in Outcome if outcome != "exited"])
def test_any_other_outcome_raises_an_error_that_survives_pickling(outcome):
    result = dataclasses.replace(RESULT, outcome=outcome)
    with pytest.raises(SandboxKilled) as caught:
        result.raise_if_killed()
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (twin.result, str(twin), result.ok) == (result, "Killed.", False)


def test_an_events_run_id_is_left_out_of_comparisons():
    assert LimitHit("memory", "agent", 1, 1.4, run_id="a") == RESULT.hits[0]
    assert BudgetWarning("disk", 8, 10, run_id="a") == BudgetWarning("disk", 8, 10)


def test_the_return_code_is_checked_as_in_subprocess():
    dataclasses.replace(RESULT, exit_code=0).check_returncode()
    with pytest.raises(subprocess.CalledProcessError) as caught:
        RESULT.check_returncode()
    error = caught.value
    assert (error.returncode, error.cmd, error.stdout, error.stderr) == (-9, "näme", b"out\xff", b"err")
    assert RESULT.returncode == -9
