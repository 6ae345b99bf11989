"""Reaching a live `governor run` from a second terminal."""

import json
import os
import signal
import socket
import subprocess
from subprocess import PIPE

import pytest
from support import checkouts
from support.callers import GOVERNOR, call, environment
from support.command import keeper_pid, live_runs, output_of, status_of, written_records
from support.policies import strict
from support.programs import FIXTURES, MIB, misbehave, survivors
from support.waiting import until

from governor import Sandbox, SandboxGone, SandboxPolicyError, Snapshot
from governor.cli import main

pytestmark = pytest.mark.slow_in_guest


class Folder:
    """A folder in which a user starts agents, and types further commands."""

    def __init__(self, path, backend):
        self.path = path
        self.backend = backend
        self.agents = []

    def start(self, *flags, script=":"):
        """Start an agent that runs the script, and then each line of its input. Return it once the script is done."""
        argv = [*GOVERNOR, "run", "--timeout", "200s", *flags, "--", "sh", "-c", f"{script}; echo ready; exec sh"]
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        known = {run["run_id"] for run in live_runs()}
        agent = subprocess.Popen(argv, env=environment(self.backend), cwd=self.path, text=True, **streams)
        self.agents.append(agent)
        assert agent.stdout.readline() == "ready\n", agent.stderr.read()
        (agent.id,) = {run["run_id"] for run in live_runs()} - known
        return agent

    def governor(self, *words, status=0, cwd=None):
        done = call([*GOVERNOR, *map(str, words)], self.backend, cwd=cwd or self.path)
        assert done.returncode == status, done.stderr
        return done


@pytest.fixture
def folder(on_disk, backend):
    (on_disk / "work" / "below").mkdir(parents=True)
    folder = Folder(on_disk / "work", backend)
    yield folder
    for agent in folder.agents:
        agent.terminate()
        agent.communicate()


@pytest.mark.backends("portable")
def test_last_is_the_only_live_run_of_the_current_folder(folder):
    assert "has none" in folder.governor("kill", "last", status=1).stderr
    plain = folder.start()
    assert "has none" in folder.governor("kill", "last", status=1, cwd=folder.path.parent).stderr
    assert folder.governor("set", "last", "--memory", "300M").stderr == f"governor: last is {plain.id}.\n"
    assert json.loads(folder.governor("show", "last", "--json").stdout)["limits"]["memory_bytes"] == 300 * MIB

    isolated = folder.start("--cow", ".")
    refusal = folder.governor("kill", "last", status=1).stderr
    assert plain.id in refusal and isolated.id in refusal
    assert isolated.id in folder.governor("kill", "last", cwd=folder.path / "below").stdout
    assert [run["run_id"] for run in live_runs()] == [plain.id]


def tell(agent, line):
    """Have the agent run a line, and return the one line that it prints."""
    agent.stdin.write(line + "\n")
    agent.stdin.flush()
    return agent.stdout.readline().strip()


def test_exec_joins_a_live_run_and_ends_with_it(folder):
    agent = folder.start("--cow", ".", "--ro", FIXTURES, script="echo theirs >/tmp/note")
    joined = folder.governor("exec", "last", "--", "sh", "-c", "cat /tmp/note; echo ours >file; exit 3", status=3)
    assert joined.stdout == "theirs\n" and tell(agent, "cat file") == "ours"
    assert not (folder.path / "file").exists()

    with Sandbox.attach(agent.id) as run:
        assert run.run(misbehave("daemon sleep 200")).ok
        until(lambda: len(survivors()) == 1)
        assert run.run(misbehave("children 2 sleep 200"), timeout=0.2).outcome == "wall_time"
        assert len(survivors()) == 1 and tell(agent, "echo alive") == "alive"
        with pytest.raises(SandboxPolicyError, match="shares that run's memory_bytes"):
            run.run("true", memory_bytes="64M")
        guest = run.start(misbehave("sleep 200"))
        assert [command["run_id"] for command in status_of(agent.id)["commands"]] == [guest.run_id]
        agent.communicate("exit 0\n")
        assert agent.returncode == 0 and not survivors()
        assert "the end of the run that it had joined" in guest.communicate().message
        with pytest.raises(SandboxGone, match="has ended"):
            run.run("true")


def test_a_guest_that_passes_the_runs_memory_limit_is_told_so(folder):
    agent = folder.start("--ro", FIXTURES, "--memory", "64M", "--kill-on", "none")
    with Sandbox.attach(agent.id) as run:
        assert run.run(misbehave("hog 8")).ok
        assert run.run(misbehave("hog 200 sleep 60")).outcome == "memory"
        assert run.run(misbehave("raise 9")).outcome == "signaled"
    assert tell(agent, "echo alive") == "alive"


@pytest.mark.backends("portable", "cgroup")
def test_by_default_a_guest_that_fills_the_memory_ends_the_run_and_both_results_say_why(start):
    agent = start(misbehave("sleep 200"), strict(), memory_bytes=64 * MIB)
    guest = Sandbox.attach(agent.run_id).run(misbehave("hog 200 sleep 60"))
    assert guest.outcome == agent.communicate().outcome == "memory"


