"""`governor batch`: what it prints, what it refuses, and how it resumes."""

import contextlib
import json
import os
import pty
import re
import resource
import shlex
import signal
import subprocess

import pytest
from support.host import CHECKOUT
from support.programs import misbehave, sh, survivors
from support.waiting import until

UNISOLATED = ("--profile", "default")  # For jobs that reach into the test's own folder.
SMALL = (*UNISOLATED, "--memory", "64M", "--jobs", 2)


def test_the_example_is_graded_under_the_strict_profile(batch):
    batch.jobs = CHECKOUT / "examples/jobs.jsonl"
    done = batch.run("--profile", "strict", "--retries", 0)
    assert done.returncode == 0, done.stderr
    results = batch.results()
    assert {job_id: record["outcome"] for job_id, record in results.items()} == {
        "adds": "exited",
        "wrong": "exited",
        "hog": "memory",
        "loop": "cpu_time",
        "hang": "wall_time",
        6: "exited",
        7: None,
    }
    assert (results["adds"]["stdout"], results[6]["stdout"], results[6]["agent"]) == (
        "5\n",
        "hello, world\n",
        "greeter",
    )
    assert "AssertionError" in results["wrong"]["stderr"]
    for row in (r"exited 0 +2 +28.6%", r"exited non-zero +1 ", r"memory +1 ", r"could not start +1 ", r"p50 +p90 +p99"):
        assert re.search(row, done.stdout), done.stdout


def test_flags_are_defaults_that_a_job_may_change_and_jobs_may_be_piped_in(batch):
    argv = sh("echo $A $B $(ulimit -n)")
    own = {"env": {"B": "own"}, "agent": "own", "policy": {"nofile": 50}}
    batch.jobs = "-"
    lines = json.dumps({"id": 1, "argv": argv}) + "\n" + json.dumps({"id": 2, "argv": argv} | own)
    batch.run("--env", "A=a", "--env", "B=b", "--agent", "all", "--open-files", 40, input=lines, check=True)
    found = {job_id: (record["stdout"], record["agent"]) for job_id, record in batch.results().items()}
    assert found == {1: ("a b 40\n", "all"), 2: ("a own 50\n", "own")}


