"""What is refused. Each test shows that the server saw no connection, beside a control in which it saw one."""

import itertools
import select
import socket

import pytest
from support.waiting import until

from governor import Denial
from network.inside import fates, printed
from network.internet import OWN, PUBLIC


def curl(url, options=""):
    return f"curl -gfsS {options} '{url}'"


@pytest.mark.parametrize(("scheme", "port"), [("http", 80), ("https", 443)])
def test_a_name_that_is_not_listed_is_refused_and_never_looked_up(run, internet, scheme, port):
    refused = run(curl(f"{scheme}://other.test/hello"), "allowed.test")
    assert refused.denied == (Denial("other.test", port, 1),) and not refused.ok
    assert f"'other.test:{port}'" in refused.message and "allow_hosts" in refused.message
    assert internet.connections == internet.lookups == []
    allowed = run(curl(f"{scheme}://other.test/hello"), "other.test")
    assert (allowed.stdout, allowed.denied) == (b"hello", ())
    assert internet.connections == [(PUBLIC, port)]
    assert allowed.enforced["allow_hosts"] == "proxy"


def test_the_reply_names_the_host_and_the_field(sandbox):
    box = sandbox("allowed.test")
    assert b"other.test:80 is not in this sandbox's allow_hosts" in box.run("curl -s http://other.test").stdout
    assert fates(box, ("other.test", 80), ("other.test", 443), ("other.test", 5432)) == ["403", "reset", "reset"]


@pytest.mark.parametrize(
    ("url", "refusing", "allowing"),
    [
        ("http://allowed.test:8080", "allowed.test", "allowed.test:8080"),
        ("https://allowed.test", "allowed.test:8443", "allowed.test:443"),
        ("https://allowed.test", "*.allowed.test", "*"),
        ("https://www.allowed.test", "allowed.test", "*.allowed.test"),
        ("http://notallowed.test", "*.allowed.test", "NotAllowed.test."),
        ("http://allowed.test:8080", "other.test:*", "allowed.test:*"),
        ("http://www.allowed.test:8080", "*", "*.allowed.test:*"),
        (f"http://{PUBLIC}", "*", PUBLIC),
        (f"http://{PUBLIC}:8080", "*:8080", "*:*"),
        ("http://[2001:db8::7]", "*:80", "*:*"),
        ("http://[2001:db8::7]", "*", "[2001:db8:0::7]"),
    ],
)
def test_an_entry_opens_no_more_than_it_names(run, internet, url, refusing, allowing):
    assert run(curl(f"{url}/hello"), refusing).denied and internet.connections == []
    assert run(curl(f"{url}/hello"), allowing).stdout == b"hello" and len(internet.connections) == 1


def test_host_ports_alone_open_no_name(run, internet):
    assert run(curl("http://allowed.test/hello"), host_ports=[8080]).denied and internet.connections == []
    assert run("curl -s localhost:8080/hello", host_ports=[8080]).stdout == b"hello" and internet.connections


def test_a_name_that_leads_to_a_loopback_or_link_local_address_is_refused_even_if_listed(sandbox, internet):
    addresses = ["127.0.0.1", "127.9.9.9", "0.0.0.0", "169.254.169.254", "::1", "::", "fe80::1"]
    addresses += ["::ffff:127.0.0.1", "64:ff9b::a9fe:a9fe"]
    internet.names = {f"n{index}.test": [address] for index, address in enumerate(addresses)}
    internet.names["mixed.test"] = [PUBLIC, "127.0.0.1"]
    box = sandbox(*internet.names, "allowed.test")
    for name in internet.names:
        assert box.run(curl(f"http://{name}/hello")).denied == (Denial(name, 80, 1),)
        assert box.run(curl(f"https://{name}/hello")).denied == (Denial(name, 443, 1),)
    assert internet.connections == []
    assert box.run(curl("http://allowed.test/hello")).ok and internet.connections


def test_a_name_that_leads_to_a_private_address_or_to_the_host_must_be_listed(sandbox, internet):
    addresses = ["10.1.2.3", "172.31.0.1", "192.168.0.1", "100.127.0.1", "fd00::1", OWN]
    internet.names = {f"n{index}.corp.test": [address] for index, address in enumerate(addresses)}
    by_wildcard, by_name = sandbox("*", "*.corp.test", "*:*"), sandbox("*", *internet.names)
    for name in internet.names:
        assert b"must list it by name" in by_wildcard.run(f"curl -s http://{name}/hello").stdout
    assert fates(by_wildcard, *((address, 80) for address in addresses)) == ["403"] * len(addresses)
    assert internet.connections == []
    for name in internet.names:
        assert by_name.run(curl(f"http://{name}/hello")).stdout == b"hello"
    assert internet.connections == [(address, 80) for address in addresses]


