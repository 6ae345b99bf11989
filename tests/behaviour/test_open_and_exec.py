"""`governor open` and `governor exec`."""

import json
import os
import re
import shlex
import signal
import subprocess
from subprocess import PIPE

import psutil
import pytest
from support import leftovers
from support.callers import GOVERNOR, call, environment
from support.command import live_runs, waiters_for
from support.programs import FIXTURES, MIB, misbehave, sh, survivors
from support.waiting import until

from governor import SANDBOX_WORKSPACE, Sandbox, SandboxGone, SandboxPolicy

EXEC, OPEN = [*GOVERNOR, "exec"], [*GOVERNOR, "open"]
ISOLATED = SANDBOX_WORKSPACE.with_binds(ro=[FIXTURES]).replace(wall_seconds=90, grace_seconds=60, output_bytes="1K")
# It prints more than a pipe holds, but only once it is told to, which is after `exec` has gone.
SERVER = "(until [ -e go ]; do sleep 0.05; done; {flood} && {flood} >&2 && touch printed; {sleep}) &"


@pytest.fixture
def box():
    with Sandbox(ISOLATED, backend="portable") as box:
        yield box


@pytest.fixture
def agent(name):
    """A name whose sandboxes are ended with the test, since their makers are not our children."""
    yield name
    for sandbox in sandboxes_of(name):
        Sandbox.attach(sandbox).close()
    until(lambda: not makers_of(name))


def sandboxes_of(agent):
    return [run["run_id"] for run in live_runs() if run["agent"] == agent]


def makers_of(agent):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if {"open", agent} <= set(process.info["cmdline"] or ())]


def opened(agent, *flags, backend="portable", **options):
    done = call([*OPEN, "--agent", agent, "--ro", FIXTURES, *flags], backend, **options)
    assert done.returncode == 0 and re.fullmatch("[0-9a-f]{16}\n", done.stdout), done.stderr
    return done.stdout.strip()


def inside(sandbox, argv, *flags, **options):
    return call([*EXEC, sandbox, *flags, "--", *argv], **options)


def started(box, argv, **streams):
    return subprocess.Popen([*EXEC, box.id, "--", *argv], env=environment(), **{"stdout": PIPE} | streams)


def server():
    return sh(SERVER, flood="flood 2", sleep="sleep 200")


def assert_the_server_can_print(box):
    assert box.run("touch go; until [ -e printed ]; do sleep 0.05; done", timeout=60).ok


@pytest.mark.slow_in_guest
def test_a_sandbox_lasts_from_open_to_kill_and_each_command_has_its_verdict(backend, agent, tmp_path):
    sandbox = opened(agent, "--memory", "96M", backend=backend)
    assert inside(sandbox, server()).returncode == 0
    hog = inside(sandbox[:12], misbehave("hog 256 sleep 60"), "--result", tmp_path / "result")
    result = json.loads((tmp_path / "result").read_text())
    assert (hog.returncode, result["outcome"], result["backend"]) == (137, "memory", backend)
    assert (result["sandbox"], result["isolation"]) == (sandbox, "bubblewrap") and result["message"] in hog.stderr
    with Sandbox.attach(sandbox) as box:
        assert_the_server_can_print(box)
        assert inside(box.unit or f"governor-{sandbox}.scope", misbehave("hog 16")).returncode == 0
    assert makers_of(agent) and call([*GOVERNOR, "kill", sandbox]).returncode == 0
    until(lambda: not makers_of(agent) and not leftovers.remains(backend, sandbox))


def test_the_maker_holds_nothing_of_the_shells(agent, tmp_path):
    line = f'box=$({shlex.join(OPEN)} --agent {agent} 2>&1 7>&1 --quiet) && echo "$box"'
    done = call(["bash", "-c", line], "portable", cwd=tmp_path)
    [maker] = makers_of(agent)
    assert done.stdout.split() == sandboxes_of(agent)
    assert maker.cwd() == "/" and os.getsid(maker.pid) == maker.pid
    assert {os.readlink(f"/proc/{maker.pid}/fd/{number}") for number in range(3)} == {os.devnull}


