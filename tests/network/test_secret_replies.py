"""A reply from a secret's host arrives as it does through a plain tunnel, unless it holds the value."""

import gzip
import re
import zlib

import pytest

import governor
from network.internet import BLOCK

VALUE = b"the-real-value-of-the-key"
STAND_IN = b"stand-in-for-KEY-kept-by-governor"
POLICY = governor.SANDBOX_WORKSPACE.replace(secrets={"KEY": ["allowed.test"]}, allow_hosts=["other.test"])
FRAMINGS = ("length", "chunks", "close")
BODIES = {
    "short": ("identity", b"ends as the value starts: the-real"),
    "long": ("identity", BLOCK),
    "empty": ("gzip", b""),
    "gzip": ("gzip", gzip.compress(b"ends as the value starts: the-real")),
    "deflate": ("deflate", zlib.compress(b"hello")),
    "two members": ("gzip", gzip.compress(b"first") + gzip.compress(b"second") + bytes(8)),
    "two long members": ("gzip", gzip.compress(BLOCK) + gzip.compress(b"t" * (4 << 20))),
    "cut short": ("gzip", gzip.compress(BLOCK[:1000])[:500]),
    "long and cut short": ("gzip", gzip.compress(BLOCK)[:-4]),
}


@pytest.fixture
def box(internet, trust, monkeypatch):
    for name in trust:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KEY", VALUE.decode())
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.ca_file))
    with governor.Sandbox(POLICY.replace(wall_seconds=120)) as box:
        yield box


def fetch(box, path, host="allowed.test"):
    """curl's status, the headers that describe the body, and the body."""
    result = box.run(f"rm -f body; touch body; curl -sS -D - -o body https://{host}/{path}")
    return result.exit_code, re.findall(rb"(?im)^content-.*", result.stdout), box.read("body")


@pytest.mark.parametrize("kind", BODIES)
def test_a_body_arrives_as_through_a_plain_tunnel(box, internet, kind):
    coding, internet.body = BODIES[kind]
    for framing in FRAMINGS:
        through_tunnel = fetch(box, f"body/{framing}/{coding}", "other.test")
        assert through_tunnel[::2] == (0, internet.body)
        assert fetch(box, f"body/{framing}/{coding}") == through_tunnel


def test_a_short_reply_has_the_stand_in_and_a_true_length(box, internet):
    internet.body = b"<%s>" % VALUE
    status, headers, body = fetch(box, "body/length")
    assert (status, body) == (0, b"<%s>" % STAND_IN) and b"Content-Length: %d\r" % len(body) in headers


def test_a_long_download_keeps_its_length_and_loses_the_value(box, internet):
    internet.body = BLOCK + VALUE + BLOCK
    assert fetch(box, "body/length")[::2] == (0, BLOCK + STAND_IN[: len(VALUE)] + BLOCK)


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_value_is_not_passed_on_in_any_compressed_reply(box, internet, framing):
    path = f"body/{framing}/gzip"
    internet.body = gzip.compress(VALUE[:10]) + gzip.compress(VALUE[10:])
    assert gzip.decompress(fetch(box, path)[2]) == STAND_IN

    internet.body = gzip.compress(VALUE + b" and more")[:-4]
    with pytest.raises(EOFError):
        gzip.decompress(cut := fetch(box, path)[2])
    assert zlib.decompressobj(31).decompress(cut) == STAND_IN + b" and more"

    # The server's pieces have 50,000 bytes, so one of them ends in the middle of the value.
    stored = gzip.compress(BLOCK[:499_000] + VALUE + BLOCK, compresslevel=0)
    shift = 500_000 - 12 - stored.index(VALUE)
    internet.body = gzip.compress(BLOCK[: 499_000 + shift] + VALUE + BLOCK, compresslevel=0)
    status, _, body = fetch(box, path)
    assert status != 0 and len(body) < 500_000 and VALUE[:8] not in body


def test_a_slow_reply_with_a_length_passes_as_it_comes(box, internet):
    with box.start("curl -sN https://allowed.test/slow") as reader:
        assert reader.stdout.readline() == b"first\n"
        internet.go_on.set()
        assert reader.stdout.read() == b"second" and reader.wait().ok


def test_it_is_enough_to_trust_an_intermediate_authority(box, internet, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.intermediate_file))
    with governor.Sandbox(POLICY) as box:
        assert fetch(box, "hello")[2] == fetch(box, "hello", "other.test")[2] == b"hello"
