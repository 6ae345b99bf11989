import json
import signal
import time

import pytest
from support.host import scaled
from support.leftovers import footprint, growth, remains, runs_left
from support.programs import MIB, misbehave, sh, survivors
from support.waiting import until

from governor import SANDBOX_DEFAULT, Outcome


@pytest.mark.verdict
def test_a_run_that_ends_by_itself_is_reported_as_it_was(run, layer):
    result = run(sh("echo out; echo err >&2; exit 3"), layer)
    assert (result.outcome, result.exit_code, result.stdout, result.stderr) == (Outcome.EXITED, 3, b"out\n", b"err\n")
    assert not (result.ok or result.killed or result.timed_out or result.hits or result.orphans_killed)
    assert result.agent == "sh"
    result.raise_if_killed()
    record = json.loads(json.dumps(result.to_dict()))
    assert (record["outcome"], record["run_id"]) == ("exited", result.run_id) and "stdout" not in record


@pytest.mark.also_in_guest
def test_nothing_that_detaches_survives_the_run(start, backend, layer):
    line = "setsid {sleeper} & nohup {sleeper} & {daemon}; read line"
    agent = start(sh(line, sleeper="say up sleep 200", daemon="ignore 15 ignore 1 daemon say up sleep 200"), layer)
    assert [agent.stdout.readline() for _ in range(3)] == [b"up\n"] * 3
    assert len(remains(backend, agent.run_id)) >= 4
    result = agent.communicate(b"\n")
    assert not survivors()
    assert result.ok and result.orphans_killed == 3
    until(lambda: not remains(backend, agent.run_id))


def test_a_child_that_holds_stdout_does_not_hold_the_call(run, layer):
    began = time.monotonic()
    result = run(sh("{child} & echo done", child="sleep 200"), layer)
    assert result.ok and (result.stdout, result.orphans_killed) == (b"done\n", 1)
    assert time.monotonic() - began < 60


@pytest.mark.also_in_guest
def test_a_tree_that_forks_while_it_is_killed_leaves_nothing(run):
    assert run(misbehave("ignore 15 bomb"), wall_seconds=0.05, grace_seconds=0).timed_out
    assert not survivors()


@pytest.mark.verdict
def test_the_wall_limit_ends_a_sleeper(run):
    result = run(misbehave("sleep 200"), wall_seconds=0.5, grace_seconds=60)
    assert (result.outcome, result.exit_code) == (Outcome.WALL_TIME, -signal.SIGTERM)
    assert result.timed_out and result.killed and result.rlimit_hit is None
    assert 0.5 <= result.duration_s < 30
    assert run(misbehave("sleep 0.6")).ok


@pytest.mark.verdict
def test_sigterm_comes_first_and_a_clean_exit_then_is_no_success(run, layer):
    result = run(misbehave("trap sleep 200"), layer, wall_seconds=scaled(1, 1.5), grace_seconds=60)
    assert (result.outcome, result.exit_code, result.stdout) == (Outcome.WALL_TIME, -signal.SIGKILL, b"term\n")


@pytest.mark.verdict
@pytest.mark.parametrize("stubborn", ["ignore 15 sleep 200", "ignore 15 raise 19 sleep 200"], ids=["deaf", "stopped"])
def test_a_program_that_resists_sigterm_is_killed_after_the_grace(run, stubborn):
    result = run(misbehave(stubborn), wall_seconds=0.7, grace_seconds=0.5)
    assert (result.outcome, result.exit_code) == (Outcome.WALL_TIME, -signal.SIGKILL)
    assert 1.2 <= result.duration_s < 30


def test_many_failed_runs_leave_nothing(run, start, backend, name):
    def fail(number):
        match number % 10:
            case 0:
                return run(misbehave("hog 8 sleep 60"), memory_bytes=2 * MIB, agent=name)
            case 1:
                return run(misbehave("sleep 60"), wall_seconds=0.01, agent=name)
            case 2:
                return run(sh("{daemon}; exit 1", daemon="daemon sleep 60"), agent=name)
            case 3:
                return run(misbehave("raise 11"), agent=name)
        return run(misbehave("exit 1"), SANDBOX_DEFAULT, agent=name)

    with start(misbehave("read"), agent=name):
        assert len(runs_left(backend, name)) == (1 if backend == "portable" else 2)
    for number in range(5):
        fail(number)
    baseline = footprint()
    assert not any(fail(number).ok for number in range(scaled(1000, 40)))
    until(lambda: not runs_left(backend, name) and not growth(baseline))


@pytest.mark.backends("portable")
@pytest.mark.parametrize("name", ["USR1", "QUIT", "ALRM", "TSTP", "TERM"])
def test_a_signal_to_its_parent_neither_loses_a_run_nor_stops_its_clock(run, name):
    assert run(sh(f"kill -{name} $PPID; sleep 60"), wall_seconds=0.3).outcome is Outcome.WALL_TIME


@pytest.mark.backends("portable")
def test_budgets_hold_during_the_grace(start, on_disk):
    writer = f"ignore 15 say ready sleep 0.5 files {on_disk} 8 1024 sleep 200"
    agent = start(sh("{writer} & wait", writer=writer), write_bytes=MIB, grace_seconds=200)
    agent.stdout.readline()
    agent.terminate()
    result = agent.wait(60)
    assert (result.outcome, [hit.limit for hit in result.hits]) == (Outcome.CANCELLED, ["disk"])


@pytest.mark.native
def test_an_exit_code_that_no_fatal_signal_could_give_stays_one(run, layer):
    result = run(misbehave(f"exit {128 + signal.SIGSTOP}"), layer)
    assert (result.outcome, result.exit_code) == ("exited", 128 + signal.SIGSTOP)
