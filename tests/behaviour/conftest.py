import contextlib
import os
import secrets
import signal
import tempfile
from pathlib import Path

import pytest
from support.policies import strict
from support.programs import survivors
from support.terminals import Terminal
from support.waiting import until

from governor import Sandbox, SandboxPolicy


@pytest.fixture(autouse=True)
def _nothing_survives():
    yield
    left = survivors()
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not left, "processes outlived the test"


@pytest.fixture(params=["plain", "bwrap", pytest.param("landlock", marks=pytest.mark.native)])
def layer(request):
    """A base policy without isolation, then one with each kind."""
    if request.param == "landlock":
        return strict().replace(use_bubblewrap=False, use_landlock=True)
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


@pytest.fixture
def open_box(backend):
    """`Sandbox` on each backend, with policy fields as keywords. The sandboxes close when the test ends."""
    with contextlib.ExitStack() as boxes:

        def open_box(policy=None, **fields):
            policy = (policy or SandboxPolicy()).replace(**{"wall_seconds": 90} | fields)
            return boxes.enter_context(Sandbox(policy, backend=backend))

        yield open_box


@pytest.fixture(params=["plain", "bwrap"])
def roomy_layer(request):
    """As `layer`, but with none of the strict profile's low limits."""
    unlimited = dict.fromkeys(("nproc", "cpu_cores", "cpu_seconds", "fsize_bytes"))
    return strict().replace(**unlimited) if request.param == "bwrap" else None


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.master)
    os.close(terminal.slave)
    terminal.process.kill()
    terminal.process.communicate()
    until(lambda: not survivors())
