import os
import sys

import pytest

_IS_IN_NAMESPACE = sys.platform == "linux" and os.environ.get("TEST_NETWORK_NAMESPACE") == os.readlink(
    "/proc/self/ns/net"
)
if not _IS_IN_NAMESPACE:
    # Anywhere else, a guard that failed would let a real agent reach its real provider.
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from agents.model import Model

    return Model(tmp_path_factory.mktemp("model")).start()
