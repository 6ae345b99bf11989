"""In a lasting sandbox, a limit ends the command that is to blame and nothing else."""

import os
import select
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from support.command import status_of
from support.policies import hit_names, strict
from support.programs import MIB, misbehave, sh, survivors
from support.sandboxes import SERVER, answers, holding, is_alive, line
from support.waiting import until

from governor import Outcome, SandboxPolicyError

pytestmark = pytest.mark.slow_in_guest


@pytest.mark.verdict
def test_each_offender_gets_its_verdict_and_the_server_lives_on(open_box, roomy_layer):
    box = open_box(roomy_layer, memory_bytes=48 * MIB, nproc=24)
    assert box.run(SERVER).ok
    for script, limits, hit, control in (
        ("hog 96 sleep 60", {}, ("memory", "sandbox"), "hog 8"),
        ("bomb", {}, ("pids", "sandbox"), "children 8"),
        ("spin 60", {"cpu_seconds": 1}, ("cpu_time", "agent"), "spin 0.1"),
        ("sleep 60", {"timeout": 0.3}, ("wall_time", "agent"), None),
    ):
        result = box.run(misbehave(script), **limits)
        assert (result.outcome, result.retryable, hit_names(result)) == (hit[0], False, {hit}), result.message
        assert result.sandbox == box.id and not survivors()
        assert answers(box)
        assert control is None or box.run(misbehave(control), **limits).ok


# name: (command, limits, outcome)
VERDICTS = {
    "hog": (misbehave("hog 48 sleep 60"), {"memory_bytes": 24 * MIB}, "memory"),
    "children": (misbehave("children 8 hog 8 sleep 60"), {"memory_bytes": 24 * MIB}, "memory"),
    "hidden kill": (sh("{hog}; true", hog="hog 48 sleep 60"), {"memory_bytes": 24 * MIB}, "memory"),
    "shared pages": (misbehave("hog 12 children 8 sleep 0.3"), {"memory_bytes": 24 * MIB}, "exited"),
    "exit 137": (sh("exit 137"), {"memory_bytes": 24 * MIB}, "exited"),
    "sigkill": (sh("kill -9 $$"), {"memory_bytes": 24 * MIB}, "signaled"),
    "processes": (misbehave("storm 8 sleep 60"), {"nproc": 8}, "pids"),
    "threads": (misbehave("threads 8 sleep 60"), {"nproc": 8}, "pids"),
    "just enough tasks": (misbehave("threads 7 sleep 0.3"), {"nproc": 8}, "exited"),
    "many short spins": (misbehave("chain 40 spin 0.1"), {"cpu_seconds": 1}, "cpu_time"),
    "deaf sleeper": (misbehave("ignore 15 sleep 60"), {"wall_seconds": 0.3, "grace_seconds": 0.1}, "wall_time"),
    "big file": (misbehave("files . 1 2048"), {"fsize_bytes": MIB}, "file_size"),
    "big file, signal ignored": (misbehave("ignore 25 files . 1 2048"), {"fsize_bytes": MIB}, "file_size"),
    "small file": (misbehave("files . 1 512"), {"fsize_bytes": MIB}, "exited"),
    "writer": (misbehave("files . 8 1024 sleep 60"), {"write_bytes": 4 * MIB}, "disk"),
    "quick writer": (misbehave("files . 8 1024"), {"write_bytes": 4 * MIB}, "disk"),
    "orphaned writer": (sh("{orphan} | cat", orphan="daemon files . 8 1024 sleep 60"), {"write_bytes": MIB}, "disk"),
}


@pytest.mark.verdict
def test_a_commands_own_limit_gives_the_verdict_of_a_one_off_run(open_box, roomy_layer):
    box = open_box(roomy_layer)
    for name, (command, limits, outcome) in VERDICTS.items():
        result = box.run(command, **limits)
        is_limit = outcome not in ("exited", "signaled")
        assert (result.outcome, hit_names(result)) == (outcome, {(outcome, "agent")} if is_limit else set()), name
        assert not survivors(), name


def test_a_command_cannot_raise_a_ceiling_or_an_rlimit(open_box):
    box = open_box(memory_bytes=64 * MIB, nofile=300, wall_seconds=0.001)
    for limits in ({"memory_bytes": 65 * MIB}, {"memory_bytes": None}, {"nofile": 301}):
        with pytest.raises(SandboxPolicyError, match="above its sandbox's"):
            box.run("true", **limits)
    assert box.run("sleep 0.1; ulimit -n", nofile=40, wall_seconds=None).stdout == b"40\n"
    assert box.run("ulimit -n", timeout=60).stdout == b"300\n"


