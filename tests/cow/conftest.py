import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from support import insides
from support.cow import KINDS, cow_policy
from support.views import git, make_files

from governor import Sandbox, Snapshot


@pytest.fixture
def on_disk():
    folder = tempfile.mkdtemp(prefix="governor-tests-", dir="/var/tmp")
    os.chmod(folder, 0o755)
    yield Path(folder)
    insides.remove_folder(folder)


@pytest.fixture(autouse=True)
def store(on_disk, monkeypatch):
    """Each test has one of its own. Once its snapshots are removed and it is pruned, nothing may be left in it."""
    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(path := on_disk / "store"))
    yield path
    if (path / "version").exists() and (path / "version").read_text() == "2\n":
        for snapshot in Snapshot.list():
            snapshot.remove()
        insides.prune(path, older_than_s=0)
        assert not [entry for part in path.iterdir() if part.is_dir() for entry in part.iterdir()]


@pytest.fixture
def work(on_disk):
    (folder := on_disk / "work").mkdir()
    make_files(folder, {"a": "one\n", "b": "two\n", "src/c": "three\n", "src/deep/d": "four\n"})
    return folder


@pytest.fixture
def repo(work):
    (work / ".gitignore").write_text("build/\n")
    git(work, "init", "-q", "-b", "main")
    git(work, "add", "-A")
    git(work, "commit", "-qm", "first")
    return work


@pytest.fixture(params=["overlay", pytest.param(KINDS[1], marks=pytest.mark.native)])
def kind(request):
    return request.param


@pytest.fixture
def open_cow(kind, work):
    """A sandbox on `work`, with policy fields as keywords."""
    with contextlib.ExitStack() as boxes:

        def open_cow(*folders, snapshot=None, backend="portable", **fields):
            policy = cow_policy(kind, *folders or [work], **fields)
            return boxes.enter_context(Sandbox(policy, snapshot=snapshot, backend=backend))

        yield open_cow


@pytest.fixture
def box(open_cow):
    return open_cow()
