"""What every adapter is put through: commands that meet a limit, and a sandbox that is lost."""

import shlex
import threading
from contextlib import contextmanager

import psutil
import pytest
from support.command import written_records
from support.programs import FIXTURES, misbehave, survivors
from support.waiting import until

from governor import SANDBOX_WORKSPACE


def command(script):
    return shlex.join(misbehave(script))


ROOMY = SANDBOX_WORKSPACE.with_binds(ro=[FIXTURES])
SMALL = ROOMY.replace(memory_bytes="96M", nproc=32, output_bytes="64K", allow_hosts=["allowed.test"])
HANG = command("say waiting sleep 200")
FLOOD = command("flood 1")

# A command that meets a limit, words of its verdict that the command itself never prints, and its control.
limits = pytest.mark.parametrize(
    ("trouble", "words", "control"),
    [
        pytest.param(command("hog 300 sleep 60"), "out of memory", command("hog 4"), id="memory"),
        pytest.param(command("storm 100 sleep 60"), "processes and threads", command("storm 2"), id="pids"),
        pytest.param("curl -sf http://refused.test", "refused.test", "curl -sf file:///dev/null", id="host"),
    ],
)


def recorded(agent):
    """The records of its commands. A sandbox leaves one of another kind when it ends."""
    return [record for record in written_records() if (record["kind"], record["agent"]) == ("run", agent)]


@contextmanager
def keeper_dies_during_hang():
    """Once HANG runs, kill the keeper above it, which is a descendant of this process."""

    def kill():
        ancestors = psutil.Process(until(survivors, 120)[0]).parents()
        [keeper for keeper in ancestors if keeper.name() == "governor-keeper"][-1].kill()

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        yield
    finally:
        killer.join()
    until(lambda: not survivors())
