"""Changing `allow_hosts` and `host_ports` while a sandbox or a run lives."""

import asyncio
import json
from subprocess import PIPE

import pytest
from support import callers

import governor
from governor import SandboxNotAvailable, SandboxPolicyError
from network.inside import fates, printed, python

ALLOWED, OTHER = ("allowed.test", 80), ("other.test", 80)
ASKER = "for host in sys.stdin: print(fate(host.strip(), 80))"


def asked(process, host):
    process.stdin.write(f"{host}\n".encode())
    process.stdin.flush()
    return process.stdout.readline().decode().strip()


def test_a_sandbox_that_opened_with_nothing_allowed_is_opened_and_closed_again(sandbox):
    box = sandbox()
    assert fates(box, ALLOWED) == ["no-answer"] and "allow_hosts" not in box.run("true").enforced
    box.update(allow_hosts=["allowed.test"])
    assert fates(box, ALLOWED, OTHER) == ["200", "403"] and box.run("true").enforced["allow_hosts"] == "proxy"
    box.update(allow_hosts=["other.test"])
    assert fates(box, ALLOWED, OTHER) == ["403", "200"]
    box.update(allow_hosts=[])
    assert fates(box, ALLOWED, OTHER) == ["403", "403"]


def test_an_address_that_a_client_kept_from_a_refusal_works_once_its_name_is_allowed(sandbox):
    box = sandbox("allowed.test")
    [address] = printed(box, "print(socket.gethostbyname('other.test'))")
    box.update(allow_hosts=["other.test"])
    assert fates(box, (address, 80), OTHER) == ["200", "200"]


def test_when_it_returns_the_connections_that_are_no_longer_allowed_are_closed(sandbox, internet):
    internet.names["corp.test"] = ["10.1.2.3"]
    box = sandbox("allowed.test", "other.test", "corp.test", host_ports=[80, 8080])
    code = """
        places = [("allowed.test", 80), ("other.test", 80), ("corp.test", 80), ("localhost", 80), ("localhost", 8080)]
        socks = [send(get("/hello"), *place) for place in places]
        print(all(response(sock).read() == b"hello" for sock in socks))
        sys.stdin.readline()
        for sock in socks:
            print(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0, end=" ")
    """
    with box.start(python(code), stdin=PIPE) as client:
        assert client.stdout.readline() == b"True\n"
        box.update(allow_hosts=["allowed.test", "*.test:443", "*:8080"], host_ports=[8080])
        assert client.communicate(b"\n").stdout.split() == [b"True", b"False", b"False", b"False", b"True"]


def test_host_ports_come_and_go(sandbox):
    box = sandbox()
    places = [("127.0.0.1", 80), ("::1", 8080)]
    for _ in range(2):
        box.update(host_ports=[80, 8080])
        assert fates(box, *places) == ["200", "200"]
        box.update(host_ports=[8080])
        assert fates(box, *places) == ["ECONNREFUSED", "200"]


def test_a_change_that_cant_be_made_changes_nothing(sandbox):
    box = sandbox("allowed.test", memory_bytes="1G")
    with box.start(python("server = socket.create_server(('127.0.0.1', 8080)); print(); server.accept()")) as server:
        server.stdout.readline()
        with pytest.raises(SandboxPolicyError, match="8080, since a program in the sandbox listens there"):
            box.update(allow_hosts=["other.test"], host_ports=[80, 8080], memory_bytes="2G")
        with pytest.raises(SandboxPolicyError, match="share its network"):
            server.update(allow_hosts=["other.test"])
    for bad in ("other.test", ["http://other.test"], None):
        with pytest.raises(SandboxPolicyError, match="allow_hosts"):
            box.update(allow_hosts=bad)
    assert fates(box, ALLOWED, OTHER, ("127.0.0.1", 80)) == ["200", "403", "ECONNREFUSED"]
    shown = json.loads(callers.call([*callers.GOVERNOR, "show", box.id, "--json"]).stdout)
    assert shown["limits"]["memory_bytes"] == 1 << 30


def test_it_needs_a_closed_network_under_bubblewrap(sandbox):
    with pytest.raises(SandboxPolicyError, match="deny_network"):
        sandbox(deny_network=False).update(allow_hosts=["allowed.test"])
    with pytest.raises(SandboxNotAvailable, match="needs bubblewrap"):
        sandbox(use_bubblewrap=False).update(allow_hosts=["allowed.test"])


def test_a_one_off_run_changes_too(policy):
    with governor.SandboxedProcess(python(ASKER), policy(), stdin=PIPE) as process:
        assert asked(process, "allowed.test") == "no-answer"
        process.update(allow_hosts=["allowed.test"], memory_bytes="1G")
        assert [asked(process, host) for host in ("allowed.test", "other.test")] == ["200", "403"]


def test_asyncio_changes_it_and_a_fork_inherits_the_change(policy):
    async def main():
        async with governor.AsyncSandbox(policy("other.test")) as box:
            await box.update(allow_hosts=["allowed.test"])
            with governor.Sandbox.attach(box.id) as attached, attached.fork() as fork:
                assert fates(fork, ALLOWED, OTHER) == ["200", "403"]
            async with await box.fork() as fork:
                assert (await fork.run("curl -fsS http://allowed.test/hello")).ok

    asyncio.run(main())


def test_a_fork_does_not_get_back_a_host_that_an_operator_took_away(sandbox):
    box = sandbox("allowed.test", "other.test")
    callers.words([*callers.GOVERNOR, "set", box.id, "--deny-host", "other.test"])
    with box.fork() as fork:
        assert fates(fork, ALLOWED, OTHER) == ["200", "403"]


def test_the_command_shows_a_live_runs_refusals_and_allows_and_denies_hosts(policy):
    def command(*words):
        return callers.call([*callers.GOVERNOR, words[0], process.run_id, *words[1:]])

    with governor.SandboxedProcess(python(ASKER), policy("allowed.test"), stdin=PIPE) as process:
        assert asked(process, "other.test") == "403"
        assert "other.test:80" in command("show").stdout
        assert "allow_hosts is allowed.test, other.test" in command("set", "--allow-host", "other.test").stdout
        assert asked(process, "other.test") == "200"
        assert "allow_hosts is other.test" in command("set", "--deny-host", "Allowed.test.").stdout
        assert asked(process, "allowed.test") == "403"
        wrong = command("set", "--deny-host", "a.test", "--allow-host", "allowed.test")
        assert wrong.returncode and "The entries are: other.test" in wrong.stderr
        assert asked(process, "allowed.test") == "403"
