"""A container's life, through docker-py and `docker`."""

import signal
import socket
import time

import docker
import pytest
from support.engines import IMAGE
from support.waiting import until

# Under Docker the main program is PID 1, which gets only the signals that it has a handler for.
ENDS_ON_TERM = "trap 'exit 7' TERM; echo ready; while true; do sleep 0.05; done"
MS = 10**6
SLOW_S = 240  # In an emulated guest on a busy host, Docker can take most of a minute for one start or one check.


def state_of(container):
    container.reload()
    return container.attrs["State"]


def when_ready(container):
    until(lambda: b"ready" in container.logs())
    return container


def refusal_of(call, *arguments, **options):
    with pytest.raises(docker.errors.APIError) as caught:
        call(*arguments, **options)
    return caught.value.status_code, caught.value.explanation


def test_a_container_runs_with_its_settings_and_keeps_its_exit_code_and_streams(create):
    script = 'echo "$A $(pwd) $(whoami) $(hostname)"; echo bad >&2; exit 3'
    container = create(script, environment={"A": "a b"}, working_dir="/new/place", user="app", hostname="box")
    assert container.status == "created"
    container.start()
    assert container.wait()["StatusCode"] == 3
    assert container.logs(stderr=False) == b"a b /new/place app box\n"
    assert container.logs(stdout=False) == b"bad\n"
    assert (state_of(container)["Status"], state_of(container)["ExitCode"]) == ("exited", 3)


