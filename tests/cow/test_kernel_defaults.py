"""A distribution chooses which of the overlay's features are on by default, and none of them may reach a mount."""

import subprocess
from pathlib import Path

import pytest
from support.cow import kinds_of
from support.sandboxes import said

# The module's parameters are the whole host's, so these tests run alone, in a guest.
pytestmark = [pytest.mark.kernel, pytest.mark.root, pytest.mark.whole_host]

FEATURES = ("index", "metacopy", "redirect_dir", "redirect_always_follow", "xino_auto", "nfs_export")


@pytest.fixture
def kind():
    return "overlay"


@pytest.fixture
def features_on():
    subprocess.run(["modprobe", "overlay"], check=True)
    parameters = [Path("/sys/module/overlay/parameters", name) for name in FEATURES]
    before = {path: path.read_text() for path in parameters}
    for path in parameters:
        path.write_text("Y")
    yield
    for path, value in before.items():
        path.write_text(value)


def test_snapshots_work_with_every_feature_of_the_overlay_on_by_default(features_on, open_cow, work):
    box = open_cow()
    said(box, "chmod 600 a; mv src lib; echo more >>b")
    snapshot = box.snapshot()
    said(box, "rm -r a lib")
    box.restore(snapshot)
    with box.fork() as fork:
        for each in (box, fork):
            assert each.run("true").enforced["bind_cow"] == "overlay"
            assert said(each, "cat a b lib/deep/d") == "one two more four"
    assert kinds_of(box.apply(), work)["lib/deep/d"] == "added"
    assert (work / "a").read_text() == "one\n"
