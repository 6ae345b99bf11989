"""`run_batch` on this host."""

import base64
import itertools
import json
import os
import shlex
import socket
import subprocess
import sys

import pytest
from support.programs import FIXTURES, MIB, misbehave, sh, survivors
from support.waiting import until

from governor import (
    SANDBOX_DEFAULT,
    SANDBOX_STRICT,
    SANDBOX_WORKSPACE,
    Pool,
    SandboxNotAvailable,
    SandboxPolicyError,
    run_batch,
    run_sandboxed,
)
from governor.batch.summary import Summary

LANDLOCKED = SANDBOX_STRICT.replace(use_bubblewrap=False, use_landlock=True)
EACH_ISOLATION = [SANDBOX_DEFAULT, SANDBOX_STRICT, LANDLOCKED]


def by_id(jobs, policy=SANDBOX_DEFAULT, **options):
    return {record["id"]: record for record in run_batch(jobs, policy, **options)}


def test_each_job_gets_its_own_verdict(backend, scratch):
    jobs = [
        {"id": "passes", "argv": misbehave("hog 8 say hello")},
        {"id": "fails", "argv": misbehave("exit 3")},
        {"id": "hog", "argv": misbehave("hog 64 sleep 60"), "policy": {"memory_bytes": "32M"}},
        {"id": "hangs", "argv": misbehave("sleep 60"), "policy": {"wall_seconds": "300ms"}},
        {"id": "missing", "argv": ["no-such-program"]},
    ]
    results = by_id(jobs, SANDBOX_DEFAULT.replace(memory_bytes=128 * MIB), backend=backend, retries=0)
    assert {job_id: (record["outcome"], record["ok"]) for job_id, record in results.items()} == {
        "passes": ("exited", True),
        "fails": ("exited", False),
        "hog": ("memory", False),
        "hangs": ("wall_time", False),
        "missing": (None, False),
    }
    passes = results["passes"]
    assert (passes["stdout"], passes["backend"], passes["node"]) == ("hello\n", backend, socket.gethostname())
    assert "no-such-program" in results["missing"]["error"]
    assert set(results["missing"]) == {*passes, "error"}
    assert (os.listdir(scratch), survivors()) == ([], [])


@pytest.mark.parametrize("policy", EACH_ISOLATION, ids=["default", "strict", "landlock"])
def test_a_job_has_a_fresh_writable_folder_with_its_files(policy, scratch):
    files = {"grade": "#!/bin/sh\nls; cat data/in.txt - > out; echo $MARK >> out; cat out", "data/in.txt": "é\r\n"}
    jobs = [{"id": n, "argv": ["./grade"], "files": files, "stdin": "in\n", "env": {"MARK": n}} for n in range(3)]
    outputs = {job_id: record["stdout"] for job_id, record in by_id(jobs, policy).items()}
    assert outputs == {n: f"data\ngrade\né\r\nin\n{n}\n" for n in range(3)}
    assert os.listdir(scratch) == []


@pytest.mark.parametrize("policy", EACH_ISOLATION, ids=["default", "strict", "landlock"])
@pytest.mark.parametrize("has_cwd", [False, True])
def test_a_job_that_empties_its_tmpdir_harms_no_other(policy, has_cwd, tmp_path, scratch):
    wait = "until [ -e %s ]; do sleep 0.02; done"
    # It removes nothing outside the test's own folder, whatever TMPDIR turns out to be.
    wipe = f'case $TMPDIR in {scratch}*) rm -rf "$TMPDIR"/* ;; *) false ;; esac'
    keeps = f'echo kept > "$TMPDIR"/own; touch {tmp_path}/ready; {wait % (tmp_path / "wiped")}; cat "$TMPDIR"/own given'
    wipes = f"{wait % (tmp_path / 'ready')}; {wipe} && echo wiped; touch {tmp_path}/wiped"
    jobs = [
        {"id": "keeps", "argv": sh(keeps), "files": {"given": "too"}},
        {"id": "wipes", "argv": sh(wipes), "cwd": tmp_path if has_cwd else None},
    ]
    binds = [] if policy is SANDBOX_DEFAULT else [tmp_path]
    results = by_id(jobs, policy.replace(memory_bytes=64 * MIB, bind_rw=binds), parallel=2)
    assert (results["keeps"]["stdout"], results["wipes"]["stdout"]) == ("kept\ntoo", "wiped\n")
    assert os.listdir(scratch) == []


def test_a_tmpdir_that_is_given_and_a_limit_on_tmp_still_hold(tmp_path):
    assert by_id([{"id": 1, "argv": sh("echo $TMPDIR"), "env": {"TMPDIR": tmp_path}}])[1]["stdout"] == f"{tmp_path}\n"
    job = {"id": 1, "argv": sh("head -c 4000000 /dev/zero > $(mktemp)")}
    assert by_id([job], SANDBOX_STRICT.replace(tmp_bytes=MIB))[1]["outcome"] == "disk"
    assert by_id([job], SANDBOX_STRICT)[1]["ok"]


