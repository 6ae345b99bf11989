"""When systemd stops a caller, its runs are cancelled. They are neither lost nor signaled."""

import json
import os
import pwd
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import host
from support.host import systemctl
from support.waiting import until

pytestmark = [pytest.mark.kernel, pytest.mark.root]

# It starts a run on each backend that is named, and a command in a sandbox on the last, and then sleeps.
CALLER = """
import pathlib, subprocess, sys, time, governor
argv, policy = ["sh", "-c", "echo up; exec sleep 900"], governor.SandboxPolicy(memory_bytes=32 << 20)
runs = [governor.SandboxedProcess(argv, policy, backend=name, stdout=subprocess.PIPE) for name in sys.argv[2:]]
box = governor.Sandbox(policy, backend=sys.argv[-1])
runs.append(box.start(argv))
assert all(run.stdout.readline() for run in runs)
pathlib.Path(sys.argv[1]).touch()
time.sleep(900)
"""


class Caller:
    def __init__(self, folder):
        self.folder = folder
        self.state = folder / "state"
        (folder / "main.py").write_text(CALLER)

    def argv(self, *backends):
        return [sys.executable, str(self.folder / "main.py"), str(self.folder / "up"), *backends]

    def await_runs(self):
        until((self.folder / "up").exists, 600)
        (self.folder / "up").unlink()

    def records(self, count):
        """The first so many, read without a sweep."""

        def read():
            lines = [line for path in self.state.glob("history/*.jsonl") for line in path.read_text().splitlines()]
            runs = [record for record in map(json.loads, lines) if record["kind"] != "sandbox"]
            return len(runs) >= count and runs

        return until(read, 200)[:count]


def assert_cancelled(records):
    assert {(run["outcome"], run["retryable"]) for run in records} == {("cancelled", False)}, records


@pytest.fixture
def unit():
    path = Path(f"/run/systemd/system/supervisor-{os.getpid()}.service")
    yield path
    systemctl("stop", path.name)
    path.unlink()
    subprocess.run(["systemctl", "reset-failed", path.name], capture_output=True)


@pytest.fixture(scope="module")
def account():
    """A user whom no other test minds being thrown out."""
    name = f"stops{os.getpid()}"
    subprocess.run(["useradd", "--create-home", name], check=True)
    yield pwd.getpwnam(name)
    subprocess.run(["userdel", "--force", "--remove", name], capture_output=True)


@pytest.fixture
def login(account):
    """Start a caller in a real login session of that user."""

    def login(*backends, prefix=()):
        folder = Path(account.pw_dir) / os.urandom(4).hex()
        folder.mkdir()
        os.chown(folder, account.pw_uid, account.pw_gid)
        caller = Caller(folder)
        options = [f"--uid={account.pw_name}", "-p", "PAMName=login", "-E", f"GOVERNOR_STATE_DIR={caller.state}"]
        subprocess.run(["systemd-run", "-qG", *options, *prefix, *caller.argv(*backends)], check=True)
        return caller

    yield login
    subprocess.run(["loginctl", "terminate-user", account.pw_name], capture_output=True)
    systemctl("stop", f"user-{account.pw_uid}.slice")


@pytest.mark.parametrize("kill_mode", host.scaled(["as shipped", "the default"], ["as shipped"]))
def test_restarting_a_supervisor_cancels_its_runs(unit, tmp_path, kill_mode):
    caller = Caller(tmp_path)
    text = (host.CHECKOUT / "units/examples/supervisor.service").read_text()
    start = f"ExecStart={' '.join(caller.argv('auto'))}\nEnvironment=GOVERNOR_STATE_DIR={caller.state}"
    text = re.sub(r"(?m)^ExecStart=.*", start, text)
    unit.write_text(text if kill_mode == "as shipped" else re.sub(r"(?m)^(KillMode=|ExecStopPost=|    ).*", "", text))
    systemctl("start", unit.name)
    caller.await_runs()
    systemctl("restart", unit.name)
    assert_cancelled(records := caller.records(2))
    assert {run["backend"] for run in records} == {"cgroup"}


@pytest.mark.whole_host
def test_restarting_a_users_manager_and_then_terminating_the_user_cancel_their_runs(account, login):
    in_session = login("portable", "systemd")
    in_service = login("portable", prefix=["systemd-run", "--user", "--wait", "-E", "GOVERNOR_STATE_DIR"])
    in_session.await_runs()
    in_service.await_runs()

    systemctl("restart", f"user@{account.pw_uid}.service")
    assert_cancelled(in_service.records(2))
    assert_cancelled(records := in_session.records(2))
    assert {run["backend"] for run in records} == {"systemd"}  # The portable run is in the session, and goes on.

    subprocess.run(["loginctl", "terminate-user", account.pw_name], check=True)
    assert_cancelled(in_session.records(3))
