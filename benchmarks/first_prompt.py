"""What Governor adds between `governor run --profile claude` and the agent's first prompt, on a checkout that it knows.

The agent is a script that only prints a prompt, laid out as npm does, so the figure holds none of an agent's own start.
It runs on a terminal, with a key, in a checkout that has an untracked `.env`.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from git_guard import make_repository
from harness import alternate, ratio_row, scaled

_GOVERNOR = [sys.executable, "-m", "governor", "run", "--profile", "claude"]
_TARGET = 40


def measure(backend):
    for file_count in scaled((2_000, 20_000), (200,)):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
            _measure_in(Path(home), backend, file_count)


def _measure_in(home, backend, file_count):
    agent = home / ".npm-global/lib/node_modules/agent/cli"
    agent.parent.mkdir(parents=True)
    agent.write_text("#!/bin/sh\necho first-prompt\n")
    agent.chmod(0o755)
    (home / ".npm-global/bin").mkdir()
    (home / ".npm-global/bin/claude").symlink_to(agent)
    checkout = home / "project"
    make_repository(checkout, file_count)
    (checkout / ".env").write_text("A=1\n")
    env = os.environ | {"HOME": str(home), "GOVERNOR_BACKEND": backend, "ANTHROPIC_API_KEY": "sk-made-up-key"}
    subprocess.run(
        [*_GOVERNOR, "--quiet", "--", "touch", "new"], cwd=checkout, env=env, check=True, capture_output=True
    )

    commands = {
        "alone": [agent],
        "afresh": [*_GOVERNOR, "--", "claude"],
        "--from last": [*_GOVERNOR, "--from", "last", "--", "claude"],
    }
    contenders = {label: functools.partial(_until_prompt_s, argv, checkout, env) for label, argv in commands.items()}
    contenders["python"] = _python_start_s
    times = alternate(contenders, scaled(9, 3), 0.2)
    for label in ("afresh", "--from last"):
        added = [ours - alone for ours, alone in zip(times[label], times["alone"], strict=True)]
        figure = f"first prompt, {label}, {file_count:,} files, {backend} / python"
        ratio_row(figure, added, times["python"], at_most=_TARGET).report()


def _python_start_s(count):
    started_at = time.perf_counter()
    for _ in range(count):
        subprocess.run([sys.executable, "-c", "pass"], check=True)
    return (time.perf_counter() - started_at) / count


def _until_prompt_s(argv, checkout, env, count):
    total_s = 0
    for _ in range(count):
        master, slave = os.openpty()
        started_at = time.perf_counter()
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        with subprocess.Popen(["setsid", "--ctty", *argv], cwd=checkout, env=env, **streams) as process:
            os.close(slave)
            seen = b""
            while b"first-prompt" not in seen:
                seen += os.read(master, 4096)
            total_s += time.perf_counter() - started_at
        os.close(master)
        assert process.returncode == 0, seen
    return total_s / count
