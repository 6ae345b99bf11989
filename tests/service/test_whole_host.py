"""One operator over a whole host: the shipped system unit, two ordinary users and a DynamicUser= service."""

import contextlib
import os
import pwd
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.host import systemctl
from support.programs import MIB, misbehave
from support.waiting import until

from service.agents import is_gone
from service.scraping import Service

pytestmark = [pytest.mark.kernel, pytest.mark.root, pytest.mark.whole_host, pytest.mark.timeout(600)]
AGENT = f"worker{os.getpid()}"  # A guest may hold the history of an earlier try.
CALLER = f"""
import sys
from governor import Sandbox, SandboxedProcess, SandboxPolicy
argv, policy = {misbehave("hog 20 say ready sleep 200")}, SandboxPolicy(memory_bytes=64 << 20)
if sys.argv[1] == "tester":
    run = Sandbox(policy, agent={AGENT!r}).start(argv, stdout=sys.stdout)
else:
    run = SandboxedProcess(argv, policy, agent={AGENT!r}, stdout=sys.stdout)
print(run.wait().outcome.value, flush=True)
input()
"""


def call(*argv):
    subprocess.run(argv, check=True)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as exits:
        yield exits


@pytest.fixture
def service(cli, stack):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    said = cli("install", "--runtime", "--all-users", "--listen", address)
    assert (said.status, said.err) == (0, "")
    stack.callback(systemctl, "daemon-reload")
    for file in re.findall(r"^wrote (.*)", said.out, re.MULTILINE):
        stack.callback(os.unlink, file)
    stack.callback(systemctl, "stop", "governor.service")
    systemctl("start", "governor.service")
    return Service(address)


def scraped(service, condition):
    """The first metrics that meet it. Under emulation, scrapes with no pause would take all of the processor."""
    return until(lambda: (condition(metrics := service.scrape()) and metrics) or time.sleep(1), 180)


@pytest.fixture
def callers(stack):
    """One with a home and a user manager, and two with neither, whose /var/tmp is private."""
    call("useradd", "--no-create-home", "second")
    stack.callback(call, "userdel", "--force", "second")
    tester = pwd.getpwnam("tester")
    systemctl("start", f"user@{tester.pw_uid}.service")
    settings = {
        "tester": ["User=tester", f"Environment=XDG_RUNTIME_DIR=/run/user/{tester.pw_uid}"],
        "second": ["User=second", "PrivateTmp=yes"],
        "dynamic": ["User=dynamic", "DynamicUser=yes", "Delegate=yes"],
    }
    started = {}
    for user, properties in settings.items():
        unit = f"caller-{user}.service"
        argv = ["systemd-run", "--quiet", "--pipe", "--collect", "--unit", unit, *(f"-p{one}" for one in properties)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started[user] = stack.enter_context(subprocess.Popen([*argv, sys.executable, "-c", CALLER, user], **pipes))
        stack.callback(subprocess.run, ["systemctl", "stop", unit], stderr=subprocess.DEVNULL)
    return started


# One test for all, since each start of Python takes seconds under emulation.
def test_root_sees_stops_counts_and_sweeps_the_runs_of_every_user(service, callers, cli):
    assert [caller.stdout.readline() for caller in callers.values()] == ["ready\n"] * 3
    metrics = scraped(service, lambda found: (found("memory_bytes") or 0) >= 59.5 * MIB)
    assert {user: metrics("memory_bytes", user=user) / MIB for user in callers} == dict.fromkeys(
        callers, pytest.approx(24, abs=5)
    )
    assert [metrics("runs_active", user=user) for user in callers] == [1] * 3
    assert [metrics("sandboxes_active", user=user) for user in callers] == [1, 0, 0]

    assert cli("ps", "--json").json == []
    runs = {run["user"]: run for run in cli("ps", "--all-users", "--json").json}
    backends = {user: run["backend"] for user, run in runs.items()}
    assert backends == {"tester": "systemd", "second": "portable", "dynamic": "cgroup"}
    assert cli("kill", "--all-users", runs["tester"]["unit"], "--json").json[0]["user"] == "tester"
    assert callers["tester"].stdout.readline() == "cancelled\n"

    # Only the service is left to clean up after these two.
    for user in ("second", "dynamic"):
        keeper = psutil.Process(runs[user]["keeper_pid"])
        helpers = [keeper.parent().parent(), keeper.parent(), keeper]
        assert all(helper.uids().real == keeper.uids().real != 0 for helper in helpers)
        for helper in helpers:
            helper.suspend()
        until(lambda helpers=helpers: all(helper.status() == psutil.STATUS_STOPPED for helper in helpers))
        for helper in helpers[1:]:
            helper.kill()
    scraped(service, lambda found: found("runs_total", agent=AGENT, outcome="lost") == 2)
    assert is_gone(runs["second"]["pid"]) and not Path(runs["dynamic"]["cgroup"]).exists()
    assert service.settled()("runs_total", agent=AGENT, user="tester", outcome="cancelled") == 1
    assert service.get("/healthz") == "ok\n"

    argv = ["runuser", "-u", "tester", "--", "governor", "install", "--user", "--listen", service.address]
    refused = subprocess.run(argv, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert (refused.returncode, f"{service.address} is in use" in refused.stderr) == (1, True), refused.stderr
