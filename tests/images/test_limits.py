"""Limits, verdicts and the operator's commands hold for every user of an image, on every backend."""

import os
import signal

import psutil
import pytest
from support import callers
from support.command import live_runs
from support.images import on_image
from support.insides import sweep
from support.programs import MIB
from support.sandboxes import said
from support.waiting import until

from governor import Pool, Sandbox

pytestmark = [pytest.mark.many_ids]


def test_each_limit_gives_its_verdict_for_another_user(open_image, backend):
    box = open_image(backend=backend, memory_bytes=64 * MIB, nproc=24)

    def outcome(script, **limits):
        return box.run(["misbehave", *script.split()], user="app", cwd="~", **limits).outcome

    assert outcome("hog 8 files . 1 1024") == "exited"
    assert outcome("hog 128 sleep 30") == "memory"
    assert outcome("spin 30", cpu_seconds=1) == "cpu_time"
    assert outcome("files . 8 1024 sleep 30", write_bytes=4 * MIB) == "disk"
    assert outcome("sleep 30", timeout=0.3) == "wall_time"
    assert any(hit.limit == "pids" for hit in box.run(["misbehave", "storm", "40", "sleep", "1"], user="app").hits)
    box.restore(box.snapshot())
    assert said(box, "whoami", user="app") == "app"


@pytest.mark.root
def test_a_root_that_is_a_binds_owner_is_limited_too(open_image, backend, work):
    os.chown(work, 4321, 4321)
    box = open_image(backend=backend, memory_bytes=48 * MIB, bind_rw=[work])
    assert [box.run("misbehave hog 96 sleep 30", user=user).outcome for user in (None, "app")] == ["memory"] * 2
    assert said(box, "id -u; touch made") == "0" and (work / "made").stat().st_uid == 4321


@pytest.mark.slow_in_guest
def test_another_users_command_is_held_listed_and_killed(make_image, backend):
    policy = on_image(make_image(), memory_bytes=128 * MIB, memory_reserved_bytes=16 * MIB)
    with Pool(f"images{os.getpid()}", memory_bytes=176 * MIB) as pool:
        first, second = (Sandbox(policy, pool=pool, backend=backend) for _ in range(2))
        with first, second:
            assert first.start("misbehave hog 100 say full sleep 200", user="app").stdout.readline() == b"full\n"
            held = second.start("misbehave " + "hog 20 sleep 0.2 " * 5 + "sleep 200", user="other")
            until(lambda: any(run["state"] == "held" for run in live_runs()))
            assert held.run_id[:8] in callers.call([*callers.GOVERNOR, "ps", "--json"]).stdout
            callers.words([*callers.GOVERNOR, "kill", held.run_id])
            assert held.wait().outcome == "cancelled"


@pytest.mark.slow_in_guest
def test_after_a_crash_the_sweep_leaves_no_process_and_no_file(open_image, backend, work, store):
    box = open_image(backend=backend, bind_rw=[work])
    box.run("chmod 777 .")
    server = box.start("mkdir -m 700 own ~/own; touch own/a ~/own/a; echo up; exec sleep 200", user="app")
    assert server.stdout.readline() == b"up\n"
    process = psutil.Process(server.pid)
    next(parent for parent in process.parents() if parent.name() == "governor-keeper").send_signal(signal.SIGKILL)
    assert server.wait().outcome == "lost"
    until(lambda: sweep() is not None and not list((store / "boxes").iterdir()))
    assert not process.is_running() and (work / "own/a").stat().st_uid == os.geteuid()
