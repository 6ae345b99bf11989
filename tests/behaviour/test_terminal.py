"""`governor run` on a terminal, which it relays to a pty of the agent's own."""

import signal
import subprocess
import termios

import pytest
from support.callers import GOVERNOR
from support.programs import misbehave, sh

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


@pytest.mark.backends("portable")
def test_a_one_off_runs_terminal_has_a_name(start, layer):
    assert start(["tty"], layer, pty=True).communicate().stdout.startswith(b"/dev/")
