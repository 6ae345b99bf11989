"""host_ports and publish."""

import asyncio
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import governor
from governor import SandboxPolicyError
from network.internet import BLOCK

SERVER = "/usr/bin/python3 -S -u -m http.server 8000 --bind {}"


def fetch(port, path="file"):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", timeout=60) as reply:
        return reply.read()


def serve(box, address="127.0.0.1"):
    box.write("file", BLOCK)
    server = box.start(SERVER.format(address))
    assert b"Serving" in server.stdout.readline()
    return server


def test_only_the_listed_ports_of_the_hosts_loopback_appear(run, internet):
    assert run("curl -s localhost:80/hello", host_ports=[8080]).exit_code == 7 and internet.connections == []
    result = run("curl -s localhost/hello 127.0.0.1:8080/hello [::1]:8080/hello", host_ports=[80, 8080])
    assert result.stdout == b"hello" * 3 and result.enforced["host_ports"] == "proxy"
    assert internet.connections == [("127.0.0.1", 80), ("127.0.0.1", 8080), ("127.0.0.1", 8080)]


@pytest.mark.parametrize(("address", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)])
def test_what_a_run_sends_just_before_it_exits_arrives(run, address, family):
    with socket.create_server((address, 0), family=family) as server:
        port = server.getsockname()[1]
        assert run(f"echo last words >/dev/tcp/127.0.0.1/{port}", host_ports=[port]).ok
        server.settimeout(30)
        with server.accept()[0] as connection:
            assert connection.recv(100, socket.MSG_WAITALL) == b"last words\n"


def test_a_host_port_with_no_server_fails_at_once(run):
    assert run("curl -s localhost:81", host_ports=[81]).exit_code in (7, 52, 55, 56)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "0.0.0.0"])
def test_a_published_port_leads_inside(sandbox, address):
    box = sandbox()
    port = box.publish(8000)
    with pytest.raises(OSError):
        fetch(port)
    with serve(box, address):
        assert fetch(port) == BLOCK and box.publish(8000) == port
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("198.51.100.1", port))


def test_each_sandbox_has_its_own_and_it_takes_many_connections(sandbox):
    first, second = sandbox(), sandbox("allowed.test")
    with serve(first), serve(second), ThreadPoolExecutor(4) as threads:
        first.write("name", "first")
        second.write("name", "second")
        ports = [first.publish(8000), second.publish(8000)]
        assert list(threads.map(lambda port: fetch(port, "name"), ports * 80)) == [b"first", b"second"] * 80


def test_publishing_opens_no_way_out(sandbox, internet):
    box = sandbox()
    port = box.publish(8000)
    assert box.run(f"curl -s http://allowed.test/hello || curl -s localhost:{port} localhost:80").exit_code == 7
    assert internet.connections == []


def test_closing_a_sandbox_closes_its_connections_and_its_published_ports(sandbox, internet):
    box = sandbox("allowed.test")
    port = box.publish(8000)
    with serve(box), box.start("curl -sN http://allowed.test/silence") as client:
        client.stdout.readline()
        with socket.create_connection(("127.0.0.1", port), timeout=30) as visitor:
            assert fetch(port) == BLOCK
            box.close()
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
            assert visitor.recv(1) == b"" and internet.client_left.wait(30)
    with pytest.raises(governor.SandboxGone):
        box.publish(8000)


def test_asyncio_and_an_attached_sandbox_publish_too(sandbox):
    async def publish(box_id):
        async with await governor.AsyncSandbox.attach(box_id) as attached:
            return await attached.publish(8000)

    box = sandbox()
    with serve(box):
        assert fetch(asyncio.run(publish(box.id))) == BLOCK


def test_publish_needs_a_port_and_a_closed_network(sandbox):
    box = sandbox()
    for port in (0, 65536, "http", None, True):
        with pytest.raises(SandboxPolicyError, match="port"):
            box.publish(port)
    with pytest.raises(SandboxPolicyError, match="deny_network"):
        sandbox(deny_network=False).publish(8000)


def test_a_bare_bwrap_command_cant_hold_an_opened_network(policy):
    for opened in (policy("allowed.test"), policy(host_ports=[80])):
        with pytest.raises(SandboxPolicyError, match="run_sandboxed"):
            governor.wrap_with_bubblewrap(["true"], opened)
