"""What is refused. Each test shows that the server saw no connection, beside a control in which it saw one."""

import itertools
import json

import pytest
from support.waiting import until

from governor import Denial
from network.inside import printed, python
from network.internet import OWN, PUBLIC


def curl(url, options=""):
    return f"curl -gfsS --noproxy '' {options} '{url}'"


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
    code = "import urllib.request; urllib.request.urlopen('https://other.test')"
    assert b"403 other.test:443 is not in this sandbox's allow_hosts" in box.run(python(code)).stderr


@pytest.mark.parametrize(
    ("url", "refusing", "allowing"),
    [
        ("http://allowed.test:8080", "allowed.test", "allowed.test:8080"),
        ("https://allowed.test", "allowed.test:8443", "allowed.test:443"),
        ("https://allowed.test", "*.allowed.test", "*"),
        ("https://www.allowed.test", "allowed.test", "*.allowed.test"),
        ("http://notallowed.test", "*.allowed.test", "NotAllowed.test."),
        (f"http://{PUBLIC}", "*", PUBLIC),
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
    by_wildcard, by_name = sandbox("*", "*.corp.test"), sandbox("*", *internet.names)
    for name in internet.names:
        assert b"must list it by name" in by_wildcard.run(f"curl -s http://{name}/hello").stdout
    assert internet.connections == []
    for name in internet.names:
        assert by_name.run(curl(f"http://{name}/hello")).stdout == b"hello"
    assert internet.connections == [(address, 80) for address in addresses]


def test_no_spelling_of_an_address_gets_past_a_wildcard(sandbox, internet):
    hosts = ["127.0.0.1", "2130706433", "0x7f000001", "0177.0.0.1", "127.1", "0", "[::1]", "[::ffff:7f00:1]"]
    hosts += ["localhost", "a.localhost.", "169.254.169.254", "3405803783", "a.test%00", "a.test\0.b.test"]
    box = sandbox("*")
    code = "for host in {!r}: print(response(send(connect(host + ':80')), 'CONNECT').status)"
    assert printed(box, code.format(hosts)) == ["403"] * (len(hosts) - 1) + ["400"]
    assert internet.connections == []
    assert printed(box, code.format(["a.test"])) == ["200"] and until(lambda: internet.connections)


def test_the_address_that_was_checked_is_the_one_that_is_dialled(run, internet):
    answers = itertools.chain([[PUBLIC]], itertools.repeat(["127.0.0.1"]))
    internet.names["allowed.test"] = lambda kind: next(answers) if kind == 1 else []
    assert run(curl("http://allowed.test/hello"), "allowed.test").ok
    assert run(curl("http://allowed.test/hello"), "allowed.test").denied
    assert internet.connections == [(PUBLIC, 80)]


def test_each_request_on_a_connection_is_checked(sandbox, internet):
    internet.names["other.test"] = ["203.0.113.9"]
    code = """
        sock = send(get("http://allowed.test/hello") * 2 + get("http://other.test/hello", "Connection: close"))
        print(*[part[:3].decode() for part in everything(sock).split(b"HTTP/1.1 ")[1:]])
    """
    assert printed(sandbox("allowed.test"), code) == ["200", "200", "403"]
    assert internet.connections == [(PUBLIC, 80)] * 2
    assert printed(sandbox("*.test"), code) == ["200"] * 3 and ("203.0.113.9", 80) in internet.connections


def test_a_redirect_is_checked_too(run, internet):
    command = curl("http://allowed.test/moved/other.test", "-L")
    assert run(command, "allowed.test").denied == (Denial("other.test", 80, 1),) and len(internet.connections) == 1
    assert run(command, "*.test").stdout == b"hello" and len(internet.connections) == 3


def test_a_host_header_cant_name_another_site(run):
    result = run(curl("http://allowed.test/echo", "-H 'Host: other.test'"), "allowed.test")
    assert json.loads(result.stdout)["headers"]["Host"] == "allowed.test"


def test_a_program_that_ignores_the_proxy_has_no_route_and_no_names(run, internet):
    urls = ("allowed.test", PUBLIC, "127.0.0.1")
    command = "; ".join(f"curl -s --noproxy '*' http://{url}/hello; echo $?" for url in urls)
    # curl's 6 is for a name that can't be looked up, 7 for a connection that fails, and a time-out would be 28.
    assert run(command, "allowed.test", PUBLIC).stdout.split() == [b"6", b"7", b"7"]
    assert internet.connections == internet.lookups == []
    assert run(command, deny_network=False).stdout.split() == [b"hello0"] * 3 and len(internet.connections) == 3


def test_a_place_that_is_allowed_but_down_is_no_denial(run, internet):
    internet.names["gone.test"] = None
    result = run("curl -s http://gone.test http://allowed.test:81", "gone.test", "allowed.test:81")
    assert b"gone.test:80 could not be looked up" in result.stdout
    assert b"allowed.test:81 could not be reached: Connection refused" in result.stdout
    assert result.denied == ()
