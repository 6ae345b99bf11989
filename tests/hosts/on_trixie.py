"""In the trixie guest, whose systemd has DelegateSubgroup=. It changes the guest's logins, so it is only for there."""

import subprocess

import pytest
from support.callers import script, without_pystemd, words

HOG = script("""
    result = run_sandboxed(misbehave("hog 16 sleep 60"), SandboxPolicy(memory_bytes=8 << 20))
    print(result.backend, result.outcome.value)
""")
AS_TESTER = ["setpriv", "--reuid=tester", "--regid=tester", "--clear-groups"]
OWN_STATE = {"GOVERNOR_STATE_DIR": None, "HOME": "/home/tester"}


@pytest.fixture
def lingering():
    subprocess.run(["loginctl", "enable-linger", "tester"], check=True)
    subprocess.run(["systemctl", "start", "user@1000"], check=True)
    yield
    subprocess.run(["loginctl", "disable-linger", "tester"], check=True)


@pytest.mark.parametrize("manager", ["--system", "--system --uid=tester", "--user"])
def test_a_service_with_a_delegated_subgroup_gets_the_cgroup_backend(manager, lingering):
    prefix = [*AS_TESTER, "env", "XDG_RUNTIME_DIR=/run/user/1000"] if manager == "--user" else []
    service = ["systemd-run", *manager.split(), "-qPG", "-p", "Delegate=yes", "-p", "DelegateSubgroup=main"]
    found = words([*prefix, *service, "-E", "MISBEHAVE", *HOG], env={"DBUS_SESSION_BUS_ADDRESS": None})
    assert found == ["cgroup", "memory"]


@pytest.mark.parametrize("client", ["pystemd", "busctl"])
@pytest.mark.parametrize("runtime_folder", [None, "/run/user/0"], ids=["cron", "su"])
def test_a_user_who_lingers_gets_systemd_without_a_login(runtime_folder, client, lingering, tmp_path_factory):
    env = OWN_STATE | {"XDG_RUNTIME_DIR": runtime_folder, "DBUS_SESSION_BUS_ADDRESS": None}
    if client == "busctl":
        env |= without_pystemd(tmp_path_factory.mktemp("hidden"))
        for folder in (env["PYTHONPATH"], *env["PYTHONPATH"].parents[:2]):
            folder.chmod(0o755)
    assert words([*AS_TESTER, *HOG], env=env) == ["systemd", "memory"]


def test_a_user_who_does_not_linger_gets_portable():
    env = OWN_STATE | {"XDG_RUNTIME_DIR": None, "DBUS_SESSION_BUS_ADDRESS": None}
    assert words([*AS_TESTER, *HOG], env=env) == ["portable", "memory"]