@pytest.mark.verdict
def test_a_parallel_build_is_ended_and_not_the_larger_server(open_box, roomy_layer):
    box = open_box(roomy_layer, memory_bytes=96 * MIB)
    server = box.run(holding(24)).stdout
    assert box.run(misbehave("children 4 hog 8 sleep 0.3")).ok
    build = box.run(misbehave("children 12 hog 8 sleep 60"))
    assert (build.outcome, hit_names(build)) == (Outcome.MEMORY, {("memory", "sandbox")})
    assert "Other commands' processes hold" in build.message and "96 MiB" in build.message
    assert is_alive(box, server)


@pytest.mark.verdict
def test_of_sixteen_commands_at_once_only_the_hog_fails(open_box, roomy_layer):
    box = open_box(roomy_layer, memory_bytes=96 * MIB)
    box.run("mkfifo gate")
    waiters = [f"exec 3<>gate; echo {n}; echo >>waiting; read -r <&3; echo {n} >&2" for n in range(15)]
    box.write("waiting", b"")
    with ThreadPoolExecutor(15) as threads:
        results = threads.map(box.run, waiters)
        until(lambda: len(box.read("waiting")) == 15, 80)
        assert box.run(misbehave("hog 200 sleep 60")).outcome is Outcome.MEMORY
        box.run("cat waiting >gate")
        seen = [(result.ok, result.stdout, result.stderr) for result in results]
    assert seen == [(True, b"%d\n" % n, b"%d\n" % n) for n in range(15)]


@pytest.mark.verdict
def test_a_background_process_that_outgrows_the_ceiling_is_named_in_the_next_result(open_box, roomy_layer):
    box = open_box(roomy_layer, memory_bytes=48 * MIB)
    box.run(SERVER)
    assert box.run(f": leak; mkfifo go; {line('read hog 96 sleep 200')} 0<>go &").ok
    until(survivors)  # Before its exec, the hog would look as if it had gone.
    assert "background" not in box.run("true").message
    messages = [box.run("echo >go").message]
    until(lambda: not survivors())
    messages += [box.run("true").message for _ in range(2)]
    (told,) = (message for message in messages if "background" in message)
    assert "`: leak; " in told and "out of memory (limit 48 MiB)" in told and told is not messages[-1]
    assert answers(box)


@pytest.mark.slow_in_guest
@pytest.mark.backends("cgroup")
def test_that_holds_when_the_keeper_finds_the_process_gone_before_the_kernel_tells_why(open_box):
    """Which comes first is a matter of chance, so it is tried several times."""
    box = open_box(memory_bytes=48 * MIB)
    box.run("mkfifo go")
    for _ in range(8):
        box.run(f"{line('say up read hog 96 sleep 200')} 0<>go >up & until test -s up; do :; done; rm up")
        message = box.run("echo >go").message
        until(lambda: not survivors())
        assert "background" in message + box.run("true").message


@pytest.mark.backends("portable")
def test_a_handle_whose_result_may_go_unread_takes_no_such_note(open_box):
    box = open_box(strict(), memory_bytes=48 * MIB)
    assert box.run(f"mkfifo go; {line('read hog 96 sleep 200')} 0<>go &").ok
    until(survivors)
    with box.start("echo >go; read word", stdin=-1) as handle:
        until(lambda: not survivors())
        handle.stdin.close()
        assert "background" not in handle.wait().message
    assert "background" in box.run("true").message


def test_a_background_process_is_held_to_its_commands_write_budget_but_not_to_its_time(open_box, roomy_layer):
    box = open_box(roomy_layer, write_bytes=4 * MIB)
    spinner = box.run(f"{line('spin 2.3 files . 1 1 sleep 200')} & echo $!", cpu_seconds=1, timeout=1.5).stdout
    box.run(f"mkfifo go; {line('read files . 8 1024 sleep 200')} <go &")
    until(lambda: "wrote too much to disk (limit 4 MiB)" in box.run(": 1<>go; sleep 0.1").message)
    until(lambda: box.usage().cpu_s > 2.2)
    assert is_alive(box, spinner)


