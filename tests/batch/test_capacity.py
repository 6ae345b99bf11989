"""The default pool is sized to what the driver may use."""

import os
import subprocess
import sys

import psutil
import pytest
from support.programs import MIB

PROGRAM = "from governor.batch.capacity import measure; print(*vars(measure()).values())"


def measured(preexec_fn):
    answer = subprocess.run([sys.executable, "-c", PROGRAM], preexec_fn=preexec_fn, stdout=subprocess.PIPE, check=True)
    return tuple(map(float, answer.stdout.split()))


def test_cores_follow_the_cpu_affinity():
    cores, memory_bytes, _ = measured(lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]))
    assert 0 < cores <= 1
    assert 0 < memory_bytes <= psutil.virtual_memory().total


@pytest.mark.root
def test_a_containers_limits_count_though_they_are_an_ancestors(cgroup_root):
    container = cgroup_root.parent / "container"
    inner = container / "inner"
    inner.mkdir(parents=True)
    try:
        for name, value in {"memory.max": 200 * MIB, "pids.max": 77, "cpu.max": "90000 100000"}.items():
            (container / name).write_text(str(value))
        assert measured(lambda: (inner / "cgroup.procs").write_text("0")) == (0.9, 200 * MIB, 77)
    finally:
        inner.rmdir()
        container.rmdir()
