"""Agents for the operator's side to look at."""

import os
import signal
import subprocess

import psutil
import pytest
from support.callers import script
from support.command import keeper_pid, live_runs
from support.programs import misbehave, sh
from support.waiting import until

from governor import SandboxNotAvailable, run_sandboxed

# Every kind of text that something downstream might act on.
AWKWARD = "a\"b'c\nd\x1b[31m[bold]e[/x]:smile:%n$HOME/../é\\"
AWKWARD_SPELT = "a\"b'c\\nd\\x1b[31m[bold]e[/x]:smile:%n$HOME/../é\\"


def waiting(start, first="", then="", **options):
    """A run that has done `first`, and does `then` when its stdin closes."""
    process = start(misbehave(f"{first} say ready read {then}"), **options)
    assert process.stdout.readline() == b"ready\n"
    return process


def fail_to_start():
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SandboxNotAvailable):
        patch.setenv("GOVERNOR_CGROUP_ROOT", "/no/such/cgroup")
        run_sandboxed(["true"], backend="cgroup", agent="misplaced")


def keeper_of(process):
    return keeper_pid(process.run_id)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def orphans(*backends):
    """Leave a run on each backend with nobody of Governor's to end it. Each status gains a child's `orphan_pid`."""
    code = f"""
        argv = {sh("{child} & wait", child="pid sleep 120")}
        policy = SandboxPolicy(memory_bytes=64 << 20)
        runs = [SandboxedProcess(argv, policy, backend=name, agent="left", stdout=PIPE) for name in {backends}]
        print(*(int(run.stdout.readline()) for run in runs), flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen(script(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        pids = map(int, caller.stdout.readline().split())
        statuses = [run for run in live_runs() if run["agent"] == "left"]
        keepers = [status["keeper_pid"] for status in statuses]
        helpers = [*keepers, *(psutil.Process(pid).ppid() for pid in keepers), caller.pid]
        # All are stopped before any dies, or the others would clean up.
        for pid in helpers:
            os.kill(pid, signal.SIGSTOP)
        until(lambda: all(psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in helpers))
        for pid in helpers:
            os.kill(pid, signal.SIGKILL)
    until(lambda: all(map(is_gone, helpers)))
    return [status | {"orphan_pid": pid} for status, pid in zip(statuses, pids, strict=True)]
