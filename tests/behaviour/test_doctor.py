import json

import pytest
from support import host
from support.callers import GOVERNOR, call, without_pystemd

from governor import run_sandboxed


def report(backend=None, **env):
    done = call([*GOVERNOR, "doctor", "--json"], backend, env=env)
    answer = json.loads(done.stdout)
    assert done.returncode == (0 if answer["backend"] else 1)
    assert all(check["ok"] or check["fix"] for check in answer["checks"]), "something missing has no fix"
    return answer | {"checks": {check["name"]: check for check in answer["checks"]}}


def passed(answer):
    return {name for name, check in answer["checks"].items() if check["ok"]}


def test_doctor_names_the_backend_that_a_run_gets():
    answer = report()
    assert answer["backend"] == run_sandboxed(["true"]).backend and answer["reason"]
    assert passed(answer) >= {"portable: memory_bytes", "portable: nproc", "wall_seconds", "write_bytes", "bubblewrap"}
    assert "network" in passed(answer)
    assert ("systemd" in passed(answer)) == host.runs_kernel_tests()


@pytest.mark.slow_in_guest
def test_doctor_tries_every_limit_of_both_kernel_backends(cgroup_root, tmp_path):
    answer = report(**without_pystemd(tmp_path))
    assert answer["backend"] == "cgroup" and str(cgroup_root) in answer["reason"]
    assert set(answer["checks"]) - passed(answer) <= {"compose"}, "a guest lacks nothing but Docker Compose"
    assert passed(answer) >= {"systemd: cpu_cores", "cgroup: memory_bytes", "cgroup: nproc"}
    assert "busctl" in answer["checks"]["systemd"]["detail"]


def test_doctor_tries_bwrap_rather_than_trusting_that_it_is_there(tmp_path):
    (tmp_path / "bwrap").symlink_to("/bin/false")
    assert not {"bubblewrap", "network"} & passed(report(PATH=f"{tmp_path}:/usr/bin:/bin"))


def test_doctor_says_how_to_get_compose_when_none_works(tmp_path):
    for name in ("docker", "docker-compose"):
        (tmp_path / name).symlink_to("/bin/false")
    compose = report(PATH=f"{tmp_path}:/usr/bin:/bin")["checks"]["compose"]
    assert not compose["ok"] and "docker-compose" in compose["fix"]


def test_doctor_names_what_keeps_the_proxy_from_working():
    network = report(https_proxy="socks5://127.0.0.1:1", HTTPS_PROXY="")["checks"]["network"]
    assert not network["ok"] and "https_proxy" in network["detail"] + network["fix"]


@pytest.mark.root
def test_doctor_reports_a_loopback_that_is_down():
    checks = json.loads(call(["unshare", "--net", *GOVERNOR, "doctor", "--json"]).stdout)["checks"]
    (network,) = (check for check in checks if check["name"] == "network")
    assert not network["ok"] and "ip link set lo up" in network["fix"]


def test_doctor_reports_a_state_folder_that_cannot_be_written():
    assert "GOVERNOR_STATE_DIR" in report(GOVERNOR_STATE_DIR="/dev/null/state")["checks"]["state folder"]["fix"]


@pytest.mark.login_scope
def test_doctor_fails_when_the_backend_asked_for_is_not_there():
    assert report("cgroup")["backend"] is None
