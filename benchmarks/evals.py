"""An Inspect task in Governor's sandbox, beside Inspect's own `local` one, which isolates nothing."""

import os
import subprocess
import tempfile
import time

from harness import HERE, host, ratio_row

PYTHON = HERE.parent / "build/frameworks/bin/python"
ROUNDS = 4


def inspect_task():
    if not host.IN_GUEST:  # A guest has no frameworks.
        subprocess.run(["make", "-s", "-C", HERE.parent, "frameworks"], check=True)
        subprocess.run([PYTHON, __file__], check=True)


def _seconds(sandbox):
    from frameworks.inspect_task import SAMPLES, sums
    from inspect_ai import eval

    began = time.perf_counter()
    [log] = eval(sums(sandbox), max_samples=SAMPLES, display="none")
    spent_s = time.perf_counter() - began
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return spent_s


def _measure():
    times = {"governor": [], "local": []}
    with tempfile.TemporaryDirectory() as home:
        os.environ["HOME"] = home
        os.chdir(home)
        for _ in range(1 + ROUNDS):  # The first round pays for imports.
            for sandbox, figures in times.items():
                figures.append(_seconds(sandbox))
    ratio_row(
        "Inspect task, 20 samples / its local sandbox", times["governor"][1:], times["local"][1:], at_most=1.3
    ).report()


if __name__ == "__main__":
    _measure()
