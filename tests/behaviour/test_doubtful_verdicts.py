"""Endings that look like a limit and aren't, and limits that are easy to slip past."""

import os
import shutil
import signal

import psutil
import pytest
from service.agents import is_gone
from support.callers import GOVERNOR, call, container, script, words
from support.command import live_runs
from support.policies import strict
from support.programs import MIB, misbehave, sh, survivors
from support.waiting import until

from governor import Outcome

PORTABLE = pytest.mark.backends("portable")
PYTHON = ["/usr/bin/python3", "-S", "-c"]
# Whatever a command does to its parent in there can reach nothing outside.
OWN_PID_NAMESPACE = container("--unshare-pid", "--proc", "/proc", "--die-with-parent")


@pytest.fixture(params=["one-off", "sandbox"])
def either(request, run, open_box):
    """A one-off run, and then the only command of a sandbox."""

    def in_a_sandbox(argv, policy=None, cwd=None, **fields):
        return open_box(policy, **fields).run(argv, cwd=cwd)

    return run if request.param == "one-off" else in_a_sandbox


@PORTABLE
@pytest.mark.parametrize("isolated", [False, True], ids=["plain", "bwrap"])
def test_file_size_is_named_only_with_evidence(either, tmp_path, isolated):
    def outcome(line):
        return either(sh(line), strict(tmp_path) if isolated else None, fsize_bytes=MIB, cwd=tmp_path).outcome

    assert outcome("exit 153") in ("exited", "signaled")
    assert outcome("head -c 2M /dev/zero; exit 153") in ("exited", "signaled")
    assert outcome("ulimit -f 1; exec yes >small") == "signaled"
    assert outcome("exec yes >large") == "file_size"


@PORTABLE
def test_a_file_that_is_only_stretched_past_the_limit_counts(either, tmp_path):
    assert either(["truncate", "-s", "2M", "file"], fsize_bytes=MIB, cwd=tmp_path).outcome == "file_size"
    assert either(["truncate", "-s", "1M", "file"], fsize_bytes=MIB, cwd=tmp_path).ok


@PORTABLE
def test_a_command_that_kills_its_parent_is_suspected_unless_it_is_isolated(backend):
    code = """
        from governor import SANDBOX_STRICT
        assert os.getpid() < 10
        # Under bubblewrap its parent is out of sight, so $PPID is 0, which to `kill` is the shell's own group.
        for policy in (SandboxPolicy(), SANDBOX_STRICT):
            result = run_sandboxed(["sh", "-c", "kill -9 $PPID; sleep 1"], policy)
            print(result.outcome.value, result.retryable, "could have caused" in result.message)
    """
    assert words([*OWN_PID_NAMESPACE, *script(code)], backend) == ["lost", "True", "True", "signaled", "False", "False"]


@PORTABLE
def test_the_limits_hold_for_a_command_that_stops_its_parent(backend):
    code = f"""
        import subprocess
        from governor import Sandbox
        assert os.getpid() < 10
        def stopping(script): return ["sh", "-c", 'kill -STOP $PPID; echo; exec "$@"', "sh", *misbehave(script)]
        policy = SandboxPolicy(memory_bytes=16 << 20, wall_seconds=60)
        for run in (lambda argv, **more: run_sandboxed(argv, policy, **more), Sandbox(policy).run):
            print(run(stopping("sleep 0.2 hog 32 sleep 60")).outcome, run(stopping("sleep 60"), timeout=0.5).outcome)
        with SandboxedProcess(stopping("sleep 60"), policy) as agent:
            agent.stdout.readline()
            print(subprocess.call({GOVERNOR} + ["kill", "--now", agent.run_id], stdout=2), agent.wait().outcome)
    """
    assert words([*OWN_PID_NAMESPACE, *script(code)], backend) == ["memory", "wall_time"] * 2 + ["0", "cancelled"]