def test_docker_run_carries_all_three_streams_and_removes_the_container(cli, client):
    done = cli(
        "run", "--rm", "-i", "--name", "brief", IMAGE, "sh", "-c", "cat; echo e >&2; exit 4", input="in", check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (4, "in", "e\n")
    assert client.containers.list(all=True, filters={"name": "brief"}) == []


def test_docker_run_gives_a_terminal(cli):
    assert cli("run", "--rm", "-t", IMAGE, "sh", "-c", "test -t 0 && test -t 1 && echo $TERM").stdout == "xterm\n"


@pytest.mark.parametrize(("program", "status"), [("missing", 127), ("/etc/passwd", 126)])
def test_a_program_that_cannot_start_gives_the_shells_status(cli, program, status):
    done = cli("run", "--rm", IMAGE, program, check=False)
    assert done.returncode == status
    assert program in done.stderr


def test_files_last_from_one_start_to_the_next_and_processes_do_not(started):
    container = started("echo run >>/count; " + ENDS_ON_TERM)
    when_ready(container).exec_run(["sh", "-c", "sleep 555 >/dev/null 2>&1 &"])
    container.stop()
    assert state_of(container)["ExitCode"] == 7
    container.start()
    until(lambda: container.logs().count(b"ready") == 2)
    assert container.exec_run("cat /count").output == b"run\nrun\n"
    assert b"sleep 555" not in container.exec_run("ps").output


def test_stop_kills_a_program_that_ignores_it(started):
    container = when_ready(started("trap '' TERM; echo ready; sleep 600"))
    container.stop(timeout=0)
    assert state_of(container)["ExitCode"] == 137


def test_kill_sends_the_signal_that_is_named(started):
    container = when_ready(started("trap 'exit 9' USR1; " + ENDS_ON_TERM))
    assert refusal_of(container.kill, "NOPE")[0] == 400
    container.kill(signal.SIGUSR1)
    assert container.wait()["StatusCode"] == 9
    assert refusal_of(container.kill)[0] == 409


@pytest.mark.parametrize("program", [["sleep", "600"], ["sh", "-c", "echo once >>/log; exec tail -f /dev/null"]])
def test_a_command_that_kills_everything_leaves_an_idle_container_running(started, program):
    container = started(program)

    def is_idle():
        return any(row[-1] in ("sleep 600", "tail -f /dev/null") for row in container.top()["Processes"])

    until(is_idle)
    container.exec_run(["sh", "-c", "kill -9 -1"])
    until(is_idle)
    assert container.exec_run(["sh", "-c", "touch /log; wc -l </log"]).output == (b"1\n" if "sh" in program else b"0\n")
    assert state_of(container)["Running"]


def test_a_paused_container_takes_no_command_and_can_be_removed_only_by_force(started, client):
    container = started()
    container.pause()
    assert state_of(container)["Status"] == "paused"
    assert refusal_of(container.exec_run, "true")[0] == 409
    container.unpause()
    assert container.exec_run("true").exit_code == 0
    container.pause()
    assert refusal_of(container.remove)[0] == 409
    container.remove(force=True)
    assert refusal_of(client.containers.get, container.id)[0] == 404


def test_a_container_is_found_by_name_id_and_filter(create, started, client):
    first = create(name="first-of-two", labels={"pair": "1"})
    second = started(labels={"pair": "2"})

    def found(**filters):
        rows = client.api.containers(all=True, filters={"label": "pair"} | filters)
        return [row["Id"] for row in rows]

    assert found() == [second.id, first.id]
    assert found(label="pair=1") == found(status="created") == found(name="of-two$") == [first.id]
    assert [row["Id"] for row in client.api.containers(filters={"label": "pair"})] == [second.id]
    assert refusal_of(create, name="first-of-two")[0] == 409
    first.rename("renamed")
    assert client.containers.get("renamed").id == client.containers.get(first.id[:12]).id == first.id
    assert refusal_of(client.containers.get, "first-of-two")[0] == 404
    assert client.containers.prune({"label": "pair"})["ContainersDeleted"] == [first.id]


def test_logs_are_followed_cut_and_stamped(started):
    container = started("seq 3; until test -e /go; do sleep 0.05; done; echo last")
    until(lambda: container.logs() == b"1\n2\n3\n")
    following = container.logs(stream=True, follow=True, tail=1)
    assert next(following) == b"3\n"
    container.exec_run("touch /go", detach=True)
    assert list(following) == [b"last\n"]
    assert container.logs(tail=0) == b""
    assert container.logs(tail=1, timestamps=True).endswith(b"Z last\n")
    assert container.logs(since=time.time() + 600) == b""


def test_health_follows_the_check(started):
    container = started(healthcheck={"test": "cat /well", "interval": 50 * MS, "retries": 2})
    until(lambda: state_of(container)["Health"]["Status"] == "unhealthy", SLOW_S)
    container.exec_run(["sh", "-c", "echo fine >/new; mv /new /well"])
    until(lambda: state_of(container)["Health"]["Status"] == "healthy", SLOW_S)
    assert state_of(container)["Health"]["Log"][-1]["Output"] == "fine\n"


def test_a_restart_policy_tries_as_often_as_it_says(started):
    container = started("echo try; exit 1", restart_policy={"Name": "on-failure", "MaximumRetryCount": 2})
    until(lambda: state_of(container)["Status"] == "exited" and container.attrs["RestartCount"] == 2, SLOW_S)
    assert container.logs() == b"try\n" * 3


def test_a_published_port_serves_until_the_container_goes(started):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        chosen = probe.getsockname()[1]
    places = [("127.0.0.1", chosen), ("127.0.0.1",)]
    container = started("echo page >/srv/index.html; httpd -f -p 8000 -h /srv", ports={"8000/tcp": places})
    ports = {int(place["HostPort"]) for place in container.ports["8000/tcp"]}
    assert chosen in ports and len(ports) == 2

    def page_at(port):
        try:
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
                return connection.makefile("rb").read()
        except OSError:
            return b""

    until(lambda: all(page_at(port).endswith(b"page\n") for port in ports))
    assert refusal_of(started, ports={"80/tcp": ("127.0.0.1", chosen)})[0] == 500
    container.remove(force=True)
    until(lambda: not any(map(page_at, ports)))


def test_at_its_memory_limit_one_process_is_killed(started):
    container = started(mem_limit="48m", memswap_limit="48m")
    assert container.exec_run("misbehave hog 8").exit_code == 0
    assert not state_of(container)["OOMKilled"]
    survivor = container.exec_run(["sh", "-c", "misbehave hog 96 sleep 60; echo status $?"])
    assert survivor.output.endswith(b"status 137\n")
    until(lambda: state_of(container)["OOMKilled"])
    assert state_of(container)["Running"]
    container.update(mem_limit="200m", memswap_limit="200m")
    assert container.exec_run("misbehave hog 96 sleep 0.3").exit_code == 0


def test_stats_and_top_show_what_runs(started):
    container = started(["sleep", "601"], mem_limit="64m")
    stats = container.stats(stream=False, one_shot=True)
    assert stats["memory_stats"]["limit"] == 64 << 20
    assert stats["pids_stats"]["current"] >= 1
    assert any("rx_bytes" in card for card in stats["networks"].values())
    assert [row[-1] for row in container.top()["Processes"]] == ["sleep 601"]


def test_events_tell_a_containers_life(create, client):
    container = create("exit 5")
    events = client.events(decode=True, since=1, filters={"container": container.id, "type": "container"})
    container.start()
    container.wait()
    container.remove()
    seen = [next(events) for _ in range(4)]
    events.close()
    assert [event["Action"] for event in seen] == ["create", "start", "die", "destroy"]
    assert seen[2]["Actor"]["Attributes"]["exitCode"] == "5"


def test_compose_waits_for_a_healthy_service_and_takes_everything_down(cli, client, tmp_path):
    (tmp_path / "compose.yaml").write_text(f"""
services:
  web:
    image: {IMAGE}
    command: sh -c 'echo served >/srv/index.html; httpd -f -h /srv'
    stop_grace_period: 0s
    healthcheck: {{test: "wget -qO- 127.0.0.1", interval: 100ms, retries: 600}}
  main:
    image: {IMAGE}
    command: sleep 600
    init: true
    depends_on: {{web: {{condition: service_healthy}}}}
""")
    compose = ("compose", "--project-name", "pair", "--project-directory", tmp_path)
    try:
        cli(*compose, "up", "--wait")
        assert cli(*compose, "exec", "-T", "main", "wget", "-qO-", "web").stdout == "served\n"
    finally:
        cli(*compose, "down")
    assert client.containers.list(all=True, filters={"label": "com.docker.compose.project=pair"}) == []