def test_a_terminal_gets_a_progress_bar(batch):
    batch.write({"id": n, "argv": ["true"]} for n in range(3))
    ours, theirs = pty.openpty()
    batch.start(stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while b"3 ok" not in shown:
            shown += terminal.read(4096)
    assert b"0/3" in shown and b"3/3" in shown


def test_nothing_runs_or_is_written_if_any_line_is_bad(batch, tmp_path):
    batch.write([{"id": 1, "argv": ["touch", str(tmp_path / "ran")]}, {"id": 2}, {"id": 1, "argv": ["true"]}])
    done = batch.run()
    assert (done.returncode, re.findall(r"jsonl, line (\d)", done.stderr)) == (1, ["2", "3"])
    assert not (tmp_path / "ran").exists() and not batch.out.exists()


def test_the_job_file_is_never_taken_for_the_results(batch):
    batch.write([{"id": 1, "argv": ["true"]}])
    before = batch.jobs.read_bytes()
    batch.out.hardlink_to(batch.jobs)
    done = batch.run()
    assert (done.returncode, batch.jobs.read_bytes()) == (1, before)
    assert "is the job file" in done.stderr


def start_and_hold(batch, tmp_path):
    """A driver that has finished jobs 0 to 3, and stays in 4 and 5 of 10 until the gate is made."""
    gate, log = tmp_path / "gate", tmp_path / "log"
    hold = f"[ -e {gate} ] || {{ touch {tmp_path}/holding-$N; exec {shlex.join(misbehave('sleep 200'))}; }}"
    lines = [f"echo $N >> {log}"] * 4 + [f"{hold}; echo $N >> {log}"] * 6
    batch.write({"id": n, "argv": sh(line), "env": {"N": n}} for n, line in enumerate(lines))
    # A shell starts its background jobs, such as a test suite, with SIGINT ignored.
    driver = batch.start(*SMALL, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    until(lambda: len(list(tmp_path.glob("holding-*"))) == 2)
    return driver, gate, log


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_the_same_command_finishes_a_batch_that_was_stopped(batch, tmp_path, scratch, stop):
    driver, gate, log = start_and_hold(batch, tmp_path)
    os.killpg(driver.pid, stop)
    _, stderr = driver.communicate()
    if stop == signal.SIGKILL:
        until(lambda: not survivors())
        assert len(os.listdir(scratch)) == 2
    else:
        assert (driver.returncode, survivors(), os.listdir(scratch)) == (128 + stop, [], [])
        assert "4 of 10 jobs done" in stderr and "Traceback" not in stderr
    assert set(batch.results()) == {0, 1, 2, 3}
    before = batch.out.read_bytes()
    gate.touch()
    assert json.loads(batch.run(*SMALL, "--json", check=True).stdout)["ok"] == 10
    assert batch.out.read_bytes().startswith(before)
    assert sorted(batch.results()) == sorted(map(int, log.read_text().split())) == list(range(10))
    assert os.listdir(scratch) == []


@pytest.mark.parametrize("line", ["rm $OUT", "echo notes > $OUT.new; mv $OUT.new $OUT", "rm -r $(dirname $OUT)"])
@pytest.mark.parametrize("culprit", [2, 4])
def test_results_are_kept_when_their_file_is_taken_away(batch, tmp_path, line, culprit):
    batch.out = tmp_path / "folder/results.jsonl"
    batch.out.parent.mkdir()
    batch.write(
        {"id": n, "argv": sh(line if n == culprit else "true"), "env": {"OUT": str(batch.out)}} for n in range(5)
    )
    done = batch.run(*UNISOLATED, "--jobs", 1)
    assert done.returncode == 1 and "deleted or replaced" in done.stderr
    assert not batch.out.exists() or batch.out.read_text() == "notes\n"
    batch.out.parent.mkdir(exist_ok=True)
    os.rename(re.search(r"kept in (\S+)\. ", done.stderr)[1], batch.out)
    assert set(batch.results()) == set(range(culprit + 1))
    assert json.loads(batch.run(*UNISOLATED, "--jobs", 1, "--json", check=True).stdout)["ok"] == batch.stored() == 5


def test_results_that_were_emptied_in_place_are_not_called_done(batch):
    batch.write({"id": n, "argv": sh(f": > {batch.out}" if n == 2 else "true")} for n in range(4))
    done = batch.run(*UNISOLATED, "--jobs", 1)
    assert done.returncode == 1 and "short while the batch ran" in done.stderr
    batch.run(check=True)
    assert set(batch.results()) == {0, 1, 2, 3}


def test_quiet_drops_a_batchs_warnings(batch):
    batch.write([{"id": 1, "argv": ["true"]}])
    assert batch.run("--memory", "1000T", "--memory-reserved", "none", "--quiet", check=True).stderr == ""
    batch.out.unlink()
    assert "one at a time" in batch.run("--memory", "1000T", "--memory-reserved", "none", check=True).stderr


def test_a_second_driver_is_refused_the_file_and_leaves_the_firsts_folders(batch, tmp_path, scratch):
    _, gate, _ = start_and_hold(batch, tmp_path)
    gate.touch()
    second = batch.run()
    assert (second.returncode, batch.stored()) == (1, 4)
    assert "Another batch is writing" in second.stderr
    batch.out = tmp_path / "other.jsonl"
    batch.run(*SMALL, check=True)
    assert (batch.stored(), len(os.listdir(scratch))) == (10, 2)


@pytest.mark.parametrize("full", ["results", "scratch"])
def test_the_same_command_finishes_after_a_full_disk(batch, tmp_path, scratch, full):
    disk = scratch if full == "scratch" else tmp_path / "disk"
    disk.mkdir(exist_ok=True)
    final, batch.out = batch.out, (disk if full == "results" else tmp_path) / "first.jsonl"
    # Job 3 finds the disk full: with its result, or as it writes.
    line = "head -c $((N == 3 ? 300000 : 10)) /dev/zero | tr '\\0' a"
    if full == "scratch":
        line = f"if [ $N = 3 ] && mkdir {tmp_path}/once; then head -c 300000 /dev/zero > {disk}/filler; fi && echo > f"
    batch.write({"id": n, "argv": sh(line), "env": {"N": n}} for n in range(6))
    command = shlex.join(batch.argv(*UNISOLATED, "--jobs", 1))
    script = f"""
        mount -t tmpfs -o size=256k tmpfs {disk} || exit
        {command} >/dev/null; echo $? $(wc -l < {batch.out})
        mount -o remount,size=4m {disk}
        {command} >/dev/null; echo $?; cp {batch.out} {final}
    """
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    assert done.stdout == "1 3\n0\n", done.stderr
    assert "No space left" in done.stderr and str(disk) in done.stderr
    batch.out = final
    assert {job_id: record["ok"] for job_id, record in batch.results().items()} == dict.fromkeys(range(6), True)


def test_too_few_descriptors_slow_the_batch_and_fail_no_job(batch):
    batch.write({"id": n, "argv": ["sleep", "0.2"]} for n in range(40))
    flags = (*UNISOLATED, "--jobs", 40, "--memory", "16M", "--json")
    done = batch.run(*flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 128)))
    assert json.loads(done.stdout)["ok"] == 40
    assert "ulimit -n" in done.stderr
