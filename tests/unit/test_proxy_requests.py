"""How the proxy reads a request and what it passes on, and the variables on either side of it."""

import h11
import pytest
from hypothesis import strategies as st

from governor import SandboxNotAvailable
from governor._network.proxy.heads import Failure, Refusal, RequestTarget, onward_request, target_of
from governor._network.upstream import Upstreams
from governor._network.variables import callers_proxies, with_proxy
from governor._policy.hosts import canonical_host
from unit.seeded import for_all
from unit.test_allow_hosts import NAMES, PORTS

VISIBLE = st.text(st.characters(min_codepoint=0x21, max_codepoint=0x7E), min_size=1)
PIECES = ["http://", "HTTP://", "https://", "a.test", "b", "1", "80", ":", "@", "/", "\\", "?", "#", "[", "]", ".", "%"]
TARGETS = VISIBLE | st.lists(st.sampled_from(PIECES), min_size=1).map("".join)


def parsed(data):
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(data)
    return parser.next_event()


def request(method, target, *headers):
    return parsed("\r\n".join([f"{method} {target} HTTP/1.1", "Host: elsewhere.test", *headers, "", ""]).encode())


@for_all(NAMES, PORTS, VISIBLE.map(lambda text: "/" + text.replace("#", "")))
def test_a_target_is_read_as_it_was_written(name, port, path):
    assert target_of(request("CONNECT", f"{name}:{port}")) == RequestTarget(name, port, None)
    assert target_of(request("GET", f"http://{name.upper()}.:{port}{path}")) == RequestTarget(name, port, path)
    assert target_of(request("GET", f"http://decoy.test:1@{name}")) == RequestTarget(name, 80, "/")
    assert target_of(request("GET", f"http://{name}?@decoy.test")) == RequestTarget(name, 80, "/?@decoy.test")


@for_all(st.sampled_from(["GET", "CONNECT"]), TARGETS | TARGETS.map("http://".__add__), examples=400)
def test_any_target_gets_a_sound_reply_or_is_passed_on_to_the_place_that_was_checked(method, text):
    try:
        target = target_of(asked := request(method, text))
    except Failure as failure:
        client = h11.Connection(h11.CLIENT)
        client.receive_data(failure.reply())
        assert client.next_event().status_code == (403 if isinstance(failure, Refusal) else 400)
        assert str(failure).encode() in client.next_event().data
        return
    assert canonical_host(target.authority.rpartition(":")[0]) == target.host and 0 < target.port < 65536
    if target.path is not None:
        onward = parsed(h11.Connection(h11.CLIENT).send(onward_request(asked, target, for_proxy=[])))
        assert target_of(onward) == target
        assert dict(onward.headers)[b"host"].decode() == target.authority.removesuffix(":80")


@for_all(st.text(min_size=1, max_size=50), st.integers(1, 500))
def test_the_agents_text_in_a_reply_is_bounded_and_stays_on_its_line(text, times):
    refusal = Refusal(text * times, 443, "is not in allow_hosts")
    head, body = refusal.reply().split(b"\r\n\r\n")
    assert len(head.splitlines()) == 4 and body.count(b"\n") == 1 and b"allow_hosts" in body
    assert len(refusal.host) <= 253


def test_headers_for_the_proxy_stop_there_and_a_body_has_one_framing():
    sent = ["Proxy-Authorization: x", "Connection: X-Hop, Transfer-Encoding", "X-Hop: 1", "X-Kept: 2"]
    asked = request("POST", "http://a.test/", *sent, "Content-Length: 3", "Transfer-Encoding: chunked")
    assert dict(onward_request(asked, target_of(asked), None).headers) == {
        b"host": b"a.test",
        b"x-kept": b"2",
        b"transfer-encoding": b"chunked",
        b"connection": b"close",
    }


def test_no_setting_of_the_callers_proxy_reaches_the_agent():
    url = b"http://me:secret@corp:3128"
    env = dict.fromkeys([b"HTTPS_PROXY", b"ftp_proxy", b"npm_config_https_proxy", b"PIP_PROXY"], url)
    env |= {b"no_proxy": b"*", b"JAVA_TOOL_OPTIONS": b"-Xss1m -Dhttps.proxyPassword=secret", b"GOPROXY": b"direct"}
    inside = with_proxy(env, host_ports=[61080], chosen={})
    assert b"secret" not in b" ".join(inside.values())
    assert inside[b"https_proxy"] == inside[b"HTTP_PROXY"] == b"http://127.0.0.1:61081"
    assert inside[b"no_proxy"] == b"localhost,127.0.0.1,::1,0.0.0.0" and inside[b"GOPROXY"] == b"direct"
    assert inside[b"JAVA_TOOL_OPTIONS"].startswith(b"-Xss1m -Dhttp.proxyHost=127.0.0.1 ")
    assert with_proxy(env, [], chosen={b"https_proxy": b"mine"})[b"https_proxy"] == b"mine"
    assert callers_proxies(env) == {"HTTPS_PROXY": url.decode(), "no_proxy": "*"}


@pytest.mark.parametrize(
    ("exceptions", "host", "is_direct"),
    [
        *(("corp.test", host, True) for host in ("corp.test", "git.corp.test")),
        ("other.test, .CORP.test", "git.corp.test", True),
        ("corp.test:443", "corp.test", True),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("*", "a.test", True),
        ("corp.test", "notcorp.test", False),
        ("corp.test:8443", "corp.test", False),
        ("10.0.0.0/8", "11.1.2.3", False),
    ],
)
def test_the_callers_no_proxy_is_kept(exceptions, host, is_direct):
    upstreams = Upstreams({"all_proxy": "corp:3128", "NO_PROXY": exceptions})
    assert (upstreams.choose(host, 443, is_tunnel=True) is None) == is_direct


@pytest.mark.parametrize("url", ["socks5://me:secret@corp:1080", "https://me:secret@corp", "http://me:secret@corp:x"])
def test_a_proxy_that_cant_be_used_is_named_without_its_password(url):
    with pytest.raises(SandboxNotAvailable, match="HTTPS_PROXY") as caught:
        Upstreams({"HTTPS_PROXY": url})
    assert "secret" not in str(caught.value)