@pytest.mark.verdict
@pytest.mark.parametrize(
    "command",
    # With the server, the first comes to exactly 16 tasks once its shell has gone, and no fork of its is refused.
    [f"exec {line('storm 14 sleep 200')} >started & read -r count <started", f"exec {line('daemon bomb')}"],
    ids=["every-task", "bomb"],
)
def test_background_jobs_that_take_every_task_are_ended(open_box, roomy_layer, command):
    box = open_box(roomy_layer, nproc=17)
    box.run(f"mkfifo started; {SERVER}")
    messages = [box.run(command).message]
    box.update(nproc=16)
    until(lambda: messages.append(box.run(["true"]).message) or "too many processes" in "".join(messages))
    assert "(limit 1" in "".join(messages)
    until(lambda: not survivors())
    assert answers(box)


def test_a_full_tmp_is_named_and_can_be_cleared(open_box):
    box = open_box(strict(), tmp_bytes=2 * MIB)
    assert "/tmp" not in box.run("false").message
    filler = box.run(misbehave("files /tmp 64 64"))
    assert filler.outcome is Outcome.DISK and "/tmp is full" in filler.message
    later = box.run("false")
    assert later.outcome is Outcome.EXITED and "/tmp is full" in later.message
    assert box.run("find /tmp -maxdepth 1 -type f -delete").ok and box.run(misbehave("files /tmp 8 64")).ok


def test_a_command_that_wrote_nothing_is_not_blamed_for_a_full_tmp(open_box):
    box = open_box(strict(), tmp_bytes=2 * MIB)
    bystander = box.start("until [ -e /dev/shm/done ]; do sleep 0.05; done; exit 3")
    assert box.run(misbehave("files /tmp 64 64")).outcome is Outcome.DISK
    box.write("/dev/shm/done", b"")
    result = bystander.wait()
    assert result.outcome is Outcome.EXITED and "/tmp is full" in result.message
    assert box.run("find /tmp -maxdepth 1 -type f -delete").ok
    box.write("/tmp/large", bytes(2 * MIB))
    assert box.run("false").outcome is Outcome.EXITED


@pytest.mark.verdict
def test_a_small_command_runs_when_files_hold_all_the_memory(open_box):
    box = open_box(strict(), memory_bytes=32 * MIB, tmp_bytes=64 * MIB)
    if box.cgroup:  # The kernel lets no file past the ceiling.
        with pytest.raises(OSError, match="memory"):
            box.write("/tmp/large", bytes(40 * MIB))
    else:
        box.write("/tmp/large", bytes(40 * MIB))
        assert box.run(misbehave("hog 30 sleep 60")).outcome is Outcome.MEMORY
    assert box.run("sleep 0.6; rm /tmp/large").ok


@pytest.mark.verdict
@pytest.mark.parametrize("mebibytes", [1, 5])
def test_a_command_with_little_memory_costs_the_sandbox_no_helper(open_box, mebibytes):
    box = open_box()
    assert box.run(misbehave("hog 16 sleep 60"), memory_bytes=mebibytes * MIB).outcome is Outcome.MEMORY
    assert box.run(misbehave("hog 16")).ok


def test_what_a_quick_command_hides_is_still_held_by_the_ceiling(open_box):
    box = open_box(strict(), memory_bytes=48 * MIB)
    for mebibytes, is_killed in ((96, True), (8, False)):
        assert all(box.run(["true"]).ok for _ in range(3))
        script = line(f"sleep 0.3 hog {mebibytes} sleep 1")
        box.run(f"rm -f /tmp/status; (ulimit -Sx 5; setsid -f sh -c '\"$@\"; echo $? >/tmp/status' sh {script})")
        assert box.run(["true"]).ok
        until(lambda: not survivors())
        assert (box.run(["cat", "/tmp/status"]).stdout != b"0\n") is is_killed


def test_a_file_can_be_written_far_down(open_box):
    box = open_box(strict())
    box.write(path := "d/" * 1500 + "file", b"deep")
    assert box.read(path) == b"deep" and box.run("true").ok
    box.close()
    assert not os.path.exists(box.workdir)