@pytest.mark.parametrize("wildcard", ["*", "*:*"])
def test_no_spelling_of_an_address_gets_past_a_wildcard(sandbox, internet, wildcard):
    own = ["127.0.0.1", "2130706433", "0x7f000001", "0177.0.0.1", "127.1", "0", "::1", "::ffff:7f00:1"]
    own += ["localhost", "a.localhost."]
    outside = ["169.254.169.254", "2851995902", "::ffff:a9fe:a9fe", "64:ff9b::7f00:1", "192.0.0.1", "28.130.0.1"]
    box = sandbox(wildcard)
    assert fates(box, *((host, 80) for host in own)) == ["ECONNREFUSED"] * len(own)
    assert fates(box, *((host, 80) for host in outside)) == ["403"] * len(outside)
    assert internet.connections == internet.lookups == []
    assert fates(box, ("a.test", 80)) == ["200"] and internet.connections


def test_the_address_that_was_checked_is_the_one_that_is_dialled(run, internet):
    answers = itertools.chain([[PUBLIC]], itertools.repeat(["127.0.0.1"]))
    internet.names["allowed.test"] = lambda kind: next(answers) if kind == 1 else []
    assert run(curl("http://allowed.test/hello"), "allowed.test").ok
    assert run(curl("http://allowed.test/hello"), "allowed.test").denied
    assert internet.connections == [(PUBLIC, 80)]


def test_a_name_that_changes_its_address_is_checked_again(sandbox, internet):
    """The client keeps the address that it was given, and asks no resolver again."""
    box = sandbox("allowed.test")
    [address] = printed(box, "print(socket.gethostbyname('allowed.test'))")
    assert fates(box, (address, 80)) == ["200"]
    internet.names["allowed.test"] = ["169.254.169.254"]
    until(lambda: fates(box, (address, 80)) == ["403"])
    internet.names["allowed.test"] = ["203.0.113.9"]
    until(lambda: fates(box, (address, 80)) == ["200"])
    assert {address for address, _ in internet.connections} == {PUBLIC, "203.0.113.9"}


def test_no_request_on_a_connection_leads_it_to_another_host(sandbox, internet):
    internet.names["other.test"] = ["203.0.113.9"]
    code = """
        everything(send(get("/hello") + get("http://other.test/hello", "Host: other.test", "Connection: close")))
    """
    printed(sandbox("allowed.test"), code)
    assert internet.connections == [(PUBLIC, 80)] and "other.test" not in internet.lookups


def test_a_redirect_is_checked_too(run, internet):
    command = curl("http://allowed.test/moved/other.test", "-L")
    assert run(command, "allowed.test").denied == (Denial("other.test", 80, 1),) and len(internet.connections) == 1
    assert run(command, "*.test").stdout == b"hello" and len(internet.connections) == 3


def test_no_udp_and_no_ping_gets_out(sandbox):
    box = sandbox("*:*")
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((PUBLIC, 0))
        code = f"""
            sock = socket.socket(type=socket.SOCK_DGRAM)
            sock.connect({server.getsockname()})
            sock.send(b"out")
            try:
                sock.recv(1)
            except ConnectionRefusedError:
                print("refused")
        """
        assert printed(box, code) == ["refused"]
        assert not select.select([server], [], [], 0)[0]
    assert box.run("ping -c1 -W0.2 allowed.test").exit_code == 1 and box.run("ping -c1 127.0.0.1").ok


def test_a_sandbox_that_opens_nothing_has_no_route_and_no_names(sandbox, internet):
    assert fates(sandbox(), ("allowed.test", 80), (PUBLIC, 80)) == ["no-answer", "ENETUNREACH"]
    assert internet.connections == internet.lookups == []


def test_a_place_that_is_allowed_but_down_fails_at_once_and_is_no_denial(run, internet):
    internet.names["gone.test"] = None
    # curl's 6 is for a name that doesn't resolve, and a time-out would be 28.
    gone = run("curl -m 60 http://gone.test", "gone.test")
    assert (gone.exit_code, gone.denied) == (6, ())
    down = run("curl -m 60 http://allowed.test:81", "allowed.test:81")
    assert down.exit_code in (7, 55, 56) and down.denied == ()
    assert "allowed.test:81 could not be reached: Connection refused" in down.message