@pytest.mark.root
def test_a_job_that_acts_as_a_binds_owner_can_write_its_own_folders(tmp_path, scratch):
    (checkout := tmp_path / "checkout").mkdir()
    os.chown(checkout, 4321, 4321)
    job = {
        "id": 1,
        "argv": sh(f'echo more >> sub/file && touch new "$TMPDIR"/new {checkout}/new'),
        "files": {"sub/file": ""},
    }
    record = by_id([job], SANDBOX_WORKSPACE.replace(memory_bytes=64 * MIB).with_binds(rw=[checkout]))[1]
    assert record["ok"], record
    assert ((checkout / "new").stat().st_uid, os.listdir(scratch)) == (4321, [])


def test_jobs_start_in_a_workdir_that_exists_only_inside(tmp_path):
    (checkout := tmp_path / "checkout").mkdir()
    policy = SANDBOX_STRICT.replace(bind_rw=[checkout], bind_at={checkout: "/only-inside"}, workdir="/only-inside")
    assert by_id([{"id": 1, "argv": sh("touch new; pwd")}], policy)[1]["stdout"] == "/only-inside\n"
    assert (checkout / "new").exists()


def test_a_strict_job_sees_no_other_jobs_folder(scratch):
    (scratch / "neighbour").mkdir()
    job = {"id": 1, "argv": ["ls", scratch]}
    assert "neighbour" in by_id([job])[1]["stdout"]
    assert "neighbour" not in by_id([job], SANDBOX_STRICT)[1]["stdout"]


def test_a_jobs_own_cwd_is_used_and_kept(tmp_path):
    jobs = [{"id": 1, "argv": ["touch", "made"], "cwd": tmp_path}, {"id": 2, "argv": ["true"], "cwd": tmp_path / "no"}]
    results = by_id(jobs)
    assert (tmp_path / "made").exists()
    assert str(tmp_path / "no") in results[2]["error"]


def test_a_folder_is_removed_whatever_the_job_did_to_it(tmp_path, scratch):
    outside = tmp_path / "outside"
    outside.mkdir(mode=0o550)
    (kept := tmp_path / "kept").write_text("kept")
    nest = "import os\nfor _ in range(2500): os.mkdir('deep'); os.chdir('deep')"
    lines = [
        "mkdir -p a/b; touch a/b/c; chmod 0 a/b/c a/b a .. .",
        f"ln -s {outside} {kept} {tmp_path} .",
        f'd=$PWD; cd ..; rmdir "$d"; ln -s {tmp_path} "$d"',
        'rm -r "${PWD%/*}"',
        f'rmdir "$TMPDIR"; ln -s {tmp_path} "$TMPDIR"',
        'for n in $(seq 40); do echo > "$TMPDIR"/$n; done; head -c 2000000 /dev/zero > large',
    ]
    only_there = f"case $PWD in {scratch}/*/*) ;; *) exit 9 ;; esac; "
    lines.append(shlex.join([sys.executable, "-c", nest]))
    jobs = [{"id": n, "argv": sh(only_there + line)} for n, line in enumerate(lines)]
    # Root would get in anywhere, so the driver gives that up.
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    program = f"from governor import *; assert all(each['ok'] for each in list(run_batch({jobs!r}, SANDBOX_DEFAULT)))"
    subprocess.run([*as_user, sys.executable, "-c", program], check=True)
    assert os.listdir(scratch) == []
    assert (kept.read_text(), outside.stat().st_mode & 0o777) == ("kept", 0o550)


def test_output_that_is_not_utf8_survives(tmp_path):
    record = by_id([{"id": 1, "argv": ["cat"], "stdin": bytes(range(256))}])[1]
    assert base64.b64decode(record["stdout_base64"]) == bytes(range(256))
    assert "ABC" in record["stdout"]
    assert "stderr_base64" not in record


@pytest.mark.parametrize(
    ("unit", "is_text"), [(b"y\n", True), ("é".encode(), True), ("😀".encode(), True), (b"\0", False), (b"\xff", False)]
)
def test_a_flood_makes_a_line_of_a_few_times_the_limit_and_loses_no_kept_byte(tmp_path, unit, is_text):
    policy, flood = SANDBOX_DEFAULT.replace(output_bytes=1 << 16), unit * MIB
    record = by_id([{"id": 1, "argv": ["cat"], "stdin": flood}], policy, out=tmp_path / "out")[1]
    line = (tmp_path / "out").read_bytes()
    assert len(line) < (4.5 if is_text else 3) * policy.output_bytes and json.loads(line) == record
    kept = run_sandboxed(["cat"], policy, stdin=flood).stdout
    assert (record["stdout"] == kept.decode(errors="replace")) is is_text
    assert kept == (
        base64.b64decode(record["stdout_base64"]) if "stdout_base64" in record else record["stdout"].encode()
    )


