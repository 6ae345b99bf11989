"""Hosts are upgraded while agents run, so today's commands must reach a run that an earlier release started."""

import json
import sys

import pytest
from service.scraping import serving

from governor import run_sandboxed
from release import stand_in


@pytest.fixture
def keeper(samples, state, spawn):
    state.mkdir(0o700)
    keeper = spawn([sys.executable, stand_in.__file__, samples, state])
    keeper.run_id = keeper.stdout.readline().strip()
    return keeper


def orders(keeper):
    """What it was told to do, once it has ended."""
    requests = map(json.loads, keeper.communicate(timeout=60)[0].splitlines())
    return [request for request in requests if request[0] != "status"]


def test_it_is_listed_and_no_sweep_takes_it(keeper, cli):
    assert run_sandboxed(["true"], backend="portable").ok
    with serving() as service:
        assert service.scrape()("runs_active", agent="veteran") == 1
    (run,) = cli("ps", "--json").json
    assert (run["run_id"], run["agent"], run["state"]) == (keeper.run_id, "veteran", "running")
    for words in (["ps"], ["top", "--once", "--interval", "50ms"], ["show", keeper.run_id]):
        said = cli(*words)
        assert said.status == 0 and "veteran" in said.out


def test_it_is_paused_changed_and_stopped(keeper, cli):
    for command, *options in (["pause"], ["resume"], ["set", "--tasks", "9"], ["kill"]):
        said = cli(command, keeper.run_id[:8], *options)
        assert said.status == 0, said.err
    stop = ["terminate", "an operator (governor kill)"]
    assert orders(keeper) == [["pause", None], ["resume", None], ["update", {"nproc": 9}], stop]
    assert cli("ps", "--json").json == []


def test_it_is_killed_at_once(keeper, cli):
    assert cli("kill", "--now", "--agent", "veteran").status == 0
    assert orders(keeper) == [["kill", "an operator (governor kill)"]]
