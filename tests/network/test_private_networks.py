"""`Network`."""

import asyncio
import contextlib
import threading
from subprocess import PIPE

import psutil
import pytest
from support import callers
from support.leftovers import is_dead, keeper_of
from support.waiting import until

import governor
from governor import AsyncNetwork, Denial, Network, SandboxGone, SandboxNotAvailable, SandboxPolicyError
from network.inside import fates, printed, proxy_process, python
from network.internet import PUBLIC

SERVER = """
    import socketserver, threading
    class Greeter(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(b"HTTP/1.1 200")
            self.rfile.read()
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("", 7))
    threading.Thread(target=socketserver.ThreadingTCPServer(("", 80), Greeter).serve_forever).start()
    print()
    while True:
        udp.sendto(*udp.recvfrom(100))
"""
CARDS = "print(*[name for _, name in socket.if_nameindex() if name.startswith('eth')])"


@pytest.fixture
def network():
    with Network() as network:
        yield network


@pytest.fixture
def server(sandbox):
    with contextlib.ExitStack() as stack:

        def server(*allow_hosts, **fields):
            box = sandbox(*allow_hosts, **fields)
            stack.enter_context(box.start(python(SERVER))).stdout.readline()
            return box

        yield server


def address_of(box, name):
    return printed(box, f"print(*sorted(socket.gethostbyname_ex({name!r})[2]))")


def test_members_reach_each_other_by_name_on_any_protocol(network, server, sandbox, internet):
    db, agent, outsider = server(hostname="db"), sandbox(), sandbox("*:*")
    address = network.connect(db, aliases=["db.example.test"])
    assert network.connect(agent) != address
    assert fates(agent, *((name, 80) for name in ("db", "DB.example.test", db.id, address))) == ["200"] * 4
    assert fates(agent, ("db", 81)) == ["ECONNREFUSED"]
    echo = "udp = socket.socket(type=socket.SOCK_DGRAM); udp.sendto(b'hi', ('db', 7)); print(udp.recv(9).decode())"
    assert printed(agent, echo) == ["hi"] and agent.run("ping -c1 db").ok
    assert fates(outsider, (address, 80)) == ["403"]
    assert internet.connections == internet.lookups == []


def test_a_network_gives_no_way_out(network, server, sandbox, internet):
    privileged, closed = server("allowed.test", host_ports=[8080]), sandbox()
    address = network.connect(privileged)
    network.connect(closed)
    [made_up] = address_of(privileged, "allowed.test")
    places = [("allowed.test", 80), (made_up, 80), (PUBLIC, 80), (address, 8080), (address, 53)]
    assert fates(closed, *places) == ["403"] * 3 + ["ECONNREFUSED"] * 2 and internet.connections == []
    assert closed.run("curl -s http://allowed.test").denied == (Denial("allowed.test", 80, 1),)
    assert fates(privileged, ("allowed.test", 80), ("localhost", 8080)) == ["200", "200"]


def in_namespace_of(box, script):
    """Run a script with every right over the sandbox's network, which is more than its own root has."""
    with box.start("cat", stdin=PIPE) as holder:
        path = {"PATH": "/usr/bin:/usr/sbin:/sbin:/bin"}
        return callers.call(["nsenter", "-t", holder.pid, "--net", "sh", "-c", script], env=path)


@pytest.mark.root
def test_a_member_gains_nothing_by_routing_through_another_or_taking_its_address(network, server, sandbox, internet):
    privileged, closed = server("allowed.test", PUBLIC, host_ports=[8080]), sandbox()
    address = network.connect(privileged)
    network.connect(closed)
    [made_up] = address_of(privileged, "allowed.test")
    ask = "curl -s -m 0.5 -o /dev/null -w '%{http_code} '"
    routed = f"ip route replace default via {address}; {ask} {made_up}/hello; {ask} {PUBLIC}/hello"
    assert in_namespace_of(closed, routed).stdout == "000 000 "
    # It also tries with the only address that the other's gateway can answer, and even has the other forward.
    assert in_namespace_of(privileged, "echo 1 >/proc/sys/net/ipv4/ip_forward").returncode == 0
    assert in_namespace_of(closed, f"{ask} {PUBLIC}/hello; {ask} --interface 192.0.0.2 {PUBLIC}").stdout == "000 000 "
    taken = f"ip route replace default via 192.0.0.1; ip address add {address}/32 dev eth1"
    assert in_namespace_of(closed, f"{taken}; {ask} --interface {address} {PUBLIC}/hello").stdout == "000 "
    assert internet.connections == []
    assert in_namespace_of(privileged, f"{ask} {PUBLIC}/hello").stdout == "200 "


def test_a_sandbox_may_be_on_several_and_they_stay_apart(network, server, sandbox):
    front, middle, back = sandbox(), server(hostname="middle"), server(hostname="back")
    with Network("172.20.0.0/24") as inner:
        network.connect(front)
        network.connect(middle)
        inner.connect(middle)
        assert inner.connect(back, address="172.20.0.77") == "172.20.0.77"
        assert fates(middle, ("back", 80)) == ["200"]
        assert fates(front, ("middle", 80), ("back", 80), ("172.20.0.77", 80)) == ["200", "no-such-name", "403"]
        with Network("172.20.0.0/16") as wider, pytest.raises(SandboxPolicyError, match="overlaps"):
            wider.connect(middle)
    assert fates(middle, ("back", 80)) == ["no-such-name"] and printed(middle, CARDS) == ["eth0", "eth1"]


