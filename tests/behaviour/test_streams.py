import os
import subprocess
import tracemalloc

import pytest
from support.host import scaled
from support.policies import hit_names
from support.programs import KIB, MIB, misbehave, sh

from governor import Outcome

YES = sh("yes | head -c 2G; sleep 60")


@pytest.mark.parametrize("source", ["yes", "one line"])
def test_a_flood_keeps_its_head_and_tail_in_flat_memory(run, source):
    mib = scaled(200, 16)
    argv = sh(f"yes | head -c {mib * MIB - 1}; printf z") if source == "yes" else misbehave(f"flood {mib}")
    run(["true"])
    tracemalloc.start()
    try:
        result = run(argv, output_bytes=64 * KIB)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.ok and peak_bytes < 6 * MIB
    assert result.stdout_dropped == mib * MIB - 64 * KIB and result.stderr_dropped == 0
    assert result.stdout.startswith(b"y\n" * 16 * KIB if source == "yes" else b"a" * 32 * KIB)
    assert result.stdout.endswith(b"z") and 64 * KIB < len(result.stdout) < 65 * KIB
    assert ("output", "agent") in hit_names(result)


def test_output_within_the_bound_is_kept_byte_for_byte(run):
    data = bytes(range(256)) * KIB
    for bound in (len(data), None):
        result = run(["cat"], stdin=data, output_bytes=bound)
        assert result.stdout == data and not result.stdout_dropped and not result.hits


def test_bytes_that_are_not_utf8_are_cut_like_any_others(run):
    data = b"\xff" * 5000 + b"\x80" * 5000
    result = run(sh("cat >&2"), stdin=data, output_bytes=1000)
    assert result.stderr.startswith(data[:500]) and result.stderr.endswith(data[-500:])
    assert result.stderr_dropped == 9000


@pytest.mark.verdict
def test_endless_output_ends_the_run_when_it_is_in_kill_on(run):
    assert run(YES, output_bytes=KIB, kill_on=("output",)).outcome is Outcome.OUTPUT
    assert run(["echo", "y"], output_bytes=KIB, kill_on=("output",)).ok


def test_endless_output_does_not_put_off_the_deadline(run):
    result = run(YES, output_bytes=KIB, wall_seconds=0.7)
    assert result.timed_out and result.stdout_dropped > 0


def test_a_large_stdin_never_deadlocks(run):
    data = bytes(100 * MIB)
    assert run(misbehave("sleep 0.1"), stdin=data).ok
    data = data[: scaled(100, 8) * MIB]
    writes_first = run(sh("{flood}; wc -c", flood="flood 2"), stdin=data)
    assert writes_first.ok and writes_first.stdout.endswith(b"z%d\n" % len(data))


def test_no_stdin_is_dev_null(run):
    assert run(["readlink", "/proc/self/fd/0"]).stdout == b"/dev/null\n"


def test_streams_go_where_they_are_sent(run, tmp_path):
    both = sh("echo out; echo err >&2")
    assert run(both, stderr=subprocess.STDOUT).stdout == b"out\nerr\n"
    with open(tmp_path / "log", "wb") as log:
        result = run(both, stdout=log, stderr=subprocess.DEVNULL)
    assert not result.stdout and not result.stderr
    assert (tmp_path / "log").read_bytes() == b"out\n"


def test_a_stream_of_none_is_the_callers_own(run, capfd):
    assert run(sh("echo out; echo err >&2"), stdout=None, stderr=None).ok
    assert tuple(capfd.readouterr()) == ("out\n", "err\n")


def test_only_passed_descriptors_reach_the_agent(run, layer):
    reader, writer = os.pipe()
    os.set_inheritable(reader, True)
    with open(reader, "rb") as pipe:
        with open(writer, "wb"):
            passed = run(["bash", "-c", f"echo hello >&{writer}; ls /proc/$$/fd; true"], layer, pass_fds=[writer])
            later = run(sh("ls /proc/$$/fd; true"), layer)
        assert pipe.read() == b"hello\n"
    assert set(map(int, passed.stdout.split())) == {0, 1, 2, writer}
    assert later.stdout.split() == [b"0", b"1", b"2"]


@pytest.mark.backends("portable")
def test_output_bytes_is_reported_as_enforced_only_where_output_is_captured(run, start):
    assert run(["true"]).enforced["output_bytes"] == "watchdog"
    assert start(["true"]).communicate().enforced["output_bytes"] == "watchdog"
    assert "output_bytes" not in start(["true"]).wait().enforced
    assert "output_bytes" not in run(["true"], stdout=None, stderr=None).enforced
    assert run(["true"], stdout=None, stderr=None, kill_on=["output"]).enforced["output_bytes"] == "none"


@pytest.mark.backends("portable")
def test_a_long_flood_keeps_exactly_its_head_and_tail(run):
    whole = subprocess.check_output(["seq", "1000000"])
    result = run(["seq", "1000000"], output_bytes=MIB + 1)
    assert result.stdout.startswith(whole[: MIB // 2]) and result.stdout.endswith(b"]\n" + whole[-MIB // 2 - 1 :])
    assert result.stdout_dropped == len(whole) - MIB - 1
