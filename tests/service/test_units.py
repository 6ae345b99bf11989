"""The units as `governor install --runtime` puts them in place, under this user's real systemd manager."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import host
from support.host import systemctl
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Pool
from service.agents import AWKWARD, AWKWARD_SPELT, is_gone, orphans, waiting
from service.scraping import Service

pytestmark = pytest.mark.kernel
MANAGER = [] if host.IS_ROOT else ["--user"]
UNITS = Path("/run/systemd/system" if host.IS_ROOT else f"/run/user/{os.geteuid()}/systemd/user")


def show(unit, name):
    return systemctl("show", "--value", "-p", name, unit).strip()


@pytest.fixture
def installed(cli):
    """The units' files, and the service that they describe."""
    assert show("governor.service", "LoadState") == "not-found", "this test needs a host without Governor's units"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    said = cli("install", *MANAGER, "--runtime", "--listen", address)
    files = re.findall(r"^wrote (.*)", said.out, re.MULTILINE)
    try:
        assert (said.status, said.err) == (0, "")
        yield files, Service(address)
    finally:
        subprocess.run(["systemctl", *MANAGER, "stop", "governor.service"])
        for file in files:
            os.unlink(file)
        systemctl("daemon-reload")


# One test for all, since an install, a check and a start take a minute under emulation.
@pytest.mark.backends("systemd")
def test_the_units_verify_start_report_and_survive_sigkill(installed, run, start, cgroup_root):
    files, service = installed
    units = [file for file in files if not file.endswith(".conf")]
    verify = subprocess.run(["systemd-analyze", *MANAGER, "--man=no", "verify", *units], capture_output=True, text=True)
    assert (verify.returncode, "governor" in verify.stdout + verify.stderr) == (0, False), verify.stderr
    if host.IS_ROOT:
        assert "governor-delegate.conf" in show("user@0.service", "DropInPaths")

    left = orphans("systemd", "cgroup", "portable")
    assert not any(is_gone(status["orphan_pid"]) for status in left[1:])  # a scope's anchor ends its own
    systemctl("start", "governor.service")
    assert service.get("/healthz") == "ok\n"
    until(lambda: service.scrape()("runs_total", outcome="lost") == 3, 90)
    assert all(is_gone(status["orphan_pid"]) and not os.path.exists(status["cgroup"] or "") for status in left)

    with Pool(f"units{os.getpid()}", memory_bytes=256 * MIB) as pool:
        limits = {"memory_bytes": 64 * MIB, "cpu_cores": 0.2}
        agent = waiting(start, "hog 20 spin 0.1", agent=AWKWARD, pool=pool, **limits)
        metrics = service.settled()
        assert 20 * MIB <= metrics("memory_bytes", agent=AWKWARD_SPELT, pool=pool.name) < 26 * MIB
        assert metrics("memory_limit_bytes", agent=AWKWARD_SPELT) == 64 * MIB
        assert metrics("cpu_throttled_seconds_total", agent=AWKWARD_SPELT) > 0.1
        assert metrics("stall_seconds_total", agent=AWKWARD_SPELT, resource="memory") is not None
        assert 20 * MIB <= metrics("pool_memory_bytes", pool=pool.name) < 30 * MIB
        assert metrics("pool_memory_limit_bytes", pool=pool.name) == 256 * MIB
        assert AWKWARD_SPELT[:-1] in show(agent.unit, "Description")

        ceiling = next(folder for folder in Path(agent.cgroup).parents if folder.name == "governor.slice")
        assert int((ceiling / "memory.max").read_text()) == pytest.approx(0.8 * psutil.virtual_memory().total, 0.01)

        killed_pid = int(show("governor.service", "MainPID"))
        os.kill(killed_pid, 9)
        assert run(misbehave("hog 64"), agent=AWKWARD, memory_bytes=16 * MIB).outcome == "memory"
        until(
            lambda: show("governor.service", "NRestarts") == "1" and show("governor.service", "SubState") == "running"
        )
        metrics = service.settled()
        assert (metrics("runs_total", outcome="memory"), metrics("runs_total"), metrics("runs_active")) == (1, 4, 1)

        assert agent.poll() is None
        systemctl("stop", agent.unit)
        assert agent.wait().outcome == "cancelled"
        assert service.scrape()("runs_total", outcome="cancelled") == 1


def test_the_example_supervisor_keeps_its_runs_inside_itself_and_outlives_their_oom_kill(cli, state, tmp_path):
    main = tmp_path / "main.py"
    main.write_text(
        "import pathlib, governor\n"
        f"governor.run_sandboxed({misbehave('hog 64')}, governor.SandboxPolicy(memory_bytes=16 << 20))\n"
        "where = governor.run_sandboxed(['cat', '/proc/self/cgroup']).stdout\n"
        f"pathlib.Path({str(tmp_path / 'cgroup')!r}).write_bytes(where)\n"
    )
    example = (host.CHECKOUT / "units/examples/supervisor.service").read_text()
    lines = f"ExecStart={sys.executable} {main}\nEnvironment=GOVERNOR_STATE_DIR={state}"
    unit = UNITS / f"supervisor-{os.getpid()}.service"
    UNITS.mkdir(parents=True, exist_ok=True)
    unit.write_text(re.sub(r"(?m)^ExecStart=.*", lines, example).replace("Restart=on-failure", ""))
    try:
        systemctl("start", "--wait", unit.name)
    finally:
        unit.unlink()
    assert f"/{unit.name}/" in (tmp_path / "cgroup").read_text()
    runs = cli("history", "--json").json
    assert [(run["backend"], run["outcome"]) for run in runs] == [("cgroup", "memory"), ("cgroup", "exited")]
