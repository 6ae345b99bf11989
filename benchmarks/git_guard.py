"""What `protect_git` adds to a command, and to opening a sandbox, on a packed repository of 50,000 files."""

import contextlib
import functools
import subprocess
import tempfile
import time

from harness import BACKENDS, alternate, ratio_row, scaled

import governor


def measure():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as checkout, contextlib.ExitStack() as stack:
        make_repository(checkout, scaled(50_000, 2_000))
        policy = governor.SANDBOX_WORKSPACE.with_binds(rw=[checkout])
        openers = {
            is_on: functools.partial(governor.Sandbox, policy.replace(protect_git=is_on), backend=BACKENDS[0])
            for is_on in (True, False)
        }
        times = alternate({is_on: functools.partial(_opening_s, each) for is_on, each in openers.items()}, 9, 0.15)
        ratio_row("opening, with protect_git / without", times[True], times[False], at_most=2).report()
        boxes = {is_on: stack.enter_context(each()) for is_on, each in openers.items()}
        times = alternate({is_on: functools.partial(_command_s, box) for is_on, box in boxes.items()}, 15, 0.1)
        ratio_row("a command, with protect_git / without", times[True], times[False], at_most=1.3).report()


def make_repository(checkout, file_count):
    files = (f"M 644 inline {number % 250}/{number}\ndata <<END\n{number}\nEND\n" for number in range(file_count))
    stream = "commit refs/heads/main\ncommitter A <a@example.org> 0 +0000\ndata 0\n" + "".join(files)
    subprocess.run(["git", "init", "-q", "-b", "main", checkout], check=True)
    subprocess.run(["git", "-C", checkout, "fast-import", "--quiet"], input=stream.encode(), check=True)
    subprocess.run(["git", "-C", checkout, "reset", "-q", "--hard"], check=True)


def _opening_s(open_box, count):
    total_s = 0
    for _ in range(count):
        started_at = time.perf_counter()
        with open_box():
            total_s += time.perf_counter() - started_at
    return total_s / count


def _command_s(box, count):
    started_at = time.perf_counter()
    for _ in range(count):
        assert box.run(["true"]).ok
    return (time.perf_counter() - started_at) / count
