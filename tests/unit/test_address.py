"""Where the service listens."""

from governor._operator.service.address import DEFAULT_ADDRESS, parse_address


def test_it_listens_on_loopback_unless_told_otherwise():
    assert [parse_address(text)[0] for text in (DEFAULT_ADDRESS, "80", ":80")] == ["127.0.0.1"] * 3
    assert [parse_address(text) for text in ("0.0.0.0:80", "[::1]:80")] == [("0.0.0.0", 80), ("::1", 80)]
