"""Which registries are reached without TLS."""

import pytest

from governor._images import skopeo


@pytest.mark.parametrize(
    ("name", "is_own"),
    [
        ("127.0.0.2:5000/a:1", True),
        ("localhost.example/a:1", False),
        ("127.0.0.1.example/a:1", False),
        ("localhost:1", False),
    ],
)
def test_no_other_registry_goes_without_tls(name, is_own):
    assert skopeo.is_on_loopback(name) == is_own
