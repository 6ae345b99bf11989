"""A run's priority, its disk rates, and how systemd shows those and its reservation."""

import os
from pathlib import Path

import pytest
from support.host import systemctl
from support.policies import strict
from support.programs import MIB, misbehave, sh

from governor import SandboxPolicy, SandboxPolicyError

KERNEL = pytest.mark.backends("cgroup", "systemd")


@KERNEL
def test_a_priority_is_a_weight_and_a_reservation_is_protected(start):
    weights = {}
    for priority in ("low", "high"):
        agent = start(misbehave("read"), priority=priority, memory_bytes=64 * MIB, memory_reserved_bytes=16 * MIB)
        weights[priority] = int(Path(agent.cgroup, "cpu.weight").read_text())
        assert int(Path(agent.cgroup, "memory.low").read_text()) == 16 * MIB
        assert agent.communicate().enforced["priority"] == "cgroup"
    assert weights == {"low": 10, "high": 1000}


@pytest.mark.backends("portable")
def test_without_a_cgroup_a_priority_is_niceness(run, open_box, layer):
    def niceness(result):
        return int(result.stdout) - os.nice(0)

    low = run(["nice"], layer, priority="low")
    assert (niceness(low), low.enforced["priority"]) == (19, "nice")
    assert niceness(open_box(layer, priority="low").run(["nice"])) == 19
    assert niceness(run(["nice"], layer)) == 0
    high = run(["nice"], layer, priority="high")
    assert (niceness(high), high.enforced["priority"]) in ((-10, "nice"), (0, "none"))


@pytest.mark.backends("systemd")
def test_systemctl_shows_the_weights_the_rates_and_the_reservation(start, on_disk):
    limits = {"memory_bytes": "64M", "memory_reserved_bytes": "16M", "write_bytes_per_s": "2M/s"}
    agent = start(misbehave("read"), priority="low", cwd=on_disk, **limits)
    agent.update(memory_reserved_bytes="32M")
    shown = systemctl("show", agent.unit).splitlines()
    assert {"CPUWeight=10", "IOWeight=10", f"MemoryLow={32 * MIB}"} <= set(shown)
    assert any(line.startswith("IOWriteBandwidthMax=") and line.endswith(f" {2 * MIB}") for line in shown)


@KERNEL
@pytest.mark.root
@pytest.mark.verdict
@pytest.mark.parametrize("field", ["read_bytes_per_s", "write_bytes_per_s"])
def test_the_kernel_holds_a_run_to_its_disk_rate(run, open_box, on_disk, field):
    (on_disk / "file").write_bytes(bytes(4 * MIB))
    os.sync()
    ends = "if=file of=/dev/null iflag=direct" if field.startswith("read") else "if=/dev/zero of=file oflag=direct"
    argv, policy = sh(f"cd {on_disk}; dd {ends} bs=256k count=16"), strict(on_disk)
    for result in (run(argv, cwd=on_disk, **{field: "2M"}), open_box(policy, **{field: "2M"}).run(argv)):
        assert result.ok and result.enforced[field] == "cgroup"
        assert result.duration_s > 1.5  # The throttle sets this floor, however quick the host is.
    assert field not in run(argv, cwd=on_disk).enforced


@KERNEL
@pytest.mark.ordinary_user
def test_without_the_io_controller_a_rate_is_not_enforced(run, on_disk):
    assert run(["true"], cwd=on_disk, write_bytes_per_s="2M").enforced["write_bytes_per_s"] == "none"


def test_with_no_disk_behind_its_folder_a_rate_is_not_enforced(run):
    assert run(["true"], cwd="/dev/shm", write_bytes_per_s="2M").enforced["write_bytes_per_s"] == "none"


def test_a_bad_priority_or_rate_is_refused(open_box):
    with pytest.raises(SandboxPolicyError, match="priority takes low, normal, high, not 'urgent'"):
        SandboxPolicy(priority="urgent")
    with pytest.raises(SandboxPolicyError, match="write_bytes_per_s"):
        SandboxPolicy(write_bytes_per_s="fast")
    with pytest.raises(SandboxPolicyError, match="can't be given to one command"):
        open_box().run("true", memory_reserved_bytes="1M")
