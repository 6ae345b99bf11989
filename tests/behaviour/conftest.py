import contextlib
import os
import secrets
import signal
import tempfile
from pathlib import Path

import pytest
from support.policies import strict
from support.programs import survivors


@pytest.fixture(autouse=True)
def _nothing_survives():
    yield
    left = survivors()
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not left, "processes outlived the test"


@pytest.fixture(params=["plain", "bwrap"])
def layer(request):
    """A base policy without bubblewrap, then one with it."""
    return strict() if request.param == "bwrap" else None


@pytest.fixture
def name():
    """A name for an agent or a pool that no other test uses."""
    return "t" + secrets.token_hex(6)


@pytest.fixture
def on_disk():
    """A folder on real storage, which /tmp may not be."""
    with tempfile.TemporaryDirectory(prefix="governor-tests-", dir="/var/tmp") as folder:
        yield Path(folder)
