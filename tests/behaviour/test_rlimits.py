import resource
import shutil
import signal
import subprocess

import pytest
from support.callers import script, words
from support.policies import strict
from support.programs import GIB, MIB, misbehave, sh

from governor import Outcome, SandboxPolicy, apply_rlimits_in_child, detect_isolation_tools, wrap_with_bubblewrap


@pytest.mark.verdict
@pytest.mark.parametrize("isolated", [False, True], ids=["plain", "bwrap"])
def test_a_file_stops_at_fsize_bytes(run, tmp_path, isolated):
    policy = strict(tmp_path) if isolated else None
    result = run(misbehave("files . 1 2048"), policy, fsize_bytes=MIB, cwd=tmp_path)
    assert (result.outcome, result.rlimit_hit, result.exit_code) == (Outcome.FILE_SIZE, "fsize", -signal.SIGXFSZ)
    assert result.enforced["fsize_bytes"] == "rlimit"
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [MIB]
    assert run(misbehave("files . 1 512"), policy, fsize_bytes=MIB, cwd=tmp_path).ok


@pytest.mark.verdict
def test_a_program_that_ignores_sigxfsz_and_fails_gets_the_same_verdict(run, tmp_path):
    control = run(misbehave("ignore 25 files . 1 512 exit 1"), fsize_bytes=MIB, cwd=tmp_path)
    assert (control.outcome, control.exit_code) == (Outcome.EXITED, 1)
    assert run(misbehave("ignore 25 files . 1 2048"), fsize_bytes=MIB, cwd=tmp_path).outcome is Outcome.FILE_SIZE


def test_a_neighbours_full_file_is_not_held_against_a_failed_run(run, start, tmp_path):
    options = {"fsize_bytes": MIB, "extra_env": {"TMPDIR": str(tmp_path)}}
    for folder in ("innocent", "neighbour"):
        (tmp_path / folder).mkdir()
    innocent = start(misbehave("read flood 2 exit 1"), cwd=tmp_path / "innocent", **options)
    assert run(misbehave("ignore 25 files . 1 2048"), cwd=tmp_path / "neighbour", **options).outcome == "file_size"
    assert innocent.communicate().outcome == "exited"
    assert run(misbehave("ignore 25 files .. 1 2048"), cwd=tmp_path / "innocent", **options).outcome == "file_size"


def test_a_full_file_is_found_below_a_working_folder_that_is_also_tmpdir(run, tmp_path):
    (tmp_path / "out").mkdir()
    options = {"fsize_bytes": MIB, "extra_env": {"TMPDIR": str(tmp_path)}, "cwd": tmp_path}
    assert run(misbehave("ignore 25 files out 1 2048"), **options).outcome == "file_size"


def test_nofile_refuses_a_descriptor_and_cores_are_off(run, layer):
    line = ["bash", "-c", "ulimit -Sn -Hn -Sc | grep -o '[0-9]*$'; exec 100</dev/null"]
    limited = run(line, layer, nofile=32)
    assert (limited.exit_code, limited.stdout) == (1, b"32\n32\n0\n")
    assert run(line, layer, nofile=128).ok


@pytest.mark.ordinary_user
def test_a_limit_above_the_hard_one_is_clamped(backend):
    caller = script("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        print(run_sandboxed(["sh", "-c", "ulimit -n"], SandboxPolicy(nofile=5000)).stdout.decode())
    """)
    assert words(caller, backend) == ["200"]


def test_the_agent_starts_with_no_signal_ignored_or_blocked(run, layer):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    try:
        masks = run(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"], layer).stdout.split()[1::2]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    libcs_own = 0b11 << 31  # Signals 32 and 33, which its posix_spawn leaves ignored and its sigaction won't touch.
    assert [int(mask, 16) & ~libcs_own for mask in masks] == [0, 0]


def test_a_run_changes_none_of_the_callers_limits(run):
    kinds = (resource.RLIMIT_FSIZE, resource.RLIMIT_CPU, resource.RLIMIT_CORE, resource.RLIMIT_NPROC)
    before = [resource.getrlimit(kind) for kind in kinds]
    assert run(["true"], fsize_bytes=MIB, cpu_seconds=5, nproc=8).ok
    assert [resource.getrlimit(kind) for kind in kinds] == before


def test_apply_rlimits_in_child_works_with_popen():
    def exit_code(words, **limits):
        return subprocess.run(misbehave(words), preexec_fn=apply_rlimits_in_child(SandboxPolicy(**limits))).returncode

    assert exit_code("reserve 2", memory_bytes=GIB) == 1
    assert exit_code("reserve 2") == 0
    assert exit_code("spin 20", cpu_seconds=1) in (-signal.SIGKILL, -signal.SIGXCPU)


def test_wrap_with_bubblewrap_works_with_popen(tmp_path):
    (tmp_path / "file").touch()
    look = sh(f"test -e {tmp_path}/file")
    assert subprocess.run(wrap_with_bubblewrap(look, strict())).returncode == 1
    assert subprocess.run(wrap_with_bubblewrap(look, strict(tmp_path))).returncode == 0


def test_isolation_tools_are_looked_up_at_each_call(monkeypatch, tmp_path):
    assert detect_isolation_tools() == {"bubblewrap": shutil.which("bwrap"), "firejail": shutil.which("firejail")}
    monkeypatch.setenv("PATH", str(tmp_path))
    assert detect_isolation_tools() == {"bubblewrap": None, "firejail": None}


def test_a_wrapped_command_follows_keep_env(monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "secret")
    assert b"secret" not in subprocess.check_output(wrap_with_bubblewrap(["env"], strict()))
    assert b"secret" in subprocess.check_output(wrap_with_bubblewrap(["env"], strict().replace(keep_env=["*"])))
