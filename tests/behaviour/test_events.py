import queue
import threading

import pytest
from support.programs import MIB, misbehave, sh, survivors
from support.waiting import until

from governor import BudgetWarning, LimitHit, Outcome


def test_a_hit_arrives_while_the_agent_runs_and_the_caller_does_nothing(start):
    events = queue.Queue()
    line = sh("{hog}; read line", hog="hog 32 sleep 60")
    agent = start(line, memory_bytes=16 * MIB, kill_on=(), on_event=events.put)
    hit = events.get(timeout=60)
    assert isinstance(hit, LimitHit) and (hit.limit, hit.owner) == ("memory", "agent")
    assert agent.poll() is None
    assert agent.communicate(b"\n").ok


@pytest.mark.parametrize(
    ("words", "field", "budget", "limit"),
    [
        ("sleep 60", "wall_seconds", 1.5, "wall_time"),
        ("spin 0.85 sleep 60", "cpu_seconds", 1, "cpu_time"),
        ("files . 1 8704 sleep 60", "write_bytes", 10 * MIB, "disk"),
    ],
    ids=["wall", "cpu", "write"],
)
def test_one_warning_comes_at_four_fifths_of_a_budget(start, on_disk, words, field, budget, limit):
    events = queue.Queue()
    with start(misbehave(words), on_event=events.put, cwd=on_disk, **{field: budget}) as agent:
        warning = events.get(timeout=50)
        agent.usage()
    assert isinstance(warning, BudgetWarning) and (warning.limit, warning.budget) == (limit, budget)
    assert warning.used >= 0.8 * budget
    assert not any(isinstance(event, BudgetWarning) for event in events.queue)


def test_a_run_well_within_its_budgets_has_no_events(start):
    events = []
    with start(misbehave("spin 0.1"), on_event=events.append, cpu_seconds=10, write_bytes=10 * MIB) as agent:
        assert agent.wait().ok
    assert events == []


def test_a_stuck_callback_does_not_delay_the_kill(start):
    called, release = threading.Event(), threading.Event()
    agent = start(misbehave("sleep 200"), wall_seconds=1.5, on_event=lambda _: (called.set(), release.wait(100)))
    try:
        assert called.wait(60)
        until(lambda: not survivors())
    finally:
        release.set()
    assert agent.wait().timed_out


def test_a_failing_callback_is_logged_and_gets_the_next_event(start, caplog):
    events = []

    def fail(event):
        events.append(event)
        raise RuntimeError("a bug in the callback")

    with start(misbehave("sleep 200"), wall_seconds=1.5, on_event=fail) as agent:
        assert agent.wait().outcome is Outcome.WALL_TIME
    assert [type(event) for event in events] == [BudgetWarning, LimitHit]
    assert "a bug in the callback" in caplog.text
