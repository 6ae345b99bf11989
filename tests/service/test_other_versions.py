"""Hosts are upgraded while agents run, so a caller can meet the helpers of another version."""

import sys

import pytest
from support import callers, insides

from governor import Sandbox, SandboxNotAvailable, SandboxPolicy, run_sandboxed


@pytest.fixture
def box(monkeypatch):
    """A live sandbox, whose helpers this process takes for those of another version."""
    with Sandbox(SandboxPolicy(), backend="portable", agent="veteran") as box:
        assert box.run("sleep 60 & echo $! >pid").ok
        with monkeypatch.context() as patch:
            insides.take_live_runs_for_another_versions(patch)
            yield box
        assert box.run("kill -0 $(cat pid)").ok


def test_its_sandbox_is_listed_but_refuses_requests(box, cli):
    (listed,) = cli("ps", "--json").json
    assert (listed["agent"], listed["state"]) == ("veteran", "unknown")
    said = cli("kill", box.id)
    assert said.status != 0 and "different versions" in said.err
    with pytest.raises(SandboxNotAvailable, match="different versions"):
        Sandbox.attach(box.id)


def test_no_sweep_takes_a_live_run_whose_file_cannot_be_read(box, state):
    (file,) = (state / "live").glob("*.run")
    file.write_bytes(b"\x04\0\0\0from a later version")
    sweep = "import governor; assert governor.run_sandboxed(['true'], backend='portable').ok"
    assert callers.call([sys.executable, "-c", sweep]).returncode == 0
    assert file.exists()


def test_a_caller_that_outlived_an_upgrade_is_told_to_restart(monkeypatch):
    insides.speak_an_older_protocol(monkeypatch)
    with pytest.raises(SandboxNotAvailable, match="restart whichever program"):
        run_sandboxed(["true"], backend="portable")
