"""What `governor docker` promises beyond Docker: its defaults, its refusals, its report, and what it leaves."""

import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import docker
import psutil
import pytest
from support.command import json_of, keeper_pid, live_runs, output_of, written_records
from support.engines import GOVERNOR_DOCKER, IMAGE, client_of, serving
from support.leftovers import is_dead
from support.waiting import until

from governor import Sandbox, Snapshot

pytestmark = [pytest.mark.governor_only, pytest.mark.usefixtures("client")]

PRELUDE = f"""
import docker, sys
client = docker.from_env(timeout=240)
def start(name, *argv, **options):
    return client.containers.run({IMAGE!r}, list(argv or ["sleep", "600"]), name=name, detach=True, **options)
"""


@pytest.fixture
def harness(spawn, tmp_path):
    """Start a script under `governor docker`, whose report goes to report.json and whose stderr to said."""

    def harness(script, *flags):
        argv = [*GOVERNOR_DOCKER, "--report", tmp_path / "report.json", *flags, "--", sys.executable, "-uc"]
        return spawn(["sh", "-c", 'exec "$@" 2>"$0"', tmp_path / "said", *argv, PRELUDE + script])

    return harness


def report_in(tmp_path):
    return json.loads((tmp_path / "report.json").read_text())


def sandbox_of(name):
    return next(run for run in live_runs() if run["agent"] == name)


def snapshots_of(container_id):
    return [snapshot for snapshot in Snapshot.list() if container_id[:12] in (snapshot.name or "")]


def test_the_commands_status_is_passed_on_and_its_containers_are_removed_and_counted(harness, tmp_path):
    engine = harness("start('left'); gone = start('ended', 'true'); gone.wait(); print(gone.id); sys.exit(3)")
    stopped_id = engine.stdout.readline()
    assert engine.wait() == 3
    assert report_in(tmp_path)["containers_left"] == 2
    assert "removed: 2" in (tmp_path / "said").read_text()
    assert not snapshots_of(stopped_id)
    assert "left" not in [run["agent"] for run in live_runs()]
    assert json_of("history", "--agent", "ended")


def test_a_container_that_the_host_spoils_is_stopped_and_reported(harness, tmp_path):
    engine = harness("""
container = start('unlucky')
print('started')
container.wait()
container.reload()
print(container.status, container.attrs['State']['Error'])
""")
    assert engine.stdout.readline() == "started\n"
    os.kill(keeper_pid(sandbox_of("unlucky")["run_id"]), signal.SIGKILL)
    status, error = engine.stdout.readline().split(" ", 1)
    assert engine.wait() == 75
    (spoiled,) = report_in(tmp_path)["spoiled"]
    assert (status, spoiled["container"], spoiled["outcome"]) == ("exited", "unlucky", "lost")
    assert spoiled["message"] in error
    assert "resumes may keep their scores" in (tmp_path / "said").read_text()


def test_a_container_whose_files_are_lost_after_its_program_has_ended_is_reported(harness, tmp_path):
    """A copy that is under way keeps the sandbox open meanwhile."""
    engine = harness("""
import contextlib, tarfile
container = start('late', 'sh', '-c', 'until test -e /large; do sleep 0.05; done')
def slow_archive():
    large = tarfile.TarInfo('large')
    large.size = 8 << 20
    yield large.tobuf() + bytes(4 << 20)
    print('copying')
    sys.stdin.readline()
with contextlib.suppress(docker.errors.APIError):
    container.put_archive('/', slow_archive())
print(container.wait()['StatusCode'])
""")
    assert engine.stdout.readline() == "copying\n"
    until(lambda: any((record["agent"], record["kind"]) == ("late", "run") for record in written_records()))
    os.kill(keeper_pid(sandbox_of("late")["run_id"]), signal.SIGKILL)
    print(file=engine.stdin, flush=True)
    assert (engine.stdout.readline(), engine.wait()) == ("0\n", 75)
    assert [spoiled["outcome"] for spoiled in report_in(tmp_path)["spoiled"]] == ["files_lost"]


def test_a_start_whose_client_stops_waiting_for_room_fails_and_is_reported(harness, tmp_path, monkeypatch):
    (config := tmp_path / "config.toml").write_text("[pools.single]\nmax_running = 1\n")
    monkeypatch.setenv("GOVERNOR_CONFIG", str(config))
    script = f"""
import requests
first = start('first')
late = client.containers.create({IMAGE!r}, ['sleep', '600'], name='late')
try:
    docker.from_env(timeout=1).api.start(late.id)
except requests.Timeout:
    first.remove(force=True)
start('next')
late.reload()
print(late.status)
"""
    engine = harness(script, "--pool", "single")
    assert engine.stdout.readline() == "created\n"
    assert engine.wait() == 75
    assert [(one["container"], one["outcome"]) for one in report_in(tmp_path)["spoiled"]] == [("late", "no_room")]


