"""`governor run` on a terminal, which it relays to a pty of the agent's own."""

import json
import shlex
import signal
import subprocess
import termios

import pytest
from support.callers import GOVERNOR
from support.command import live_runs
from support.programs import FIXTURES, misbehave, sh

from governor import SANDBOX_WORKSPACE, Sandbox

pytestmark = [pytest.mark.backends("portable", "systemd"), pytest.mark.slow_in_guest]


@pytest.mark.parametrize("flags", [[], ["--profile", "strict"]], ids=["plain", "bwrap"])
def test_typing_resizing_and_ctrl_c_reach_the_agent(terminal, backend, flags):
    terminal.check_typing_resizing_and_ctrl_c([*GOVERNOR, "run", *flags, "--timeout", "90s"], backend)


@pytest.mark.backends("portable")
def test_the_terminal_is_restored_after_a_limit(terminal, backend):
    settings = termios.tcgetattr(terminal.slave)
    terminal.start([*GOVERNOR, "run", "--timeout", "1s", "--", *sh("stty raw -echo; sleep 60")], backend)
    assert terminal.process.wait(60) == 124
    assert termios.tcgetattr(terminal.slave) == settings


@pytest.mark.backends("portable")
def test_redirected_output_stays_clean_and_ctrl_c_still_works(terminal, backend):
    terminal.start([*GOVERNOR, "run", "--", *misbehave("say up sleep 200")], backend, stdout=subprocess.PIPE)
    assert terminal.process.stdout.readline() == b"up\n"
    terminal.type("\x03")
    assert terminal.process.wait(60) in (128 + signal.SIGINT, -signal.SIGINT)


@pytest.mark.backends("portable")
def test_ctrl_z_gives_the_shell_back_and_fg_goes_on(terminal, backend):
    terminal.start(["bash", "--norc", "-i"], backend)
    terminal.expect("prompt> ")
    terminal.type(f"{' '.join(GOVERNOR)} run --timeout 90s -- sh -c 'echo $((6 * 7)); read a; echo got $a'\r")
    terminal.expect("42")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("fg\r")
    terminal.expect("read a")
    terminal.expect("read a")
    terminal.type("more\n")
    terminal.expect("got more")
    terminal.expect("prompt> ")


# Like an agent's CLI, it reads keys in raw mode and answers Ctrl-Z itself. Its child is stopped with it.
SELF_STOPPING = """
    sleep 200 & stty raw -echo; echo "up $((6 * 7))"
    head -c1 >/dev/null; stty sane; kill -$0 0
    echo "back $(cut -d" " -f3 /proc/$!/stat | tr RD S)"; read a; echo "got $a"; kill $!
"""


def suspend_and_resume(terminal, before_command, stop="TSTP"):
    """Type at a shell, and return the state of each live run while the program is suspended."""
    program = " ".join(shlex.join(["sh", "-c", SELF_STOPPING.strip().replace("\n", ";"), stop]).split())
    terminal.type(f"{before_command} {program}\r")
    terminal.expect("up 42")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.expect("prompt> ")
    states = [run["state"] for box in live_runs() for run in box.get("commands", [box])]
    terminal.type("fg\r")
    terminal.expect("back S")
    terminal.type("more\n")
    terminal.expect("got more")
    terminal.expect("prompt> ")
    return states


@pytest.fixture
def shell(terminal, backend):
    terminal.start(["bash", "--norc", "-i"], backend)
    terminal.expect("prompt> ")
    return terminal


@pytest.mark.backends("portable", "cgroup", "systemd")
def test_an_agent_that_stops_itself_gives_the_shell_back_as_it_does_without_governor(shell):
    assert suspend_and_resume(shell, "") == []
    assert suspend_and_resume(shell, f"{shlex.join(GOVERNOR)} run --isolate --") == ["paused"]


@pytest.mark.backends("portable")
@pytest.mark.parametrize(
    ("start", "stop"), [("{} --", "TSTP"), ("{} --landlock --", "STOP"), ("""sh -c '"$@"; exit' - {} --""", "TSTP")]
)
def test_other_ways_to_start_an_agent_or_to_stop_it_give_the_shell_back(shell, start, stop):
    assert suspend_and_resume(shell, start.format(f"{shlex.join(GOVERNOR)} run"), stop) == ["paused"]


@pytest.mark.backends("portable")
def test_a_command_can_stop_as_it_starts_and_again_later(shell):
    shell.type(f"{shlex.join(GOVERNOR)} run -- sh -c 'kill -TSTP 0; kill -TSTP 0; exit 7'\r")
    for line in ("fg", "fg; echo status $?"):
        shell.expect("Stopped")
        shell.expect("prompt> ")
        shell.type(line + "\r")
    shell.expect("status 7")


@pytest.mark.backends("portable")
def test_each_agent_that_exec_starts_in_turn_can_stop_itself(shell, backend):
    with Sandbox(SANDBOX_WORKSPACE, backend=backend) as box:
        for _ in range(2):
            assert suspend_and_resume(shell, f"{shlex.join(GOVERNOR)} exec {box.id} --") == ["paused"]


@pytest.mark.backends("portable")
def test_ctrl_c_needs_no_explanation(terminal, backend, tmp_path):
    flags = ["--quiet", "--ro", FIXTURES, "--result", tmp_path / "result"]
    terminal.start([*GOVERNOR, "run", *flags, "--", *misbehave("say ready sleep 200")], backend, stderr=subprocess.PIPE)
    terminal.expect("ready")
    terminal.type("\x03")
    assert terminal.process.wait(60) == 128 + signal.SIGINT and terminal.process.stderr.read() == b""
    message = json.loads((tmp_path / "result").read_text())["message"]
    assert message.endswith("as by Ctrl-C.") and "limit" not in message


@pytest.mark.backends("portable")
def test_a_one_off_runs_terminal_has_a_name(start, layer):
    assert start(["tty"], layer, pty=True).communicate().stdout.startswith(b"/dev/")