def test_a_paused_run_stays_paused_through_a_snapshot_and_its_guest_waits(folder):
    agent = folder.start("--cow", ".", script="echo one >file")
    output_of("pause", agent.id)
    assert Snapshot.get(output_of("snapshot", agent.id).strip()).changes()[0].path.endswith("/file")
    assert status_of(agent.id)["state"] == "paused"
    argv = [*GOVERNOR, "exec", agent.id, "--", "cat", "file"]
    with subprocess.Popen(argv, env=environment(), stdout=PIPE, stderr=PIPE, text=True) as guest:
        assert "paused" in guest.stderr.readline()
        output_of("resume", agent.id)
        assert guest.stdout.read() == "one\n"
    output_of("snapshot", agent.id)
    assert tell(agent, "echo alive") == "alive"


@pytest.mark.backends("portable")
@pytest.mark.parametrize("isolation", ["--isolate", "--landlock"])
def test_the_work_of_a_live_run_is_read_and_landed_while_it_goes_on(folder, isolation):
    checkouts.sh(folder.path, "git init -qb main; echo 1 >a; git add a; git commit -qm first")
    agent = folder.start(isolation, "--cow", ".", script="echo 2 >>a")
    assert "+2" in folder.governor("diff", "last").stdout
    branch = folder.governor("branch", agent.id[:6]).stdout.strip()
    assert checkouts.sh(folder.path, f"git show {branch}:a") == "1\n2\n"
    folder.governor("apply", agent.id)
    assert "would end the run" in folder.governor("discard", agent.id, status=1).stderr
    assert folder.governor("exec", agent.id, "--", "cat", "a").stdout == "1\n2\n"
    agent.communicate("echo 3 >>a\n")
    assert (folder.path / "a").read_text() == "1\n2\n"
    folder.governor("apply", agent.id)
    assert (folder.path / "a").read_text() == "1\n2\n3\n"


@pytest.mark.backends("portable")
def test_a_run_without_a_view_or_without_cow_says_what_it_lacks(folder):
    plain = folder.start()
    assert "not isolated" in folder.governor("exec", plain.id, "--", "true", status=125).stderr
    assert "not isolated" in folder.governor("publish", plain.id, 80, status=1).stderr
    isolated = folder.start("--isolate")
    assert "--cow" in folder.governor("snapshot", isolated.id, status=1).stderr


@pytest.mark.backends("portable")
def test_a_guest_is_lost_with_the_keeper_and_so_is_its_run(folder):
    agent = folder.start("--ro", FIXTURES)
    guest = Sandbox.attach(agent.id).start(misbehave("sleep 200"))
    os.kill(keeper_pid(agent.id), signal.SIGKILL)
    assert guest.communicate().outcome == "lost" and agent.wait(60) == 125
    assert {agent.id, guest.run_id} <= {one["run_id"] for one in written_records() if one.get("outcome") == "lost"}


def serve(port):
    """Return a line of shell that starts a web server in the background, and waits until it listens."""
    return f"(/usr/bin/python3 -um http.server {port} 2>/dev/null &) | read _"


def fetch(port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        return connection.makefile("rb").read().rpartition(b"\n")[2]


@pytest.mark.backends("portable")
def test_a_runs_server_is_reached_through_published_ports(folder):
    (folder.path / "page").write_text("hello")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        chosen = taken.getsockname()[1]
        flags = ["--rw", ".", "--publish", f"{chosen}:8000"]
        assert "is in use" in folder.governor("run", *flags, "--", "touch", "ran", status=125).stderr
        assert "is in use" in folder.governor("open", *flags, status=1).stderr
    assert "twice" in folder.governor("run", *flags, "--publish", 8000, "--", "touch", "ran", status=125).stderr
    assert "--no-network" in folder.governor("run", "--publish", 80, "--", "touch", "ran", status=125).stderr
    assert not (folder.path / "ran").exists() and not live_runs()

    agent = folder.start(*flags, script=f"{serve(8000)}; {serve(8001)}")
    assert agent.stderr.readline() == f"governor: Port 8000 inside is 127.0.0.1:{chosen} on this host.\n"
    assert fetch(chosen) == fetch(int(folder.governor("publish", "last", 8001).stdout)) == b"hello"
    assert "published already" in folder.governor("publish", "last", f"{chosen}:8001", status=1).stderr
    agent.communicate("exit\n")
    with pytest.raises(ConnectionRefusedError):
        fetch(chosen)

    with Sandbox.attach(folder.governor("open", *flags).stdout.strip()) as box:  # The port is free again at once.
        box.run(serve(8000))
        page = fetch(chosen)
        box.close()
    assert page == b"hello"


@pytest.mark.parametrize("port", ["0", "65536", "web", "", ":80", "0.0.0.0:80", "1:2:3", "٨٠"])
def test_a_bad_port_is_refused_before_anything_starts(port, capsys):
    assert main(["open", "--publish", port]) == 1
    assert "is no port to publish" in capsys.readouterr().err and not live_runs()
