"""A run whose helpers all died is recorded by a later sweep, from what its keeper left."""

import os
import signal
import time

import pytest
from support.insides import keeper_files, sweep
from support.programs import misbehave
from support.waiting import until

from service.agents import keeper_of, orphans, waiting

PORTABLE = pytest.mark.backends("portable")


@PORTABLE
def test_a_lost_runs_duration_ends_when_it_was_last_seen(cli, backend):
    [left] = orphans(backend)
    died_s = time.time() - left["started_at"]
    time.sleep(0.5)
    [shown] = cli("history", "--json").json
    assert [(run["state"], run["duration_s"]) for run in cli("ps", "--json").json] == [("lost", shown["duration_s"])]
    sweep()
    assert cli("history", "--json").json == [shown]
    assert shown["outcome"] == "lost" and shown["duration_s"] <= died_s


@PORTABLE
def test_a_caller_that_asks_late_hears_the_recorded_duration(cli, start):
    agent = waiting(start)
    [(path, description)] = keeper_files().items()
    until(lambda: os.path.getmtime(path) > description["started_at"] + 0.9)
    os.kill(keeper_of(agent), signal.SIGKILL)
    until(lambda: not os.path.exists(path))
    time.sleep(0.2)
    [record] = cli("history", "--json").json
    assert (agent.wait().outcome, agent.wait().duration_s) == ("lost", record["duration_s"])
    assert record["duration_s"] > 0.9


@pytest.mark.also_in_guest
@PORTABLE
def test_a_sigterm_that_is_not_systemds_is_no_stop(start):
    agent = waiting(start, then="raise 15")
    os.kill(keeper_of(agent), signal.SIGTERM)
    assert agent.communicate().outcome == "signaled"
    # The keeper blocks that signal while it watches, and the next run must not inherit the block.
    assert start(misbehave("raise 15")).wait().exit_code == -signal.SIGTERM
