"""What a call in a sandbox's shell costs, beside a new bash with no sandbox and no state."""

import subprocess
import time

from harness import alternate, ratio_row, scaled

from governor import Sandbox


def _timed(call):
    def turns(count):
        began = time.perf_counter()
        for _ in range(count):
            call().check_returncode()
        return (time.perf_counter() - began) / count

    return turns


def measure():
    with Sandbox() as box:
        shell = box.shell()
        shell.run("cd /tmp; export WORD=kept; greet() { echo $WORD; }")
        calls = {
            "shell": lambda: shell.run("echo $WORD"),
            "bash": lambda: subprocess.run(["bash", "-c", "echo $WORD"], capture_output=True),
        }
        times = alternate({name: _timed(call) for name, call in calls.items()}, scaled(15, 5), scaled(0.2, 1))
    ratio_row("a shell call / bash -c through subprocess.run", times["shell"], times["bash"], at_most=1.5).report()