def test_a_container_that_an_operator_kills_is_reported_and_not_started_again(harness, tmp_path):
    engine = harness("""
container = start('killed', restart_policy={'Name': 'always'})
print('started')
container.wait()
container.reload()
print(container.status)
""")
    assert engine.stdout.readline() == "started\n"
    output_of("kill", sandbox_of("killed")["run_id"])
    assert (engine.stdout.readline(), engine.wait()) == ("exited\n", 75)
    assert [spoiled["outcome"] for spoiled in report_in(tmp_path)["spoiled"]] == ["cancelled"]


def test_only_kills_at_a_limit_that_was_not_asked_for_are_reported_with_the_refused_hosts(harness, tmp_path):
    script = """
for container in (start('default'), start('chosen', mem_limit='40m')):
    assert container.exec_run('misbehave hog 96 sleep 60').exit_code == 137
assert container.exec_run('wget -q refused.example.test').exit_code
"""
    assert harness(script, "--memory", "48M", "--allow-host", "allowed.example.test").wait() == 0
    report = report_in(tmp_path)
    assert [(kill["container"], kill["limits"]) for kill in report["killed"]] == [("default", ["memory"])]
    assert report["denied"] == [{"host": "refused.example.test", "port": 80, "count": 1}]


def test_a_burst_is_held_and_not_killed_and_the_hold_is_reported(harness, tmp_path):
    (tmp_path / "config.toml").write_text("[pools.tight]\nmemory_bytes = '320M'\n")
    script = """
first, second = (start(name, mem_limit='280m') for name in ('first', 'second'))
assert next(first.exec_run(['sh', '-c', 'misbehave hog 180 say full sleep 200'], stream=True).output)
print('full')
assert next(second.exec_run('misbehave' + ' hog 10 sleep 0.05' * 18 + ' say grown sleep 200', stream=True).output)
"""
    engine = harness(script, "--config", tmp_path / "config.toml", "--pool", "tight")
    assert engine.stdout.readline() == "full\n"
    until(lambda: (sandbox_of("second")["held_for_s"] or 0) > 1.2, 90)
    output_of("kill", sandbox_of("first")["run_id"])
    assert engine.wait() == 75
    assert [spoiled["container"] for spoiled in report_in(tmp_path)["spoiled"]] == ["first"]
    assert "second" in [hold["container"] for hold in report_in(tmp_path)["held"]]


def test_a_killed_engine_leaves_no_process_and_the_next_one_sweeps_its_containers(harness):
    engine = harness("""
stopped = start('stopped', 'true')
stopped.wait()
running = start('running')
running.reload()
print(stopped.id, running.attrs['State']['Pid'])
sys.stdin.read()
""")
    stopped_id, pid = engine.stdout.readline().split()
    processes = [psutil.Process(int(pid)), *psutil.Process(engine.pid).children()]
    assert snapshots_of(stopped_id)
    engine.kill()
    until(lambda: all(map(is_dead, processes)))
    assert harness("assert client.containers.list(all=True) == []").wait() == 0
    assert not snapshots_of(stopped_id)


def test_under_listen_containers_last_stopped_and_only_their_user_can_connect():
    path = Path(os.environ["GOVERNOR_STATE_DIR"], "lasting.sock")
    with serving(socket_path=path) as engine, contextlib.closing(client_of(engine.docker_host)) as client:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        container = client.containers.run(IMAGE, ["sh", "-c", "echo up; sleep 600"], name="kept", detach=True)
        container.exec_run("touch /mark")
        until(lambda: container.logs() == b"up\n")
        second = subprocess.run([*GOVERNOR_DOCKER, "--listen", path], capture_output=True, text=True)
        assert second.returncode == 1 and "already" in second.stderr
    assert not path.exists()
    with serving(socket_path=path) as engine, contextlib.closing(client_of(engine.docker_host)) as client:
        container = client.containers.get("kept")
        assert (container.status, container.logs()) == ("exited", b"up\n")
        container.start()
        assert container.exec_run("test -e /mark").exit_code == 0
        container.remove(force=True)
    assert not snapshots_of(container.id)


