"""Governor's own processes die: the keeper, the template, and a scope's anchor."""

import os
import signal
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from support.callers import script, words
from support.insides import REFUSE_EACH_SPAWNERS_FORK, Group, Kills, Refusals, find_mount
from support.leftovers import helpers, is_dead, keeper_of, remains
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


def test_an_idle_keeper_that_died_is_replaced(run):
    assert run(["true"]).ok
    victims = helpers("governor-keeper")
    assert victims
    for victim in victims:
        victim.kill()
    until(lambda: all(map(is_dead, victims)))
    assert run(["true"]).ok


def test_a_live_run_outlasts_the_template_and_a_new_run_replaces_it(backend, spawn):
    # In a caller of its own, since the keepers of a dead template are nobody's children.
    code = """
        agent = SandboxedProcess(misbehave("read hog 16 sleep 60"), SandboxPolicy(memory_bytes=8 << 20), stdin=PIPE)
        input("started\\n")
        print(run_sandboxed(["true"]).outcome.value, agent.communicate(b"\\n").outcome.value)
    """
    caller = spawn(script(code), backend)
    assert caller.stdout.readline() == "started\n"
    (template,) = psutil.Process(caller.pid).children()
    assert template.name() == "governor-tmpl"
    template.kill()
    until(lambda: is_dead(template))
    assert caller.communicate("\n")[0] == "exited memory\n"


# As the first process of a container does, this one adopts orphans and never waits for them.
ADOPTING = "import ctypes; assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0"
LOSING_A_BOX = """
    import contextlib
    from governor import SANDBOX_WORKSPACE, Sandbox

    with contextlib.ExitStack() as stack:
        if sys.argv[1] == "sandbox":
            agent = stack.enter_context(Sandbox(SANDBOX_WORKSPACE)).start(["sleep", "200"])
        else:
            agent = SandboxedProcess(["sleep", "200"], SANDBOX_WORKSPACE)
        input("started\\n")
        outcome = agent.wait().outcome.value
    input(outcome + "\\n")
"""


def _kill_every_helper(adopter):
    """They are all stopped first, so that none can clean up after another."""
    doomed = [one for one in psutil.Process(adopter.pid).children(recursive=True) if one.name().startswith("governor-")]
    assert "governor-init" in [one.name() for one in doomed]
    for helper in doomed:
        helper.suspend()
        until(lambda helper=helper: helper.status() == psutil.STATUS_STOPPED)
    for helper in doomed:
        helper.kill()


@pytest.mark.native
@pytest.mark.parametrize("box", ["sandbox", "one-off"])
def test_a_caller_that_adopts_a_lost_box_is_left_with_none_of_its_processes(spawn, box):
    caller = spawn([*script(f"\n    {ADOPTING}{LOSING_A_BOX}"), box], "portable")
    assert caller.stdout.readline() == "started\n"
    _kill_every_helper(caller)
    began = time.monotonic()
    print(file=caller.stdin, flush=True)
    assert caller.stdout.readline() == "lost\n"
    assert time.monotonic() - began < 30
    assert {child.name() for child in psutil.Process(caller.pid).children()} <= {"governor-tmpl"}


@pytest.mark.native
@pytest.mark.parametrize("box", ["sandbox", "one-off"])
def test_a_lost_box_is_reported_at_once_though_nothing_reaps_its_processes(spawn, box):
    adopter = script(f"{ADOPTING}; import subprocess; subprocess.run(sys.argv[1:])")
    caller = spawn([*adopter, *script(LOSING_A_BOX), box], "portable")
    assert caller.stdout.readline() == "started\n"
    _kill_every_helper(caller)
    began = time.monotonic()
    assert caller.communicate("\n\n")[0] == "lost\n"
    assert time.monotonic() - began < 30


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


def _events_of_a_removed_scope(agent, name, read_at_once):
    """Let the agent meet its limit, read an event file as its keeper would, and then let systemd remove the scope."""
    keeper, path = keeper_of(agent), Path(agent.cgroup, name)
    before = path.read_bytes()
    keeper.suspend()
    try:
        agent.stdin.write(b"\n")
        agent.stdin.flush()
        until(lambda: b"populated 0" in Path(agent.cgroup, "agent/cgroup.events").read_bytes())
        events = path.read_bytes()
        assert events != before
        control = read_at_once(events)
    finally:
        keeper.resume()
    agent.wait(60)
    until(lambda: not os.path.exists(agent.cgroup))
    return events, control


@pytest.mark.backends("systemd")
def test_an_oom_kill_is_not_blamed_on_the_host_when_the_scope_goes_between_two_reads(start):
    agent = start(misbehave("read hog 16 sleep 60"), memory_bytes=8 * MIB)
    leaf = agent.cgroup + "/agent"
    prompt, late = (Kills(leaf, {"agent": {agent.cgroup, leaf}}, is_fatal=True) for _ in range(2))
    events, control = _events_of_a_removed_scope(agent, "agent/memory.events", prompt.by_owner)
    assert control == {"agent": 1}
    assert late.by_owner(events) == {}


@pytest.mark.backends("systemd")
def test_a_refused_fork_is_not_blamed_on_the_host_when_the_scope_goes_between_two_reads(start):
    agent = start(misbehave("read threads 12"), nproc=8)
    with Group(agent.cgroup) as scope:
        prompt, late = (Refusals(scope, find_mount().counts_pids_at_limit(agent.cgroup)) for _ in range(2))
        events, control = _events_of_a_removed_scope(agent, "pids.events", prompt.own)
        assert control > 0
        late.own(events)
        assert late.by_ancestor() is None


def test_a_spawner_that_cannot_be_forked_leaves_no_bwrap_waiting():
    code = """
        import psutil, time, governor
        for _ in range(10):
            try:
                governor.run_sandboxed(["true"], governor.SANDBOX_STRICT)
            except governor.SandboxNotAvailable as error:
                assert "could not fork" in str(error), error
                print("refused")

        def bwraps():
            below = {child.pid for child in psutil.Process().children(recursive=True)}
            return [one for one in psutil.process_iter(["name"]) if one.pid in below and one.info["name"] == "bwrap"]

        deadline = time.monotonic() + 30
        while bwraps() and time.monotonic() < deadline:
            time.sleep(0.05)
        for left in bwraps():
            left.kill()
            print("left")
    """
    caller = script(f"{REFUSE_EACH_SPAWNERS_FORK}\n{textwrap.dedent(code)}")
    assert words(caller, "portable") == ["refused"] * 10
