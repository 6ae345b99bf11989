"""Commands in a running container."""

import hashlib

import pytest
from support.waiting import until


@pytest.fixture
def container(started):
    return started(environment={"OF_CONTAINER": "1"}, working_dir="/srv")


def test_an_exec_inherits_the_containers_settings_or_has_its_own(container):
    script = ["sh", "-c", 'echo "$OF_CONTAINER$OWN $(pwd) $(whoami)"; echo e >&2; exit 2']
    assert container.exec_run(script, demux=True) == (2, (b"1 /srv root\n", b"e\n"))
    own = container.exec_run(script, stderr=False, environment={"OWN": "2"}, workdir="/tmp", user="other")
    assert own.output == b"12 /tmp other\n"


def test_no_output_of_a_quick_command_is_lost(container):
    assert [container.exec_run(["echo", str(n)]).output for n in range(20)] == [b"%d\n" % n for n in range(20)]


def test_large_input_and_output_pass_whole(container, cli):
    text = "".join(f"{n}\n" for n in range(500_000))
    assert cli("exec", "-i", container.id, "cat", input=text).stdout == text
    digest = hashlib.md5(text.encode()).hexdigest()
    assert cli("exec", "-i", container.id, "md5sum", input=text).stdout.split()[0] == digest


@pytest.mark.governor_only
def test_two_floods_stay_apart_and_a_background_process_can_still_write_afterwards(container):
    later = "(until test -e /go; do sleep 0.05; done; seq 100000 && touch /wrote) &"
    floods = container.exec_run(["sh", "-c", f"{later} seq 400000 >&2 & seq 500000; wait $!"], demux=True).output
    assert [text.split() for text in floods] == [[b"%d" % n for n in range(1, last + 1)] for last in (500000, 400000)]
    container.exec_run("touch /go")
    until(lambda: container.exec_run("test -e /wrote").exit_code == 0)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"cmd": "missing"}, b"missing"), ({"workdir": "/nowhere"}, b"/nowhere"), ({"user": "ghost"}, b"ghost")],
)
def test_an_exec_that_cannot_start_says_why(container, options, named):
    exit_code, output = container.exec_run(**{"cmd": "true"} | options)
    assert exit_code in (126, 127)
    assert named in output


def test_a_terminal_is_resized_and_takes_input(container, client):
    exec_id = client.api.exec_create(container.id, ["sh", "-c", "echo on; read x; stty size"], stdin=True, tty=True)
    with client.api.exec_start(exec_id, tty=True, socket=True) as stream:
        assert stream.readline() == b"on\r\n"
        client.api.exec_resize(exec_id, height=31, width=97)
        stream._sock.sendall(b"\n")
        assert stream.read().endswith(b"31 97\r\n")


def test_an_exec_and_its_background_outlive_their_client(container, client):
    container.exec_run(["sh", "-c", "(until test -e /go; do sleep 0.05; done; touch /late) >/dev/null 2>&1 &"])
    exec_id = client.api.exec_create(container.id, ["sh", "-c", "echo on; until test -e /go; do sleep 0.05; done"])
    stream = client.api.exec_start(exec_id, stream=True)
    assert next(stream) == b"on\n"
    stream.close()
    assert client.api.exec_inspect(exec_id)["Running"]
    container.exec_run("touch /go")
    until(lambda: client.api.exec_inspect(exec_id)["ExitCode"] == 0)
    until(lambda: container.exec_run("test -e /late").exit_code == 0)


def test_an_exec_ends_with_its_container(container, client):
    exec_id = client.api.exec_create(container.id, ["sh", "-c", "echo on; sleep 600"])
    stream = client.api.exec_start(exec_id, stream=True)
    assert next(stream) == b"on\n"
    container.kill()
    assert list(stream) == []
    until(lambda: client.api.exec_inspect(exec_id)["ExitCode"] == 137)


@pytest.mark.governor_only
def test_an_execs_pid_is_the_one_that_kill_takes_inside(container, client):
    exec_id = client.api.exec_create(container.id, "sleep 600")
    client.api.exec_start(exec_id, detach=True)
    assert container.exec_run(f"kill -TERM {client.api.exec_inspect(exec_id)['Pid']}").exit_code == 0
    until(lambda: client.api.exec_inspect(exec_id)["ExitCode"] == 143)