def test_the_next_engine_removes_a_snapshot_that_the_last_one_had_no_time_to_record():
    path = Path(os.environ["GOVERNOR_STATE_DIR"], "stray.sock")
    with serving(socket_path=path) as engine, contextlib.closing(client_of(engine.docker_host)) as client:
        container = client.containers.run(IMAGE, ["sleep", "600"], name="stray", detach=True)
        with Sandbox.attach(sandbox_of("stray")["run_id"]) as box:
            box.snapshot(f"container-{container.id[:12]}-unrecorded")
    assert len(snapshots_of(container.id)) == 2
    with serving(socket_path=path) as engine, contextlib.closing(client_of(engine.docker_host)) as client:
        assert len(snapshots_of(container.id)) == 1
        client.api.start("stray")
        client.api.remove_container("stray", force=True)
    assert not snapshots_of(container.id)


def test_a_snapshot_whose_answer_was_lost_goes_with_its_container():
    engine_with_dying_keepers = """
import sys, governor, governor.cli
take = governor.AsyncSandbox.snapshot
async def take_and_die(sandbox, name):
    await take(sandbox, name)
    raise governor.SandboxGone('Its keeper has died.')
governor.AsyncSandbox.snapshot = take_and_die
sys.exit(governor.cli.main())
"""
    script = PRELUDE + "container = start('unanswered', 'true'); container.wait(); print(container.id)"
    argv = [sys.executable, "-c", engine_with_dying_keepers, "docker", "--", sys.executable, "-c", script]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 75 and "could not be kept" in done.stderr
    assert not snapshots_of(done.stdout.strip())


def test_a_container_has_half_of_the_pool_a_task_limit_and_no_budget(started):
    started(name="plain")
    limits = sandbox_of("plain")["limits"]
    pool = next(pool for pool in json_of("pool") if pool["pool"] == "docker")
    assert limits["memory_bytes"] == pool["limits"]["memory_bytes"] // 2
    assert (limits["memory_reserved_bytes"], limits["nproc"]) == (32 << 20, 4096)
    assert not limits.keys() & {"wall_seconds", "cpu_seconds", "write_bytes", "fsize_bytes", "cpu_cores"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"privileged": True}, "Privileged"),
        ({"devices": ["/dev/null:/dev/other"]}, "Devices"),
        ({"device_requests": [docker.types.DeviceRequest(count=-1, capabilities=[["gpu"]])]}, "GPU"),
        ({"pid_mode": "host"}, "PidMode"),
        ({"ports": {"53/udp": None}}, "53/udp"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(create, client, options, named):
    with pytest.raises(docker.errors.APIError, match=named):
        create(name="refused", **options)
    assert client.containers.list(all=True, filters={"name": "refused"}) == []


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/swarm/init", "{}", 501, "/swarm/init"),
        ("/containers/create", "{", 400, "JSON"),
        ("/containers/create", json.dumps({"Image": IMAGE, "Cmd": [1]}), 400, "Cmd"),
        ("/containers/create", json.dumps({"Image": IMAGE, "HostConfig": {"Memory": "1G"}}), 400, "Memory"),
        ("/containers/create?name=../up", json.dumps({"Image": IMAGE}), 400, "name"),
        pytest.param("/containers/create", " " * (4 << 20) + "{}", 413, "size", id="huge"),
    ],
)
def test_a_bad_request_gets_a_sentence(client, path, body, status, named):
    response = client.api.post(client.api.base_url + path, data=body)
    assert response.status_code == status
    assert named in response.json()["message"]


def test_a_flood_and_clients_that_never_read_grow_neither_the_engine_nor_its_logs():
    with serving() as engine, contextlib.closing(client_of(engine.docker_host)) as client:
        flood = "dd if=/dev/zero bs=1M count=200 2>/dev/null"
        container = client.containers.run(IMAGE, ["sleep", "600"], detach=True)
        before_bytes = psutil.Process(engine.pid).memory_info().rss
        stalled_id = client.api.exec_create(container.id, ["sh", "-c", flood])
        stalled = client.api.exec_start(stalled_id, socket=True)
        logged = client.containers.run(IMAGE, ["sh", "-c", f"{flood}; echo end"], detach=True)
        logged.wait()
        assert client.api.exec_inspect(stalled_id)["Running"]
        assert psutil.Process(engine.pid).memory_info().rss - before_bytes < 64 << 20
        log = b"".join(logged.logs(stream=True, follow=False))
        assert log.endswith(b"end\n") and 8 << 20 < len(log) <= 32 << 20
        stalled._sock.shutdown(socket.SHUT_RDWR)
        until(lambda: client.api.exec_inspect(stalled_id)["ExitCode"] == 0)
        for one in (container, logged):
            one.remove(force=True)
