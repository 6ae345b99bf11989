"""Each request is cut short at each of its system calls that change the disk, by a kill or by a full disk."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
from collections import Counter

import pytest
from governor._store.ending import prune
from support.cow import contents, cow_policy, kinds_of
from support.views import make_files
from support.waiting import until

from governor import Sandbox, SandboxGone, Snapshot
from governor._state import live
from governor._store.layout import Store
from governor._sweep import sweep
from governor.errors import EXPECTED

pytestmark = [pytest.mark.native, pytest.mark.root]  # Only root may trace a keeper.

START = {"a": "old\n", "d/b": "old\n"}
FIRST, SECOND = "echo new >a", "rm -r d; echo new >d; echo x >~/h"
EARLIER, LATER = {"a": "modified"}, {"a": "modified", "d": "modified", "d/b": "deleted"}
TAKE_ROOM = "mkdir,mkdirat,link,linkat,rename,renameat,sendfile,mknodat"
FAULTS = {
    "kill": (TAKE_ROOM + ",rmdir,unlink,umount2,move_mount", "signal=KILL"),
    "full disk": (TAKE_ROOM, "error=ENOSPC"),
}


@contextlib.contextmanager
def traced(box, log, *options):
    """Gives the pid of the keeper, whose forks are traced too."""
    (pid,) = (run.status["keeper_pid"] for run in live.live_runs() if run.status["run_id"] == box.id)
    argv = ["strace", "-f", "-o", log, "-p", str(pid), *options]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as strace:
        assert b"attached" in strace.stderr.readline()
        try:
            yield pid
        finally:
            strace.terminate()
            try:
                strace.wait(5)
            except subprocess.TimeoutExpired:
                # strace can't detach from a keeper that is in vfork while it holds the child. Its death frees both.
                strace.kill()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("action", ["snapshot", "restore", "apply", "close"])
def test_nothing_is_lost_or_left_half_made(kind, on_disk, store, action, fault):
    calls, blow = FAULTS[fault]
    work, log = on_disk / "work", on_disk / "trace"

    def attempt(*options):
        shutil.rmtree(work, ignore_errors=True)
        make_files(work, START)
        with Sandbox(cow_policy(kind, work), backend="portable") as box:
            box.run(FIRST)
            earlier = box.snapshot()
            assert box.run(SECOND).ok
            with traced(box, log, *options) as keeper_pid, contextlib.suppress(*EXPECTED):
                getattr(box, action)(*[earlier] * (action == "restore"))
            if "SIGKILL" in log.read_text():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(keeper_pid, signal.SIGKILL)
            check(box, earlier)
        sweep()
        prune(Store(str(store)), older_than_s=0)
        return log.read_text()

    def check(box, earlier):
        for path, (mode, detail) in contents(work).items():
            assert mode[0] == "d" or detail in (b"old\n", b"new\n"), path
        try:
            holder = box if box.run("true").ok else None
        except SandboxGone:
            holder = None
        if not holder:
            box.close()
            until(lambda: sweep() >= 0 and Snapshot.list() and not list((store / "boxes").iterdir()))
            holder = next((snapshot for snapshot in Snapshot.list() if snapshot.id == box.id), None)
        if action == "apply":
            assert not holder or holder.apply() is not None
            assert {path: detail for path, (_, detail) in contents(work).items()} == {"a": b"new\n", "d": b"new\n"}
            return
        assert kinds_of(holder.changes(), work) in (LATER, EARLIER if action == "restore" else LATER)
        for snapshot in Snapshot.list():
            if snapshot.id != box.id:
                assert kinds_of(snapshot.changes(), work) == (EARLIER if snapshot == earlier else LATER)

    counts = Counter(re.findall(r"(?m)^\d+ +(\w+)\(", attempt("-e", f"trace={calls}")))
    assert counts.total() >= 3
    for name, nth in itertools.chain(*(zip(itertools.repeat(name), range(1, n + 1)) for name, n in counts.items())):
        onwards = "+" * (fault == "full disk")
        attempt("-e", f"trace={name}", "-e", f"inject={name}:{blow}:when={nth}{onwards}")
