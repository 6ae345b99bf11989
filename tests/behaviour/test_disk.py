import pytest
from support.policies import hit_names, strict
from support.programs import MIB, misbehave, sh

from governor import SANDBOX_DEFAULT, Outcome

BUDGET = 4 * MIB
# Each writes 1 MiB a step and rests between steps, so that a sampled limit has stopped it long before its 200 MiB.
WRITERS = {
    "many files": "{small}",
    "one file": "{chunk} >>download",
    "deleted files": "{small}; rm ./[0-9]*-[0-9]*",
    "orphans": "{orphan} | cat",
}


def writer(step, steps):
    line = f"i=0; while [ $i -lt {steps} ]; do {step}; sleep 0.05; i=$((i + 1)); done"
    return sh(line, small="files . 16 64", chunk="flood 1", orphan="daemon files . 1 1024")


@pytest.mark.verdict
@pytest.mark.parametrize("kind", WRITERS)
def test_write_bytes_stops_a_download_under_the_default_profile(run, on_disk, kind):
    result = run(writer(WRITERS[kind], 200), SANDBOX_DEFAULT, write_bytes=BUDGET, cwd=on_disk)
    assert result.outcome is Outcome.DISK and hit_names(result) == {("disk", "agent")}
    assert BUDGET <= result.usage.write_bytes < 100 * MIB
    assert result.enforced["write_bytes"] == "watchdog"
    assert sum(file.stat().st_size for file in on_disk.iterdir()) < 100 * MIB
    assert run(writer(WRITERS[kind], 2), SANDBOX_DEFAULT, write_bytes=BUDGET, cwd=on_disk).ok


@pytest.mark.verdict
@pytest.mark.also_in_guest
def test_write_bytes_covers_a_writable_bind(run, on_disk):
    result = run(writer("{small}", 200), strict(on_disk), write_bytes=BUDGET, cwd=on_disk)
    assert result.outcome is Outcome.DISK and BUDGET <= result.usage.write_bytes < 100 * MIB
    control = run(writer("{small}", 2), strict(on_disk), write_bytes=BUDGET, cwd=on_disk)
    assert control.ok and 2 * MIB <= control.usage.write_bytes < BUDGET


def test_one_runs_writes_are_not_charged_to_the_next(run, on_disk):
    assert run(misbehave("files . 1 8192"), write_bytes=64 * MIB, cwd=on_disk).usage.write_bytes >= 8 * MIB
    assert run(misbehave("flood 8"), write_bytes=BUDGET).usage.write_bytes < MIB


@pytest.mark.verdict
@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "/", "/home/agent"])
def test_every_private_tmpfs_has_a_size(run, folder):
    policy = strict().replace(readonly_root=False)
    result = run(misbehave(f"files {folder} 64 64"), policy, tmp_bytes=2 * MIB)
    assert result.outcome is Outcome.DISK and b"No space left" in result.stderr
    control = run(misbehave(f"files {folder} 64 64 exit 1"), policy, tmp_bytes=8 * MIB)
    assert (control.outcome, control.stderr) == (Outcome.EXITED, b"")


def test_files_in_a_private_tmpfs_count_as_memory(run):
    limits = {"memory_bytes": 12 * MIB, "tmp_bytes": 64 * MIB}
    assert run(misbehave("files /tmp 24 1024 sleep 60"), strict(), **limits).outcome is Outcome.MEMORY
    assert run(misbehave("files /tmp 2 1024 sleep 0.2"), strict(), **limits).ok


def test_a_tmpfs_gets_half_of_the_memory_by_default_and_dev_takes_no_files(run):
    result = run(sh("df -B1 --output=size /tmp | tail -1; touch /dev/file"), strict(), memory_bytes=64 * MIB)
    assert int(result.stdout) == 32 * MIB and b"Read-only" in result.stderr