@pytest.mark.parametrize(("retries", "outcome", "attempts"), [(0, "lost", 1), (1, "lost", 2), (5, "exited", 3)])
def test_a_retryable_run_is_retried_in_a_fresh_folder_and_only_so_often(tmp_path, retries, outcome, attempts):
    # The first two attempts kill their keeper, which is the shell's parent.
    log = tmp_path / "log"
    line = f"mkdir fresh && echo >> {log} && if [ $(wc -l < {log}) -le 2 ]; then kill -9 $PPID; sleep 60; fi"
    record = by_id([{"id": 1, "argv": sh(line)}], retries=retries)[1]
    assert (record["outcome"], record["attempts"], log.read_text()) == (outcome, attempts, "\n" * attempts)


def test_a_failure_of_the_jobs_own_is_not_retried():
    job = {"id": 1, "argv": misbehave("hog 64 sleep 60"), "policy": {"memory_bytes": "16M"}}
    assert by_id([job])[1]["attempts"] == 1


def test_jobs_stream_in_and_closing_kills_the_rest(scratch):
    numbers = itertools.count()
    jobs = ({"id": n, "argv": misbehave("exit 0" if n % 2 else "sleep 200")} for n in numbers)
    results = run_batch(jobs, SANDBOX_DEFAULT.replace(memory_bytes=64 * MIB), parallel=3)
    assert [next(results)["id"], next(results)["id"]] == [1, 3]
    assert next(numbers) == 4
    until(survivors)
    results.close()
    assert (survivors(), os.listdir(scratch)) == ([], [])


def test_a_program_may_end_without_reading_all_the_results(scratch):
    jobs = [{"id": 1, "argv": misbehave("sleep 200")}, {"id": 2, "argv": ["true"]}]
    program = (
        f"import governor; results = governor.run_batch({jobs!r}, governor.SANDBOX_OFF, parallel=2); next(results)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100, check=True)
    assert "Traceback" not in done.stderr
    assert (survivors(), os.listdir(scratch)) == ([], [])


def test_a_list_is_checked_at_the_call_and_a_stream_as_it_comes():
    jobs = [{"id": 1, "argv": ["sleep", "0.1"]}, {"id": 1, "argv": ["true"]}]
    with pytest.raises(SandboxPolicyError, match=r"jobs\[1\]: jobs\[0\] has the id 1"):
        run_batch(jobs)
    results = run_batch(iter(jobs), parallel=2)
    assert next(results)["ok"]
    with pytest.raises(SandboxPolicyError, match=r"jobs\[1\]"):
        next(results)


def test_with_out_only_the_jobs_without_a_result_run(tmp_path):
    jobs = [{"id": n, "argv": ["true"]} for n in range(3)]
    assert set(by_id(jobs[:2], out=tmp_path / "out")) == {0, 1}
    assert set(by_id(jobs, out=tmp_path / "out")) == {2}


def test_a_pool_holds_jobs_back_and_one_that_can_never_fit_fails_alone(tmp_path):
    alone = sh(f"mkdir {tmp_path}/turn && sleep 0.1 && rmdir {tmp_path}/turn")
    jobs = [{"id": n, "argv": alone} for n in range(3)] + [{"id": 3, "argv": alone, "policy": {"memory_bytes": "1G"}}]
    pool = Pool(f"small-{os.getpid()}", memory_bytes=100 * MIB)
    results = by_id(jobs, SANDBOX_DEFAULT.replace(memory_bytes=64 * MIB), pool=pool, parallel=4)
    assert [results[n]["ok"] for n in range(4)] == [True, True, True, False]
    assert pool.name in results[3]["error"]


def test_a_limit_above_the_hosts_memory_still_runs_with_a_warning(caplog):
    assert by_id([{"id": 1, "argv": ["true"]}], SANDBOX_DEFAULT.replace(memory_bytes=1 << 50))[1]["ok"]
    assert "one at a time" in caplog.text


def test_a_fault_of_the_host_stops_the_batch_and_is_no_jobs_result(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(FIXTURES))  # no bwrap
    job = {"id": 1, "argv": misbehave("exit 0")}
    with pytest.raises(SandboxNotAvailable):
        by_id([job], SANDBOX_STRICT, out=tmp_path / "out")
    with pytest.raises(SandboxPolicyError, match="/no/such"):
        by_id([job], SANDBOX_STRICT.replace(bind_ro=["/no/such"]), out=tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == b""
    results = by_id([job, job | {"id": 2, "policy": {"use_bubblewrap": True}}])
    assert (results[1]["ok"], results[2]["outcome"]) == (True, None)


def test_percentiles_are_by_rank_and_leave_out_unknown_figures():
    summary = Summary()
    for n in range(1, 201):
        summary.add({"attempts": 1, "outcome": "exited", "duration_s": n / 10, "usage": {"cpu_s": None}})
    summary.add({"attempts": 1, "outcome": None, "duration_s": None})
    usage = summary.to_dict()["usage"]
    assert (usage["duration_s"], usage["cpu_s"]) == ({"jobs": 200, "p50": 10, "p90": 18, "p99": 19.8, "max": 20}, None)
