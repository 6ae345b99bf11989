"""How the proxy reads a request and what it passes on, and the variables on either side of it."""

from urllib.parse import urlsplit

import h11
import pytest
from hypothesis import strategies as st

from governor import SandboxNotAvailable
from governor._network.proxy.heads import Endpoint, Failure, onward_request
from governor._network.upstream import Upstreams
from governor._network.variables import callers_proxies, without_proxies
from unit.seeded import for_all

VISIBLE = st.text(st.characters(min_codepoint=0x21, max_codepoint=0x7E), min_size=1)
PIECES = ["http://", "HTTP://", "https://", "a.test", "b", "1", "80", ":", "@", "/", "\\", "?", "#", "[", "]", ".", "%"]
TARGETS = VISIBLE | st.lists(st.sampled_from(PIECES), min_size=1).map("".join)
PLACE = Endpoint("checked.test", 80)


def parsed(data):
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(data)
    return parser.next_event()


def request(method, target, *headers):
    return parsed("\r\n".join([f"{method} {target} HTTP/1.1", "Host: elsewhere.test", *headers, "", ""]).encode())


@for_all(TARGETS | TARGETS.map("http://".__add__), examples=400)
def test_any_target_is_passed_on_to_the_place_that_was_checked(text):
    onward = parsed(h11.Connection(h11.CLIENT).send(onward_request(request("GET", text), PLACE, credentials=[])))
    assert urlsplit(onward.target).netloc == dict(onward.headers)[b"host"] == b"checked.test"


@for_all(st.text(min_size=1, max_size=50), st.integers(1, 500))
def test_the_text_of_a_reply_is_bounded_and_stays_on_its_line(text, times):
    head, body = Failure(502, text * times).reply().split(b"\r\n\r\n")
    assert len(head.splitlines()) == 4 and body.count(b"\n") == 1 and len(body) < 1000


def test_headers_for_the_proxy_stop_there_and_a_body_has_one_framing():
    sent = ["Proxy-Authorization: x", "Connection: X-Hop, Transfer-Encoding", "X-Hop: 1", "X-Kept: 2"]
    asked = request("POST", "http://a.test/", *sent, "Content-Length: 3", "Transfer-Encoding: chunked")
    assert dict(onward_request(asked, PLACE, []).headers) == {
        b"host": b"checked.test",
        b"x-kept": b"2",
        b"transfer-encoding": b"chunked",
        b"connection": b"close",
    }


def test_no_setting_of_the_callers_proxy_reaches_the_agent():
    url = b"http://me:secret@corp:3128"
    env = dict.fromkeys([b"HTTPS_PROXY", b"ftp_proxy", b"npm_config_https_proxy", b"PIP_PROXY"], url)
    env |= {b"no_proxy": b"*", b"GOPROXY": b"direct"}
    assert without_proxies(env) == {b"GOPROXY": b"direct"}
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
    assert (upstreams.choose(host, 443) is None) == is_direct


@pytest.mark.parametrize("url", ["socks5://me:secret@corp:1080", "https://me:secret@corp", "http://me:secret@corp:x"])
def test_a_proxy_that_cant_be_used_is_named_without_its_password(url):
    with pytest.raises(SandboxNotAvailable, match="HTTPS_PROXY") as caught:
        Upstreams({"HTTPS_PROXY": url})
    assert "secret" not in str(caught.value)