def test_the_workspace_profile_is_the_same_whether_or_not_it_is_named(agent, tmp_path):
    (tmp_path / "config.toml").write_text("[profiles.workspace]\nnproc = 33\n")
    env = {"GOVERNOR_CONFIG": tmp_path / "config.toml", "SECRET": "x"}
    usual, own = opened(agent, "--env", "GIVEN=y", env=env), opened(agent, "--profile", "workspace", env=env)
    tasks = {run["run_id"]: run["limits"]["nproc"] for run in live_runs()}
    assert (tasks[usual], tasks[own]) == (33, 33)
    assert inside(usual, sh("echo $SECRET$GIVEN"), env=env).stdout == "y\n"


def test_an_idle_sandbox_ends_with_its_maker(agent):
    brief, lasting = opened(agent, "--idle", "0.2s"), opened(agent, "--idle", "none")
    until(lambda: len(makers_of(agent)) == 1)
    assert sandboxes_of(agent) == [lasting]
    done = inside(brief, ["true"])
    assert done.returncode == 125 and "has ended" in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--idle soon", "--idle"), ("--idle 0", "--idle"), ("--rw /no/such", "/no/such"), ("--require-cgroup", "cgroup")],
)
def test_open_reports_an_error_and_leaves_nothing(agent, flags, cause):
    done = call([*OPEN, "--agent", agent, *flags.split()], "portable")
    assert (done.returncode, done.stdout) == (1, "") and cause in done.stderr and "Traceback" not in done.stderr
    assert not makers_of(agent) and not sandboxes_of(agent)


def test_a_sandbox_whose_id_could_not_be_printed_ends(agent):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*OPEN, "--agent", agent], stdout=full, stderr=PIPE, env=environment("portable"))
    assert done.returncode != 0 and b"No space" in done.stderr
    until(lambda: not makers_of(agent) and not sandboxes_of(agent))


def test_open_waits_in_the_shared_queue_and_leaves_it_when_it_is_ended(agent, spawn, tmp_path):
    (tmp_path / "config.toml").write_text(f"[pools.{agent}]\nmax_running = 1\n")
    flags = ["--config", str(tmp_path / "config.toml"), "--pool", agent]

    def waiters():
        return waiters_for(agent)

    first = opened(agent, *flags)
    impatient = spawn([*OPEN, "--agent", agent, *flags], "portable")
    until(waiters)
    impatient.kill()
    until(lambda: not waiters() and len(makers_of(agent)) == 1)
    second = spawn([*OPEN, "--agent", agent, *flags], "portable")
    until(waiters)
    assert sandboxes_of(agent) == [first]
    Sandbox.attach(first).close()
    assert second.communicate(timeout=60)[0].split() == sandboxes_of(agent) != [first]


def test_streams_words_and_the_exit_code_pass_through(box):
    done = inside(box.id, [*sh('cat; echo "$@" >&2; exit 3'), "sh", "--", "--timeout", "a b"], input="in")
    assert (done.returncode, done.stdout, done.stderr) == (3, "in", "-- --timeout a b\n")
    assert call([*EXEC, "--timeout", "1m", box.id, "echo", "-n", "bare"]).stdout == "bare"