def test_disconnect_undoes_connect(network, server, sandbox):
    db, agent = server(hostname="db"), server(hostname="agent")
    network.connect(agent)
    for _ in range(3):
        address = network.connect(db)
        assert fates(agent, ("db", 80)) == fates(db, ("agent", 80)) == ["200"]
        network.disconnect(db)
        assert fates(agent, ("db", 80)) == fates(db, ("agent", 80)) == ["no-such-name"]
        assert printed(db, CARDS) == ["eth0"]
    network.disconnect(db)
    assert network.connect(sandbox()) == address


def test_a_member_that_ends_gives_up_its_name_and_its_address(network, server, sandbox):
    agent, closed, killed = sandbox(), server(), sandbox()
    network.connect(agent)
    addresses = [network.connect(box, aliases=["db"]) for box in (closed, killed)]
    assert address_of(agent, "db") == addresses
    with killed.start("sleep 100") as command:
        keeper_of(command).kill()
    until(lambda: address_of(agent, "db") == addresses[:1])
    closed.close()
    assert network.connect(server(), aliases=["db"], address=addresses[0])
    assert address_of(agent, "db") == addresses[:1] and fates(agent, ("db", 80)) == ["200"]


def test_names_outlast_the_proxy_and_a_restore_and_a_fork_is_on_no_network(network, server, sandbox):
    db, agent = server(hostname="db"), sandbox()
    network.connect(db)
    network.connect(agent)
    proxy = proxy_process()
    proxy.kill()
    until(lambda: is_dead(proxy))
    snapshot = agent.snapshot()
    agent.restore(snapshot)
    snapshot.remove()
    assert fates(agent, ("db", 80)) == ["200"]
    with agent.fork() as fork:
        assert fates(fork, ("db", 80)) == ["no-answer"]


def test_it_ends_with_the_process_that_made_it_even_if_a_fork_of_that_lives_on(server, sandbox, spawn):
    db, agent = server(hostname="db"), sandbox()
    code = f"""
        from governor import Network, Sandbox
        network = Network()
        for box_id in {db.id, agent.id}:
            network.connect(Sandbox.attach(box_id))
        if os.fork():
            print(flush=True)
        sys.stdin.read()
    """
    maker = spawn(callers.script(code))
    maker.stdout.readline()
    assert fates(agent, ("db", 80)) == ["200"]
    maker.kill()
    until(lambda: fates(agent, ("db", 80)) == ["no-such-name"])
    until(lambda: printed(agent, CARDS) == printed(db, CARDS) == ["eth0"])


def test_networks_leave_no_descriptor_and_no_thread(sandbox):
    boxes = [sandbox(), sandbox()]

    def use():
        with Network() as network:
            for box in boxes:
                network.connect(box)

    def counts():
        return [process.num_fds() for process in processes] + [threading.active_count()]

    use()
    with boxes[0].start("sleep 100") as command:
        processes = [psutil.Process(), keeper_of(command), proxy_process()]
    before = counts()
    for _ in range(10):
        use()
    until(lambda: all(now <= then for now, then in zip(counts(), before, strict=True)))


def test_asyncio_connects_many_at_once(policy):
    async def main():
        async with AsyncNetwork() as network, contextlib.AsyncExitStack() as stack:
            boxes = [await stack.enter_async_context(governor.AsyncSandbox(policy())) for _ in range(4)]
            joins = [network.connect(box, aliases=[f"box{number}"]) for number, box in enumerate(boxes)]
            assert len(set(await asyncio.gather(*joins))) == 4
            assert (await boxes[0].run("for n in 1 2 3; do ping -c1 box$n || exit; done")).ok
            await network.disconnect(boxes[1])
            assert not (await boxes[0].run("ping -c1 box1")).ok

    asyncio.run(main())


@pytest.mark.parametrize("subnet", ["", "10.0.0.5/24", "10.0.0.0/31", "127.0.0.0/24", "fd00::/64", "0.0.0.0/0", 7])
def test_a_subnet_that_cant_be_used_is_refused(subnet):
    with pytest.raises(SandboxPolicyError, match="subnet"):
        Network(subnet)


def test_a_member_that_cant_be_connected_is_refused_and_nothing_is_left(sandbox):
    first, second = sandbox(), sandbox()
    with Network("172.20.0.0/30") as network:
        assert network.connect(first) == "172.20.0.2"
        refusals = {
            "on this network already": lambda: network.connect(first),
            "No address of 172.20.0.0/30 is free": lambda: network.connect(second),
            "Another member has": lambda: network.connect(second, address="172.20.0.2"),
            "not a host's address": lambda: network.connect(second, address="172.20.0.3"),
            "address takes": lambda: network.connect(second, address="db"),
            "must be a list": lambda: network.connect(second, aliases="db"),
            "aliases takes a name": lambda: network.connect(second, aliases=["a b"]),
            "is a Sandbox": lambda: network.connect(second.id),
            "deny_network": lambda: network.connect(sandbox(deny_network=False), address="172.20.0.1"),
        }
        for text, attempt in refusals.items():
            with pytest.raises(SandboxPolicyError, match=text):
                attempt()
        with pytest.raises(SandboxNotAvailable, match="needs bubblewrap"):
            network.connect(sandbox(use_bubblewrap=False), address="172.20.0.1")
        assert printed(second, CARDS) == []
        second.close()
        with pytest.raises(SandboxGone):
            network.connect(second, address="172.20.0.1")
    with pytest.raises(SandboxGone, match="closed"):
        network.connect(first)