@PORTABLE
def test_a_sweep_finds_a_process_that_reset_its_limit_on_locks(run, spawn, backend):
    code = """
        line = 'ulimit -Sx unlimited; ulimit -Sx hard && { setsid "$@" & wait; }'
        agent = SandboxedProcess(["bash", "-c", line, "sh", *misbehave("pid sleep 200")], SandboxPolicy())
        input(agent.stdout.readline().decode())
    """
    caller = spawn(script(code), backend)
    pid = int(caller.stdout.readline())
    family = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
    doomed = [family[0], *(process for process in family if process.name().startswith("governor-"))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            process.send_signal(number)
    until(lambda: all(is_gone(process.pid) for process in doomed))
    assert pid in survivors()
    until(lambda: run(["true"]).ok and not survivors())


@PORTABLE
@pytest.mark.ordinary_user  # Root can read any process's figures.
@pytest.mark.parametrize(("each_mib", "outcome"), [(0, "exited"), (24, "memory")])
def test_pages_that_undumpable_children_share_count_once(either, each_mib, outcome):
    code = f"""if True:
        import ctypes, os, time
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
        shared = b"x" * (40 << 20)
        for _ in range(5):
            if not os.fork():
                own = b"y" * ({each_mib} << 20)
                time.sleep({1 + each_mib})
                os._exit(0)
        for _ in range(5):
            os.wait()
    """
    assert either([*PYTHON, code], memory_bytes=96 * MIB).outcome == outcome


@pytest.mark.slow_in_guest
def test_space_that_is_only_allocated_counts_as_written(either, on_disk):
    def allocating(count, rest_s):
        code = "import os, time\n" + "os.posix_fallocate(os.open(os.urandom(4).hex(), 65), 0, 4 << 20)\n" * count
        return either([*PYTHON, f"{code}time.sleep({rest_s})"], write_bytes=16 * MIB, cwd=on_disk)

    assert allocating(2, 0.3).ok
    result = allocating(8, 60)
    assert result.outcome is Outcome.DISK and result.usage.write_bytes > 16 * MIB


@PORTABLE
def test_a_large_file_that_was_there_before_does_not_count(either, on_disk):
    with open(on_disk / "old", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 32 * MIB)
    assert either(sh("sleep 0.1"), cwd=on_disk).ok  # The clock of file times is coarse.
    assert either(sh("exec 3>>old; echo >&3; sleep 0.3"), write_bytes=16 * MIB, cwd=on_disk).ok


@PORTABLE
@pytest.mark.parametrize("opener", ["os.memfd_create('x')", "os.open('/dev/shm', os.O_TMPFILE | os.O_RDWR)"])
def test_a_file_in_memory_that_nobody_maps_counts_as_memory(either, opener):
    def filling(mib, rest_s):
        code = f"import os, time; os.posix_fallocate({opener}, 0, {mib} << 20); time.sleep({rest_s})"
        return either([*PYTHON, code], memory_bytes=32 * MIB)

    assert filling(8, 0.3).ok
    assert filling(48, 60).outcome is Outcome.MEMORY


@PORTABLE
def test_a_timeout_names_a_flood(either):
    assert "flood" in either(["yes"], wall_seconds=1, output_bytes=1000).message
    assert "flood" not in either(sh("echo hello; sleep 60"), wall_seconds=0.2, output_bytes=1000).message


@PORTABLE
def test_the_message_says_that_background_jobs_were_killed(run, layer):
    message = run(sh("{server} &", server="sleep 60"), layer).message
    assert "1 background process was killed" in message and "Sandbox" in message
    assert "background" not in run(sh("{server} & wait", server="sleep 0"), layer).message


@PORTABLE
def test_a_history_that_cannot_be_written_gets_one_warning_and_doctor_says_so(backend, tmp_path):
    caller, env = (
        script("print(run_sandboxed(['true']).ok, run_sandboxed(['true']).ok)"),
        {"GOVERNOR_STATE_DIR": tmp_path},
    )
    assert "be written" not in call(caller, backend, env=env).stderr
    (tmp_path / "history/lock").unlink()
    (tmp_path / "history/lock").mkdir()
    done = call(caller, backend, env=env)
    assert (done.stdout, done.stderr.count("be written")) == ("True True\n", 1)
    assert "leave no history" in " ".join(call([*GOVERNOR, "doctor"], env=env).stdout.split())


@PORTABLE
def test_live_runs_come_back_when_the_state_folder_is_deleted(start, open_box, tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path / "s"))
    agent, box = start(misbehave("sleep 200")), open_box()
    shutil.rmtree(tmp_path / "s")
    until(lambda: {run["run_id"] for run in live_runs()} == {agent.run_id, box.id})
    assert call([*GOVERNOR, "kill", agent.run_id]).returncode == 0
    assert agent.wait(30).outcome is Outcome.CANCELLED
