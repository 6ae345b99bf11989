"""A caller that has a proxy of its own."""

import hashlib
import json

import pytest

from governor import SandboxNotAvailable
from network.inside import printed
from network.internet import BLOCK, PUBLIC, UPSTREAM_PORT

BOTH = "curl -sS https://allowed.test/hello http://allowed.test/hello"


@pytest.fixture(autouse=True)
def _callers_proxy(monkeypatch):
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://me:se%3Acret@localhost:{UPSTREAM_PORT}")


def test_allowed_connections_go_through_it_to_the_address_that_was_checked(run, internet):
    assert run(BOTH, "allowed.test").stdout == b"hellohello"
    assert internet.upstream_requests == [("CONNECT", f"{PUBLIC}:443"), ("GET", "http://allowed.test/hello")]


def test_a_name_that_does_not_resolve_here_goes_by_name(run, internet):
    internet.names["allowed.test"] = None
    assert run(BOTH, "allowed.test").stdout == b"hellohello"
    assert internet.upstream_requests[0] == ("CONNECT", "allowed.test:443")


def test_a_proxy_that_takes_no_address_is_asked_by_name(run, internet):
    internet.upstream_takes_addresses = False
    assert run(BOTH, "allowed.test").stdout == b"hellohello"


def test_what_is_refused_never_reaches_it(run, internet):
    assert len(run(BOTH, "other.test").denied) == 2
    internet.names["allowed.test"] = ["169.254.169.254"]
    assert len(run(BOTH, "allowed.test").denied) == 2
    assert internet.connections == []
    internet.names.clear()
    assert run(BOTH, "allowed.test").ok and len(internet.upstream_requests) == 2


def test_its_password_stays_outside_even_when_the_whole_environment_is_passed(run, sandbox):
    look = "env; cat /proc/*/environ /proc/*/cmdline; curl -sv http://allowed.test/echo https://allowed.test/echo"
    for result in (run(look, "allowed.test", keep_env=["*"]), sandbox("allowed.test", keep_env=["*"]).run(look)):
        seen = result.stdout + result.stderr
        assert b"PYTEST_CURRENT_TEST" in seen and b"sha256" in seen
        assert b"cret@" not in seen and b"Proxy-Authorization" not in seen


def test_each_call_takes_the_variables_as_they_are_then(run, internet, monkeypatch):
    assert run(BOTH, "allowed.test").ok and len(internet.upstream_requests) == 2
    monkeypatch.setenv("no_proxy", ".test")
    assert run(BOTH, "allowed.test").stdout == b"hellohello" and len(internet.upstream_requests) == 2


@pytest.mark.parametrize(("url", "why"), [(f"me:wrong@localhost:{UPSTREAM_PORT}", b"407"), ("localhost:1", b"refused")])
def test_when_it_fails_nothing_goes_around_it(run, internet, monkeypatch, url, why):
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, url)
    result = run(BOTH, "allowed.test")
    assert b"The caller's own proxy" in result.stdout and why in result.stdout
    result = run("curl -sS https://allowed.test/hello", "allowed.test")
    assert "The caller's own proxy" in result.message and why.decode() in result.message
    assert all(port == UPSTREAM_PORT for _, port in internet.connections)


def test_a_plain_reply_comes_through_it_whole_in_every_framing(sandbox):
    box = sandbox("allowed.test")
    for options in ("", "--http1.0"):
        for framing in ("length", "chunks", "close"):
            result = box.run(f"curl -sS {options} http://allowed.test/blocks/3/{framing} | sha256sum")
            assert result.stdout.split()[0].decode() == hashlib.sha256(BLOCK * 3).hexdigest(), (options, framing)
    for command in ("allowed.test/cut/length", "allowed.test/cut/chunks", "-0 allowed.test/cut/chunks"):
        assert box.run(f"curl -s {command}").exit_code in (18, 56), command
    kept = box.run("curl -sS -w '%{num_connects}' http://allowed.test/hello http://allowed.test/hello")
    assert kept.stdout == b"hello1hello0"


def test_a_plain_request_cant_have_it_fetch_another_site(run, internet):
    for options in ("-H 'Host: other.test'", "--request-target http://other.test/echo"):
        result = run(f"curl -sS {options} http://allowed.test/echo", "allowed.test")
        assert json.loads(result.stdout)["headers"]["Host"] == "allowed.test"
    assert b"is not a proxy" in run("curl -sv -x allowed.test:80 https://other.test", "allowed.test").stderr
    assert internet.upstream_requests == [("GET", "http://allowed.test/echo")] * 2


def test_a_head_that_is_malformed_or_past_the_bounds_never_reaches_it(sandbox, internet):
    code = """
        for headers in (["A: " + "a" * 70_000], ["A: a"] * 300, ["A: " + "a" * 60_000]):
            print(response(send(get("/hello", *headers))).status)
        for data in (b"GET /" + b"a" * 5_000_000, b"\\x16\\x03\\x01junk", b"GET /hello HTTP/1.1\\n\\n"):
            print(response(send(data)).status)
    """
    assert printed(sandbox("allowed.test"), code) == ["431", "431", "200", "431", "400", "200"]
    assert len(internet.upstream_requests) == 2


def test_one_that_cant_be_used_is_an_error_before_anything_runs(run, sandbox, monkeypatch, tmp_path):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://localhost:1080")
    with pytest.raises(SandboxNotAvailable, match="HTTPS_PROXY"):
        run("touch ran", "allowed.test", bind_rw=[tmp_path])
    assert not (tmp_path / "ran").exists()
    assert run("touch ran", host_ports=[8080], bind_rw=[tmp_path]).ok and (tmp_path / "ran").exists()
    box = sandbox()
    with pytest.raises(SandboxNotAvailable, match="HTTPS_PROXY"):
        box.update(allow_hosts=["allowed.test"])
    assert box.run("true").ok