def test_a_command_that_waits_for_a_task_starts_when_the_ceiling_is_lifted(open_box):
    box = open_box(nproc=2)
    with ThreadPoolExecutor() as threads:
        holders = [threads.submit(box.run, ["sleep", "60"]) for _ in range(2)]
        until(lambda: box.usage().tasks_peak == 2)
        third = threads.submit(box.run, ["true"])
        assert not wait([third], timeout=0.5).done
        box.update(nproc=None)
        try:
            assert third.result().ok and not any(holder.done() for holder in holders)
        finally:
            box.close()


@pytest.mark.backends("portable")
def test_a_command_that_waits_for_a_task_does_not_start_during_a_pause(open_box):
    box = open_box(nproc=2)
    with ThreadPoolExecutor() as threads, box:
        for _ in range(2):
            threads.submit(box.run, ["sleep", "60"])
        until(lambda: box.usage().tasks_peak == 2)
        third = threads.submit(box.run, ["true"])
        assert not wait([third], timeout=0.3).done
        box.pause()
        box.update(nproc=None)
        assert not wait([third], timeout=0.5).done
        box.resume()
        assert third.result().ok


@pytest.mark.backends("systemd")
@pytest.mark.ordinary_user  # Root can write to the freezer's file whatever its mode.
def test_a_command_that_starts_during_a_pause_that_fails_still_runs_out_of_time(open_box):
    box = open_box()
    helpers_freezer = Path(box.cgroup, "anchor/cgroup.freeze")
    agents_freezer = Path(box.cgroup, "agent/cgroup.freeze")
    with ThreadPoolExecutor() as threads, box:
        # With the spawner frozen, the command is still being started when the pause begins.
        helpers_freezer.write_text("1")
        agents_freezer.chmod(0o444)
        try:
            command = threads.submit(box.run, ["sleep", "200"], timeout=1)
            until(lambda: any(path.is_dir() for path in agents_freezer.parent.iterdir()))
            pause = threads.submit(box.pause)
            until(lambda: status_of(box.id)["state"] == "paused")
            helpers_freezer.write_text("0")
            assert isinstance(pause.exception(60), PermissionError)
        finally:
            helpers_freezer.write_text("0")
            agents_freezer.chmod(0o644)
        assert command.result(30).outcome is Outcome.WALL_TIME


def test_what_is_written_to_a_tmpfs_is_the_sandboxs_memory(open_box):
    box = open_box(strict(), memory_bytes=48 * MIB)
    assert box.run(misbehave("hog 30 sleep 0.3")).ok
    box.write("/tmp/large", bytes(20 * MIB))
    result = box.run(misbehave("hog 30 sleep 60"))
    assert result.outcome is Outcome.MEMORY and "Files in /tmp" in result.message


def test_without_memory_in_kill_on_only_the_largest_process_goes(open_box):
    result = open_box(memory_bytes=48 * MIB, kill_on=()).run(f"{line('hog 96 sleep 60')}; echo survived")
    assert (result.ok, result.stdout, hit_names(result)) == (True, b"survived\n", {("memory", "sandbox")})


@pytest.mark.verdict
def test_ceilings_change_live_for_commands_that_are_running(open_box):
    box = open_box(memory_bytes=32 * MIB)
    early = box.start(misbehave("read hog 48 say up sleep 60"), stdin=-1)
    box.update(memory_bytes=96 * MIB)
    early.stdin.close()
    assert early.stdout.readline() == b"up\n"
    box.update(memory_bytes=24 * MIB)
    result = early.wait(60)
    assert result.outcome is Outcome.MEMORY and "24 MiB" in result.message
    assert box.run(misbehave("hog 4")).ok


def test_one_command_is_paused_changed_and_ended_alone(open_box):
    box = open_box()
    box.run(SERVER)
    with box.start(misbehave("read say woke hog 32 sleep 60"), stdin=-1) as command:
        command.pause()
        command.stdin.close()
        assert answers(box) and not select.select([command.stdout], [], [], 0)[0]
        command.update(memory_bytes=16 * MIB)
        command.resume()
        result = command.communicate(timeout=60)
    assert (result.outcome, result.stdout, hit_names(result)) == ("memory", b"woke\n", {("memory", "agent")})
    with box.start(f"setsid {line('sleep 200')} & {line('say up sleep 200')}") as command:
        command.stdout.readline()
        command.kill()
        assert (command.wait().outcome, command.wait().exit_code) == (Outcome.CANCELLED, -signal.SIGKILL)
    assert not survivors() and answers(box)
