"""The rlimits that real programs run into."""

import resource

import pytest

import governor
from governor import SANDBOX_DEFAULT, SandboxPolicyError

PYTHON = "/usr/bin/python3 -c"


def test_a_deep_recursion_gets_stack_bytes_or_the_callers_stack_of_that_moment(shell):
    line = "down() { (($1)) && down $(($1 - 1)); true; }; down 2500"
    before = resource.getrlimit(resource.RLIMIT_STACK)
    assert shell(line, SANDBOX_DEFAULT.replace(stack_bytes="512K")).exit_code == -11
    assert shell(line, SANDBOX_DEFAULT.replace(stack_bytes="64M")).ok
    try:
        for size_bytes, is_enough in ((512 << 10, False), (64 << 20, True)):
            resource.setrlimit(resource.RLIMIT_STACK, (size_bytes, before[1]))
            assert shell(line, SANDBOX_DEFAULT).ok == is_enough
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, before)


def test_running_out_of_descriptors_is_named(shell):
    line = f"""{PYTHON} 'files = [open("/dev/null") for _ in range(100)]'"""
    result = shell(line, SANDBOX_DEFAULT.replace(nofile=50))
    assert result.outcome == "exited" and "(nofile is 50)" in result.message
    assert "nofile" not in shell(f"{line}; false", SANDBOX_DEFAULT).message


def test_a_process_that_sits_at_nofile_in_silence_is_seen(shell):
    line = f"""exec 2>/dev/null; {PYTHON} '
import os, time
try:
    while True: os.dup(0)
finally:
    time.sleep(1.5)'"""
    policy = SANDBOX_DEFAULT.replace(nofile=50, write_bytes="64M")  # A small budget is sampled often.
    assert "was seen with too many files open" in shell(line, policy).message


@pytest.mark.parametrize("lasts", [False, True], ids=["run", "sandbox"])
def test_a_log_that_is_already_past_fsize_bytes_is_refused_before_the_start(work, lasts, warned):
    def run(limit, **streams):
        argv, policy = ["sh", "-c", f"touch {work}/started; echo line"], SANDBOX_DEFAULT.replace(fsize_bytes=limit)
        if not lasts:
            return governor.run_sandboxed(argv, policy, **streams)
        with governor.Sandbox(policy) as box:
            return box.run(argv, **streams)

    (work / "log").write_bytes(b"x" * 5000)
    with open(work / "log", "ab") as log:
        with pytest.raises(SandboxPolicyError, match="stdout is a file that is already past fsize_bytes"):
            run(4096, stdout=log)
        assert not (work / "started").exists()
        assert run(4096, stderr=log).ok and "stderr is a file" in warned.text
        assert run(8192, stdout=log).ok