def test_a_shells_redirections_work(box):
    run = shlex.join([*EXEC, box.id, "--"])
    lines = f"""
        {run} sh -c 'for n in $(seq 100); do echo $n; echo $n >&2; done' 2>&1
        {run} cat <(echo named)
        {run} sh -c 'echo leaked >&7' 7>&1 2>/dev/null
        {run} sh -c 'cat; echo unseen' <&- >&-; echo $?
        {run} echo lost >/dev/full; echo $?
    """
    done = call(["bash", "-c", lines])
    assert done.stdout.split() == [*(str(n // 2) for n in range(2, 202)), "named", "0", "125"]
    assert "could not be written: No space" in done.stderr


def test_output_is_not_cut_and_a_closed_pipe_ends_the_command(box):
    assert len(inside(box.id, misbehave("flood 2")).stdout) == 2 * MIB
    with started(box, ["yes"]) as command:
        command.stdout.readline()
        command.stdout.close()
        assert command.wait(60) == 128 + signal.SIGPIPE


def test_exec_returns_while_a_background_process_prints_without_end(box):
    done = inside(box.id, sh("echo first; (while :; do {flood}; done) &", flood="flood 1"))
    assert done.returncode == 0 and done.stdout.startswith("first\n") and survivors()


def test_the_sandboxes_budget_holds_unless_timeout_replaces_it(box):
    box.update(wall_seconds=0.2)
    done = inside(box.id, misbehave("sleep 60"))
    assert done.returncode == 124 and "timed out" in done.stderr
    assert inside(box.id, ["sleep", "0.5"], "--timeout", "none").returncode == 0
    box.update(wall_seconds=None)
    assert inside(box.id, misbehave("sleep 60"), "--timeout=0.2s").returncode == 124


def test_exec_tells_of_a_background_process_that_a_limit_killed(box):
    box.update(memory_bytes="64M")
    quiet = inside(box.id, sh("(until [ -e go ]; do sleep 0.05; done; {hog}) & exit 1", hog="hog 256 sleep 60"))
    assert (quiet.returncode, quiet.stderr) == (1, "")
    box.write("go", "")
    until(lambda: not survivors())
    done = inside(box.id, ["true"])
    assert done.returncode == 0 and "background" in done.stderr and "memory" in done.stderr


def test_failures_have_the_statuses_of_run(box):
    box.write("data", "")
    with box.start(misbehave("sleep 200")) as member:
        for words, status, cause in [
            ([box.id, "--", "no-such-program"], 127, "no-such-program"),
            ([box.id, "--", "./data"], 126, "Permission denied"),
            ([box.id], 125, "COMMAND"),
            ([box.id, "--timeout", "soon", "--", "true"], 125, "--timeout"),
            ([box.id, "--result", "/no/such", "--", "true"], 125, "--result"),
            (["", "--", "true"], 125, "empty"),
            (["nonsense", "--", "true"], 125, "governor ps"),
            ([member.run_id, "--", "true"], 125, "not a sandbox"),
        ]:
            done = call([*EXEC, *words])
            assert done.returncode == status and cause in done.stderr, done.stderr


def test_signals_reach_the_command_and_spare_the_sandbox(box):
    line = "trap 'echo poked' USR1; trap 'echo asked' TERM; echo up; while :; do {nap} & wait; done"
    with started(box, sh(line, nap="sleep 200")) as command:
        for heard, number in ((b"up\n", signal.SIGUSR1), (b"poked\n", signal.SIGTERM), (b"asked\n", signal.SIGINT)):
            assert command.stdout.readline() == heard
            command.send_signal(number)
        assert command.wait(30) == 128 + signal.SIGTERM  # The second stop signal skips the minute of grace.
    assert not survivors() and box.run("true").ok


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_reader_that_has_stalled_does_not_keep_exec_or_its_command(box, number):
    with started(box, misbehave("flood 100")) as command:
        command.stdout.read(1)
        command.send_signal(number)
        assert command.wait(60) in (128 + number, -signal.SIGKILL)
        until(lambda: not survivors())


def test_a_command_that_runs_when_the_sandbox_closes_says_so(box):
    with started(box, misbehave("say up sleep 200"), stderr=PIPE) as command:
        command.stdout.readline()
        box.close()
        assert command.wait(60) == 128 + signal.SIGTERM and b"closing of its sandbox" in command.stderr.read()
    with pytest.raises(SandboxGone):
        Sandbox.attach(box.id)


@pytest.mark.slow_in_guest
@pytest.mark.parametrize("policy", [ISOLATED, SandboxPolicy(wall_seconds=90)], ids=["bwrap", "plain"])
def test_typing_resizing_and_ctrl_c_reach_the_command(terminal, backend, policy):
    with Sandbox(policy, backend=backend) as box:
        terminal.check_typing_resizing_and_ctrl_c([*EXEC, box.id], None)


@pytest.mark.parametrize("redirected", [{}, {"stderr": PIPE}], ids=["terminal", "stderr"])
def test_a_server_started_from_a_terminal_outlives_it(terminal, box, redirected):
    terminal.start([*EXEC, box.id, "--", *server()], None, **redirected)
    terminal.process.communicate(timeout=60)
    assert terminal.process.returncode == 0
    assert_the_server_can_print(box)
