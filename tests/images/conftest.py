import contextlib
import os
from pathlib import Path

import pytest
from support import insides
from support.command import json_of, output_of
from support.images import busybox_root, on_image, write_layout

from governor import Sandbox, Snapshot

# It installs packages from a server of its own, which takes the namespace that tests/network/run makes.
IS_IN_NAMESPACE = os.environ.get("TEST_NETWORK_NAMESPACE") == os.readlink("/proc/self/ns/net")
collect_ignore = [] if IS_IN_NAMESPACE else ["test_debian.py"]


@pytest.fixture
def on_disk():
    # buildah reads the path of an image's folder as a name, which the underscores of `mkdtemp` can make invalid.
    folder = f"/var/tmp/governor-tests-{os.urandom(6).hex()}"
    os.mkdir(folder)
    os.chmod(folder, 0o755)
    yield Path(folder)
    insides.remove_folder(folder)
    assert not os.path.exists(folder)


@pytest.fixture(autouse=True)
def store(on_disk, monkeypatch):
    """Each test has one of its own. Once its images and snapshots are removed, a prune must leave it empty."""
    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(path := on_disk / "store"))
    yield path
    if (path / "version").exists():
        for snapshot in Snapshot.list():
            snapshot.remove()
        for image in json_of("image", "list"):
            output_of("image", "rm", image["name"])
        insides.prune(path, older_than_s=0)
        assert not [entry for part in path.iterdir() if part.is_dir() for entry in part.iterdir()]


@pytest.fixture
def make_image(on_disk):
    """An image of these layers on top of busybox."""

    def make_image(*layers, name="image", **settings):
        return write_layout(on_disk / name, [busybox_root(), *layers], **{"compression": ""} | settings)

    return make_image


@pytest.fixture
def open_image(make_image):
    """A sandbox on busybox or on the given image, with policy fields as keywords."""
    with contextlib.ExitStack() as boxes:

        def open_image(image=None, backend="portable", snapshot=None, **fields):
            policy = on_image(image or make_image(), **fields)
            return boxes.enter_context(Sandbox(policy, backend=backend, snapshot=snapshot))

        yield open_image


@pytest.fixture
def box(open_image):
    return open_image()


@pytest.fixture
def work(on_disk):
    (folder := on_disk / "work").mkdir()
    (folder / "a").write_text("one\n")
    return folder
