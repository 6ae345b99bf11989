"""A runtime that sizes itself from its cgroup finds the run's limits, and nothing of other runs."""

import pytest
from support.views import workspace

pytestmark = [pytest.mark.backends("cgroup", "systemd"), pytest.mark.slow_in_guest]
# As the JVM does it: the first cgroup2 mount, and below that the process's own path.
OWN = "$(awk '/ - cgroup2 / { print $5; exit }' /proc/self/mountinfo)$(sed -n s/^0:://p /proc/self/cgroup)"


def test_the_runs_limits_can_be_read_but_not_raised(way, backend):
    line = f"cd {OWN} && cat memory.max cpu.max && ! echo max >memory.max && test ! -e /sys/fs/cgroup/cgroup.procs"
    result = way(line, workspace(memory_bytes="300M", cpu_cores=1.5), backend=backend)
    assert result.ok and result.stdout.split() == [b"%d" % (300 << 20), b"150000", b"100000"], result.stderr
