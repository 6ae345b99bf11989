"""How refusals are reported: in the result, its message, the history and the metric."""

import asyncio
import json
import re
import socket
import sys
from subprocess import PIPE

import pytest
from support import callers
from support.waiting import until

import governor
from governor import Denial, Denied
from network.inside import python


def test_refusals_are_counted_by_place_and_a_run_that_succeeds_has_no_word_of_them(run):
    result = run("curl -s http://a.test http://b.test:81 http://A.test. https://a.test; true", "allowed.test")
    assert result.denied == (Denial("a.test", 80, 2), Denial("b.test", 81, 1), Denial("a.test", 443, 1))
    assert result.ok and "a.test" not in result.message


def test_the_agents_names_are_bounded(sandbox):
    code = """
        for host in [".".join(["z" * 60] * 4), *(f"n{number}.test" for number in range(150)), "n0.test"]:
            fate(host, 443)
        sys.exit(1)
    """
    result = sandbox("allowed.test").run(python(code))
    assert len(result.denied) == 100 and len(result.denied[0].host) == 243
    assert result.denied[1] == Denial("n0.test", 443, 2)
    assert "zzz...:443'" in result.message and "'n0.test:443'" in result.message
    assert len(result.message) < 1000 and result.message.isprintable()


def test_a_program_that_connects_and_exits_at_once_has_its_refusal(run, sandbox):
    box = sandbox("allowed.test")
    for _ in range(30):
        assert box.run(": >/dev/tcp/a.test/22").denied == (Denial("a.test", 22, 1),)
    for _ in range(10):
        assert run(": >/dev/tcp/a.test/22", "allowed.test").denied == (Denial("a.test", 22, 1),)


def test_on_event_is_told_of_the_first_refusal_of_each_place(policy):
    events = []
    with governor.Sandbox(policy("allowed.test"), on_event=events.append) as box, box.start("cat", stdin=PIPE):
        first = box.run("curl -s http://a.test http://a.test https://a.test http://allowed.test/hello")
        box.run("curl -s http://a.test http://b.test")
    assert events == [Denied("a.test", 80), Denied("a.test", 443), Denied("b.test", 80)]
    assert events[0].run_id == first.run_id

    events.clear()
    argv = ["curl", "-s", "http://a.test", "http://a.test"]
    with governor.SandboxedProcess(argv, policy("allowed.test"), on_event=events.append) as process:
        process.wait()
    assert until(lambda: events) == [Denied("a.test", 80)]


def test_a_run_that_is_ended_by_a_limit_names_them_too(sandbox):
    box = sandbox("allowed.test")
    with box.start("curl -s http://a.test; sleep 100") as command:
        command.stdout.readline()
        command.update(wall_seconds=0.01)
        result = command.wait()
    assert result.outcome == "wall_time" and "'a.test:80'" in result.message


def test_in_a_sandbox_a_refusal_is_charged_to_the_commands_that_were_running(sandbox):
    box, neighbour = sandbox("allowed.test"), sandbox("allowed.test")
    assert box.run("curl -s http://before.test").denied == (Denial("before.test", 80, 1),)
    with box.start("cat", stdin=PIPE) as bystander, neighbour.start("cat", stdin=PIPE) as stranger:
        assert box.run("curl -s http://during.test").denied == (Denial("during.test", 80, 1),)
        bystander.stdin.close()
        stranger.stdin.close()
        assert bystander.wait().denied == (Denial("during.test", 80, 1),)
        assert stranger.wait().denied == ()
    assert box.run("true").denied == ()


def test_asyncio_gets_the_same(policy):
    async def both():
        once = await governor.run_sandboxed_async(["curl", "-s", "http://a.test"], policy("allowed.test"))
        async with governor.AsyncSandbox(policy("allowed.test")) as box:
            return once, await box.run("curl -s http://a.test")

    assert [result.denied for result in asyncio.run(both())] == [(Denial("a.test", 80, 1),)] * 2


@pytest.fixture
def state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path_factory.mktemp("s")))


def test_the_history_has_them_and_the_metric_counts_each_once(state, policy, spawn):
    with governor.Sandbox(policy("allowed.test"), agent="asker") as box, box.start("cat", stdin=PIPE):
        result = box.run("curl -s http://a.test http://a.test http://b.test")
    shown = json.loads(callers.call([*callers.GOVERNOR, "show", result.run_id, "--json"]).stdout)
    assert shown["denied"] == [{"host": "a.test", "port": 80, "count": 2}, {"host": "b.test", "port": 80, "count": 1}]

    spawn([*callers.GOVERNOR, "serve", "--listen", "127.0.0.1:9464"])
    until(lambda: socket.socket().connect_ex(("127.0.0.1", 9464)) == 0)

    def counted():
        page = callers.call(["curl", "-s", "127.0.0.1:9464/metrics"]).stdout
        assert "a.test" not in page
        return float(re.search(r'^governor_network_denials_total{agent="asker".* (.*)$', page, re.MULTILINE)[1])

    assert until(counted) == 3  # A new counter shows 0 at first.


COMMAND = "curl -s http://allowed.test/hello localhost:8080/hello; curl -fs http://other.test"


@pytest.mark.parametrize("given_by", ["flags", "config"])
def test_the_command_opens_the_network(internet, tmp_path, given_by):
    config = tmp_path / "config.toml"
    config.write_text(
        'version = 1\n[profiles.web]\nextends = "workspace"\nallow_hosts = ["allowed.test"]\nhost_ports = [8080]\n'
    )
    flags = ["--profile", "workspace", "--allow-host", "allowed.test", "--host-port", "8080"]
    flags = flags if given_by == "flags" else ["--profile", "web"]
    argv = [*callers.GOVERNOR, "run", *flags, "--", "sh", "-c", COMMAND]
    done = callers.call(argv, env={"GOVERNOR_CONFIG": config})
    assert (done.stdout, done.returncode) == ("hellohello", 22)
    assert "'other.test:80'" in done.stderr


def test_the_command_names_the_refused_hosts_of_a_run_that_succeeds(internet):
    script = "curl -s 169.254.169.254 https://a.test https://a.test b.test:81 >/dev/null; true"
    done = callers.call([*callers.GOVERNOR, "run", "--allow-host", "allowed.test", "--", "sh", "-c", script])
    assert done.returncode == 0
    assert "refused 169.254.169.254, a.test, b.test:81. To allow a host, pass --allow-host a.test," in done.stderr


def test_a_batch_job_opens_the_network(internet, tmp_path):
    job = {"id": "a", "argv": ["sh", "-c", COMMAND]}
    job["policy"] = {"allow_hosts": ["allowed.test"], "host_ports": [8080]}
    (tmp_path / "jobs.jsonl").write_text(json.dumps(job))
    done = callers.call(
        [sys.executable, "-m", "governor", "batch", "jobs.jsonl", "--out", "results.jsonl", "--profile", "workspace"],
        cwd=tmp_path,
    )
    assert (tmp_path / "results.jsonl").exists(), done.stderr
    record = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[-1])
    assert record["denied"] == [{"host": "other.test", "port": 80, "count": 1}]
    assert len(internet.connections) == 2
