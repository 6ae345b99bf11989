"""The sandbox's resolver."""

import pytest

import governor
from governor import SandboxPolicyError
from network.inside import fates, printed, proxy_process, python

ASKING = """
        import struct
        def query(name, kind=1):
            labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
            return struct.pack(">6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack(">xHH", kind, 1)
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.connect((open("/etc/resolv.conf").read().split()[1], 53))
        def ask(name, kind=1):
            udp.send(query(name, kind))
            return udp.recv(512)
"""


def test_only_an_allowed_name_that_exists_leads_anywhere(sandbox, internet):
    internet.names["gone.test"] = None
    box = sandbox("allowed.test", "gone.test")
    places = [(host, 80) for host in ("allowed.test", "ALLOWED.test.", "gone.test", "other.test", "db")]
    assert fates(box, *places) == ["200", "200", "no-such-name", "403", "no-such-name"]
    assert set(internet.lookups) <= {"allowed.test", "gone.test"}


def test_a_dot_in_the_hosts_name_adds_no_domain_to_a_short_name(sandbox, internet):
    box = sandbox("mirror", "nas.home.arpa", hostname="agent.corp.test")
    assert fates(box, ("mirror", 80), ("db", 80), ("nas.home.arpa", 80)) == ["200", "no-such-name", "200"]


def test_no_kind_of_query_for_a_refused_name_leaves_the_sandbox(sandbox, internet):
    """A query goes to the gateway whichever server it is addressed to."""
    code = f"""{ASKING}
        for server in ("192.0.0.1", "203.0.113.53"):
            udp.connect((server, 53))
            for kind in (1, 2, 5, 12, 15, 16, 28, 33, 65, 252, 255):
                print(ask("secret.other.test", kind)[7])
    """
    assert printed(sandbox("allowed.test"), code) == (["1"] + ["0"] * 10) * 2
    assert internet.lookups == []


def test_a_query_may_come_over_tcp(sandbox):
    code = f"""{ASKING}
        sock = send((len(query("allowed.test")).to_bytes(2) + query("allowed.test")) * 2, "192.0.0.1", 53)
        sock.shutdown(socket.SHUT_WR)
        print(everything(sock) == (len(ask("allowed.test")).to_bytes(2) + ask("allowed.test")) * 2)
    """
    assert printed(sandbox("allowed.test"), code) == ["True"]


def test_a_made_up_address_passes_for_a_public_one(sandbox):
    code = "import ipaddress; print(ipaddress.ip_address(socket.gethostbyname('allowed.test')).is_global)"
    assert printed(sandbox("allowed.test"), code) == ["True"]


def test_a_flood_of_refused_names_is_bounded_and_takes_no_address_from_an_allowed_one(sandbox, internet):
    box, other = sandbox("allowed.test", "*.allowed.test"), sandbox("allowed.test")
    assert fates(other, ("allowed.test", 80)) == ["200"]
    before = proxy_process().memory_info().rss
    code = f"""{ASKING}
        first, refused = (socket.gethostbyname(name) for name in ("allowed.test", "first.test"))
        given = {{ask(f"n{{number}}.{{'x' * 60}}.test")[-4:] for number in range(20_000)}}
        print(len(given - {{socket.inet_aton(first), socket.inet_aton(refused)}}))
        print(socket.gethostbyname("allowed.test") == first, fate(first, 80), fate(refused, 80))
        print(fate("new.allowed.test", 80))
    """
    assert printed(box, code) == ["20000", "True", "200", "403", "200"]
    assert proxy_process().memory_info().rss - before < 8 << 20
    assert set(internet.lookups) == {"allowed.test", "new.allowed.test"}


def test_a_flood_of_malformed_queries_harms_no_sandbox(sandbox):
    box, other = sandbox("allowed.test"), sandbox("allowed.test")
    code = f"""{ASKING}
        import itertools, random
        chance = random.Random(1)
        for turn in itertools.count():
            data = bytearray(query("a.other.test"))
            for _ in range(chance.randrange(4)):
                data[chance.randrange(len(data))] = chance.choice([0, 63, 192, 255, chance.randrange(256)])
            udp.send(data[: chance.randrange(60)] if turn % 50 else data * 2000)
            if turn == 5000:
                print("flooding")
    """
    with box.start(python(code)) as flood:
        assert flood.stdout.readline() == b"flooding\n"
        proxy = proxy_process()
        assert fates(other, ("allowed.test", 80)) == ["200"]
    assert fates(box, ("allowed.test", 80)) == ["200"] and proxy_process() == proxy


def test_hostname_is_the_sandboxs_own_name_and_comes_before_an_allowed_one(run, sandbox, internet):
    assert run("hostname; cat /etc/hostname", hostname="db").stdout == b"db\ndb\n"
    box = sandbox("allowed.test", hostname="allowed.test")
    assert fates(box, ("allowed.test", 80)) == ["ECONNREFUSED"] and internet.connections == []
    assert box.run("true").enforced["hostname"] == "namespace"


@pytest.mark.parametrize("name", ["", "a b", "db\n", "10.0.0.1", "[::1]", "a" * 60 + ".b" * 3, "b\u00fccher", 7])
def test_a_hostname_that_no_host_can_have_is_refused(name):
    with pytest.raises(SandboxPolicyError, match="hostname takes a name"):
        governor.SANDBOX_WORKSPACE.replace(hostname=name)
