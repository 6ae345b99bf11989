"""The entries of allow_hosts, and the names and addresses that they match."""

import socket

import pytest
from hypothesis import strategies as st

from governor import SANDBOX_STRICT, SandboxPolicyError
from governor._policy.hosts import AllowList, canonical_host, forbidden_kind
from unit.seeded import for_all

LABELS = st.text("abz019-_", max_size=8).map(lambda rest: "a" + rest)
NAMES = st.lists(LABELS, min_size=1, max_size=4).map(".".join)
PORTS = st.integers(1, 65535)


def match(entries, text, port=443):
    host = canonical_host(text)
    return host and AllowList(SANDBOX_STRICT.replace(allow_hosts=entries).allow_hosts).match(host, port)


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("https://example.com/simple/", "Write 'example.com'."),
        ("http://me:pw@example.com:8080", "Write 'example.com:8080'."),
        ("example.com/path", "Write 'example.com'."),
        ("a*.example.com", "Write '*.example.com'."),
        ("*example.com", "Write '*.example.com'."),
        (".example.com", "Write '*.example.com'."),
        ("a.com, b.com", "Write 'a.com', 'b.com'."),
        (" example.com\n", "Write 'example.com'."),
        ("2001:db8::1", "Write '[2001:db8::1]'."),
        *((entry, "'*.example.com' for its subdomains") for entry in ("", " ", "example.*", "a..b", "a\0b", "*.")),
        *((entry, "not a host's name") for entry in ("2130706433", "0x7f.1", "010.0.0.1", "*.1.2.3.4", "a" * 64)),
        *((entry, "from 1 to 65535") for entry in ("a.com:0", "a.com:65536", "a.com:", "a.com:*1", "a.com:\u0663")),
        *((entry, "use host_ports") for entry in ("localhost:11434", "127.0.0.1", "[::1]:80", "[::ffff:127.0.0.1]")),
        ("169.254.169.254", "link-local"),
        ("0.0.0.0", "unspecified"),
        ("10.0.0.0/8", "not a URL or a range"),
        ("stra\u00dfe.example", "xn--"),
        pytest.param("a." * 1_000_000, "at most 253", id="huge"),
        (None, "must hold names"),
    ],
)
def test_a_bad_entry_is_an_error_that_gives_the_right_spelling(entry, advice):
    with pytest.raises(SandboxPolicyError, match="allow_hosts") as caught:
        SANDBOX_STRICT.replace(allow_hosts=[entry])
    assert advice in str(caught.value) and len(str(caught.value)) < 600


@pytest.mark.parametrize("ports", [[0], [65536], [True], [1.5], ["http"], range(1, 200)])
def test_bad_host_ports_are_an_error(ports):
    with pytest.raises(SandboxPolicyError, match="host_ports"):
        SANDBOX_STRICT.replace(host_ports=ports)


def test_a_name_outside_ascii_matches_as_clients_send_it():
    assert match(["B\u00fccher.example"], "xn--bcher-kva.example") == "listed"
    assert match(["*.b\u00fccher.example"], "www.xn--bcher-kva.example") == "wildcard"


@for_all(NAMES, PORTS)
def test_an_empty_list_allows_nothing(name, port):
    assert not match([], name, port)


@for_all(NAMES, NAMES, PORTS)
def test_a_name_allows_itself_on_the_web_ports_and_nothing_else(name, other, port):
    for spelling in (name, name.upper(), name + "."):
        assert match([spelling], name, 80) == match([name], spelling, 443) == "listed"
    assert bool(match([name], name, port)) == (port in (80, 443))
    assert not any(match([name], text) for text in (f"{other}.{name}", f"{name}.{other}", other + name, name + other))


@for_all(NAMES, PORTS, PORTS)
def test_an_entry_with_a_port_allows_only_that_port(name, port, asked):
    assert match([f"{name}:{port}"], name, port)
    assert all(bool(match([f"{name}:{port}"], name, other)) == (other == port) for other in (asked, 80, 443))


@for_all(NAMES, NAMES, NAMES)
def test_a_wildcard_allows_subdomains_only(name, prefix, other):
    assert match([f"*.{name}"], f"{prefix}.{name}") == match(["*"], name) == "wildcard"
    assert not match([f"*.{name}"], name)
    for text in (other, prefix + name, f"{name}.{other}"):
        assert bool(match([f"*.{name}"], text)) == text.endswith(f".{name}")


@for_all(st.ip_addresses())
def test_an_address_is_allowed_only_by_listing_it(address):
    text = f"[{address.exploded}]" if address.version == 6 else str(address)
    assert not match(["*"], text)
    if not forbidden_kind(str(address)):
        assert match([text], text) == "listed"


@for_all(st.lists(st.tuples(st.sampled_from(["{}", "0{:o}", "0x{:x}", "0X{:X}"]), st.integers(0, 300)), min_size=1))
def test_no_other_spelling_of_an_address_passes_for_a_name(parts):
    text = ".".join(form.format(number) for form, number in parts[:4])
    assert not match(["*"], text)
    if canonical_host(text):
        assert socket.inet_ntoa(socket.inet_aton(text)) == text


@for_all(st.text() | st.text("a1.:*[]/@% \0\n\u212a"), examples=300)
def test_any_text_is_a_clear_error_or_an_entry_and_has_at_most_one_spelling(text):
    try:
        AllowList(SANDBOX_STRICT.replace(allow_hosts=[text]).allow_hosts)
    except SandboxPolicyError as error:
        assert str(error).isprintable()
    if host := canonical_host(text):
        assert set(host) <= set("abcdefghijklmnopqrstuvwxyz0123456789-_.:")
        assert canonical_host(f"[{host}]" if ":" in host else host) == host
