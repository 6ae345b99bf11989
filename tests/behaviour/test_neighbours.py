"""Whose fault it was, when several commands share a sandbox, or a command's caller is the cause."""

import signal

import psutil
import pytest
from support.callers import GOVERNOR, call, script
from support.command import live_runs
from support.policies import strict
from support.programs import MIB, misbehave, sh
from support.sandboxes import line
from support.waiting import until

PORTABLE = pytest.mark.backends("portable")


def roomy(*writable):
    return strict(*writable).replace(nproc=2000, cpu_cores=None, cpu_seconds=None, fsize_bytes=None)


@PORTABLE
@pytest.mark.parametrize(("calls", "each"), [(200, 1), (1, 1000)])
def test_a_hog_is_caught_beside_many_sleepers(open_box, calls, each):
    box = open_box(roomy(), memory_bytes=256 * MIB)
    for _ in range(calls):
        assert box.run(f"for i in $(seq {each}); do {line('sleep 200')} & done").ok
    assert box.run(misbehave("hog 20")).ok
    assert box.run(misbehave("hog 700 sleep 0.3")).outcome == "memory"
    assert box.run("pgrep -c misbehave").stdout == b"%d\n" % (calls * each)


@pytest.mark.verdict
def test_the_command_that_holds_the_most_gives_way(open_box, backend):
    box = open_box(roomy(), memory_bytes=200 * MIB)
    workers = box.start(misbehave("children 18 hog 10 say up sleep 200"))
    assert [workers.stdout.readline() for _ in range(18)] == [b"up\n"] * 18
    small = box.run(misbehave("hog 25 sleep 1"))
    assert workers.wait(60).outcome == "memory"
    if backend == "portable":
        assert small.ok
    else:  # The kernel takes the largest process.
        assert (small.outcome, small.retryable) == ("crowded_out", True) and "another command" in small.message
        assert box.run(misbehave("hog 25")).ok


@pytest.mark.slow_in_guest
def test_only_the_command_that_fills_the_memory_with_files_is_killed(open_box, backend):
    box = open_box(roomy(), memory_bytes=64 * MIB, tmp_bytes=48 * MIB)
    sleepers = [box.start(misbehave("hog 1 say up sleep 200")) for _ in range(5)]
    assert [one.stdout.readline() for one in sleepers] == [b"up\n"] * 5
    assert box.run(misbehave("files /tmp 40 1024 files /dev/shm 40 1024 sleep 30")).outcome == "memory"
    if backend != "portable":  # As the manual says, the kernel's ceiling leaves no room even for `rm`.
        box.update(memory_bytes=72 * MIB)
    assert box.run("rm /tmp/* /dev/shm/*; sleep 0.3").ok
    assert [one.poll() for one in sleepers] == [None] * 5


@PORTABLE
def test_a_command_that_fails_while_another_fills_tmp_has_only_exited(open_box):
    box = open_box(roomy(), tmp_bytes=4 * MIB)
    bystander = box.start(sh("head -c 9000 /dev/zero; read word; head -c 9000 /dev/zero; exit 1"), stdin=-1)
    assert box.run("cat /dev/zero >/tmp/big").outcome == "disk"
    result = bystander.communicate()
    assert (result.outcome, result.hits) == ("exited", ()) and "/tmp is full" in result.message


@PORTABLE
def test_a_neighbours_full_file_is_only_a_hint(start, run, on_disk):
    small_files = "head -c 600K /dev/zero >a; head -c 600K /dev/zero >b; read word; exit 1"
    bystander = start(sh(small_files), fsize_bytes=MIB, cwd=on_disk)
    assert run(sh("trap '' XFSZ; head -c 2M /dev/zero >big"), fsize_bytes=MIB, cwd=on_disk).outcome == "file_size"
    result = bystander.communicate()
    assert (result.outcome, result.hits) == ("exited", ()) and "big is at the largest file size" in result.message


@PORTABLE
def test_the_writes_of_short_lived_orphans_count(open_box, on_disk):
    box = open_box(roomy(on_disk), write_bytes="20M")
    assert box.run("for i in $(seq 10); do (head -c 1M /dev/zero >f$i &); done").ok
    assert box.run("for i in $(seq 200); do (head -c 1M /dev/zero >f$i &); done").outcome == "disk"


@pytest.mark.slow_in_guest
@pytest.mark.parametrize("stops", [True, False])
def test_a_timeout_on_output_that_a_stopped_caller_left_unread_is_retryable(backend, spawn, stops):
    code = f"""
        stop = lambda *_: os.kill(os.getpid(), signal.SIGSTOP if {stops} and not seen else 0) or seen.append(1)
        seen = []
        result = run_sandboxed(misbehave("flood 4 sleep 60"), SandboxPolicy(wall_seconds=3), on_output=stop)
        print(result.outcome.value, result.retryable, "unread" in result.message)
    """
    caller = spawn(script(code), backend)
    if stops:
        until(lambda: psutil.Process(caller.pid).status() == psutil.STATUS_STOPPED, 120)
        until(lambda: not live_runs(), 60)
        caller.send_signal(signal.SIGCONT)
    assert caller.stdout.read().split() == ["wall_time", str(stops), str(stops)]


@PORTABLE
def test_a_command_that_waits_for_a_paused_sandbox_is_seen(open_box, spawn):
    box = open_box()
    box.pause()
    assert "waiting" not in call([*GOVERNOR, "ps"]).stdout
    waiter = spawn(["sh", "-c", '"$@" 2>&1', "sh", *GOVERNOR, "exec", box.id, "--timeout", "1", "--", "echo", "ran"])
    assert "paused" in waiter.stdout.readline()
    assert "waiting" in call([*GOVERNOR, "ps"]).stdout
    box.resume()
    assert waiter.stdout.read() == "ran\n"
