"""Reading the cgroup that this process is in."""

import re
from pathlib import Path

import psutil
import pytest

from governor._linux.container import own_gauges


def test_this_hosts_own_cgroup_is_read_on_v1_or_v2():
    gauges = [gauge for gauge in own_gauges("memory") if gauge.used() is not None]
    if not gauges:
        pytest.skip("this host has no memory controller")
    assert psutil.Process().memory_full_info().uss / 4 < gauges[0].used() < psutil.virtual_memory().total
    assert gauges[0].holds(psutil.Process().pid)
    spelt = (Path(gauges[0].folder) / gauges[0].limit_file).read_text().strip()
    assert gauges[0].limit() == (None if re.fullmatch(r"max|\d{19}", spelt) else int(spelt))
