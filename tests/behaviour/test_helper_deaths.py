"""Governor's own processes die: the keeper, the template, and a scope's anchor."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support.callers import script
from support.leftovers import helpers, keeper_of, remains
from support.programs import MIB, misbehave, sh, survivors
from support.waiting import until

from governor import Outcome


@pytest.mark.also_in_guest
def test_a_run_whose_keeper_dies_is_lost_and_leaves_nothing(run, start, backend, layer):
    agent = start(sh("{daemon}; exec {main}", daemon="daemon say up sleep 200", main="sleep 200"), layer)
    assert agent.stdout.readline() == b"up\n"
    keeper_of(agent).kill()
    result = agent.wait(60)
    assert (result.outcome, result.retryable, result.killed) == (Outcome.LOST, True, True)
    assert result.exit_code != 0
    until(lambda: not remains(backend, agent.run_id))
    assert run(["true"]).ok


@pytest.mark.backends("cgroup", "systemd")
def test_a_paused_run_whose_keeper_dies_leaves_nothing(start, backend):
    agent = start(misbehave("sleep 200"))
    agent.pause()
    keeper_of(agent).kill()
    assert agent.wait(60).outcome is Outcome.LOST
    until(lambda: not remains(backend, agent.run_id))


@pytest.mark.parametrize("helper", ["governor-keeper", "governor-tmpl"])
def test_an_idle_helper_that_died_is_replaced(run, helper):
    assert run(["true"]).ok
    victims = helpers(helper)
    assert victims
    for victim in victims:
        victim.kill()
    until(lambda: not set(victims) & set(helpers(helper)))
    assert run(["true"]).ok


def test_a_live_run_outlasts_the_template(run, start):
    agent = start(misbehave("read hog 16 sleep 60"), memory_bytes=8 * MIB)
    keeper_of(agent).parent().kill()
    assert run(["true"]).ok
    assert agent.communicate(b"\n").outcome is Outcome.MEMORY


@pytest.mark.backends("systemd")
def test_the_anchor_ends_the_agent_when_caller_and_helpers_all_die(backend, spawn):
    code = """
        agent = SandboxedProcess(misbehave("storm 2 sleep 200"), SandboxPolicy(), stdout=PIPE)
        agent.stdout.readline()
        print(agent.run_id, flush=True)
        agent.wait()
    """
    caller = spawn(script(code), backend)
    run_id = caller.stdout.readline().strip()
    family = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
    doomed = [process for process in family if process.pid == caller.pid or process.name().startswith("governor-")]
    assert len(doomed) >= 3 and len(survivors()) == 3
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            process.send_signal(number)
    until(lambda: not remains(backend, run_id))


@pytest.mark.backends("systemd")
def test_a_run_whose_anchor_dies_is_never_misjudged(start, backend):
    agent = start(misbehave("read hog 16 sleep 60"), memory_bytes=8 * MIB)
    (anchor,) = (Path(agent.cgroup) / "anchor/cgroup.procs").read_text().split()
    os.kill(int(anchor), signal.SIGKILL)
    assert agent.communicate(b"\n", timeout=60).outcome in (Outcome.MEMORY, Outcome.LOST)
    until(lambda: not remains(backend, agent.run_id))
