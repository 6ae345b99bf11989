"""The programs in examples/, run as a reader would run them."""

import re
import sys

from support import callers
from support.host import CHECKOUT


def printed_by(name):
    done = callers.call([sys.executable, CHECKOUT / "examples" / name])
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.splitlines()


def assert_lines(lines, *patterns):
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.match(pattern, line), lines


def test_demo():
    assert_lines(
        printed_by("demo.py"),
        r"memory hog +memory +held by: (cgroup|watchdog) .*out of memory \(limit 64 MiB\)",
        r"fork storm +pids +held by: (cgroup|watchdog) .*\(limit 16\)",
        r"busy loop +cpu_time +held by: (cgroup|watchdog) .*\(limit 1 s\)",
        r"sleeper +wall_time +held by: watchdog .*timed out \(limit 1 s\)",
        r"$",
        r"The same in one sandbox",
        r"memory hog +memory +the server gives answer 1$",
        r"fork storm +pids +the server gives answer 2$",
        r"busy loop +cpu_time +the server gives answer 3$",
        r"sleeper +wall_time +the server gives answer 4$",
        r"$",
        r"A project in a copy-on-write folder",
        r"after rm -rf: \[\('notes.txt', 'deleted'\)\]$",
        r"on the host: +a week of work$",
        r"restored: +a week of work$",
    )


def test_best_of_n():
    lines = printed_by("best_of_n.py")
    assert [line[:6] for line in lines[:3]] == ["failed", "failed", "passed"] and "+echo $(($1 + $2))" in lines
    assert lines[-1] == "The project now has: echo $(($1 + $2))"


def test_coding_agent():
    text = "\n".join(printed_by("coding_agent.py"))
    in_order = [
        r"Successfully installed cents-1\.0",
        r"unittest\n  FAILED \(failures=1\)\n  \[exit code 1\]",
        r"unittest\n  \[exit code [^\n]*out of memory[^\n]*256 MiB",
        r"unittest\n  Ran 1 test[^\n]*\n  OK\n",
        r"has closed:\n  Count an item each time it is bought\n  Open the shop$",
    ]
    assert re.search(".*".join(in_order), text, re.DOTALL) and text.count("[exit code") == 2, text


def test_tool_loop():
    total = sum(range(10**7))
    assert_lines(
        printed_by("tool_loop.py"),
        r"model: .*list\(range",
        r"tool: .*out of memory \(limit 64 MiB\)",
        r"model: .*sum\(range",
        rf"tool: +{total}$",
        rf"answer: {total}$",
    )


def test_supervisor():
    # Events are printed by another thread, so they can land anywhere, even inside a line.
    text, events = re.subn(
        r"event: ?|LimitHit\(limit='memory', owner='agent'.*?\)", "", "\n".join(printed_by("supervisor.py"))
    )
    assert events >= 2
    assert_lines(
        [line.strip() for line in text.splitlines() if line.strip()],
        r"reply: \{'cached_mib': 20\}",
        r"peak so far: (\d{8}|None)$",
        r"reply: \{'cached_mib': 80\}",
        r"reply: +None",
        r"verdict: .*out of memory \(limit 128 MiB\)",
    )


def test_rollouts():
    assert_lines(
        printed_by("rollouts.py"),
        r"right +exited +attempts: 1 +Exited with code 0",
        r"wrong +exited +attempts: 1 +Exited with code 1",
        r"greedy +memory +attempts: 1 .*\(limit 64 MiB\)",
        r"endless +cpu_time +attempts: 1 .*\(limit 2 s\)",
    )
