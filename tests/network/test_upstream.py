"""A caller that has a proxy of its own."""

import pytest

from governor import SandboxNotAvailable
from network.internet import PUBLIC, UPSTREAM_PORT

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
    assert b"The caller's own proxy" in result.stdout and why in result.stdout and b"502" in result.stderr
    assert all(port == UPSTREAM_PORT for _, port in internet.connections)


def test_one_that_cant_be_used_is_an_error_before_anything_runs(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://localhost:1080")
    with pytest.raises(SandboxNotAvailable, match="HTTPS_PROXY"):
        run("touch ran", "allowed.test", bind_rw=[tmp_path])
    assert not (tmp_path / "ran").exists()
    assert run("touch ran", host_ports=[8080], bind_rw=[tmp_path]).ok and (tmp_path / "ran").exists()
