"""Walking, copying and removing an agent's files. Work is counted in calls and bytes, and never timed."""

import os
import resource
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("Trees need Linux.", allow_module_level=True)

from governor._files.copying import Copier
from governor._files.cursor import Cursor
from governor._files.trees import Tree, remove_all


@pytest.fixture
def top():
    folder = Path(tempfile.mkdtemp(prefix="governor-tests-", dir="/dev/shm"))
    (folder / "source").mkdir()
    yield folder
    remove_all(str(folder))
    assert not folder.exists()


@pytest.fixture
def opened(monkeypatch):
    """The names that `os.open` has been given."""
    names, real_open = [], os.open

    def counting_open(name, *arguments, **named):
        names.append(name)
        return real_open(name, *arguments, **named)

    monkeypatch.setattr(os, "open", counting_open)
    return names


def copy(source, target):
    target.mkdir()
    with Tree(str(source)) as old, Tree(str(target)) as new:
        copier = Copier(new)
        for path, entry in old.walk():
            if entry.is_folder:
                copier.folder(path, entry, source=old)
            else:
                copier.copy(old, path, entry)
        copier.finish()


def listing(folder):
    with Tree(str(folder)) as tree:
        return {path: (entry.mode, entry.mtime_ns) for path, entry in tree.walk()}


def are_same(top, name):
    with Tree(str(top / "source")) as old, Tree(str(top / "copy")) as new:
        return old.has_same_bytes(name, new)


def make_deep(folder, depth, mode=0o755):
    """Each level has a file and a side folder too, so that a walk has to come back up."""
    fd = os.open(folder, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("deeper", dir_fd=fd)
        os.mkdir("side", dir_fd=fd)
        os.mknod("side/file", dir_fd=fd)
        below = os.open("deeper", os.O_RDONLY, dir_fd=fd)
        os.fchmod(fd, mode)
        os.close(fd)
        fd = below
    os.close(fd)


@pytest.mark.parametrize("mode", [0o755, 0], ids=["open", "locked"])
def test_a_deep_tree_costs_no_more_for_each_folder_than_a_shallow_one(top, opened, mode):
    def opens_for(depth):
        source, target = top / f"source-{depth}", top / f"copy-{depth}"
        source.mkdir()
        make_deep(source, depth, mode)
        opened.clear()
        copy(source, target)
        found = listing(source)
        assert len(found) == 3 * depth and listing(target) == found
        remove_all(str(target))
        assert not target.exists()
        return len(opened)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 150, limits[1]))
    try:
        assert opens_for(1000) < 12 * opens_for(100)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_way_back_up_does_not_follow_a_folder_that_was_moved_out(top):
    make_deep(top / "source", 60)
    (top / "outside").mkdir()
    with Cursor(str(top / "source")) as cursor:
        cursor.go_to("/".join(["deeper"] * 60))
        (top / "source/deeper/deeper/deeper").rename(top / "outside/deeper")
        assert os.path.samestat(os.fstat(cursor.go_to("deeper/deeper")), (top / "source/deeper/deeper").stat())


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def test_a_sparse_file_stays_sparse_and_its_holes_are_not_read(top):
    with open(top / "source/sparse", "wb") as file:
        for number in range(100):
            os.pwrite(file.fileno(), b"data", number << 30)
        file.truncate(200 << 30)
    before = bytes_read()
    copy(top / "source", top / "copy")
    assert are_same(top, "sparse")
    assert bytes_read() - before < 30 << 20
    status = (top / "copy/sparse").stat()
    assert status.st_size == 200 << 30 and status.st_blocks * 512 < 10 << 20
    with open(top / "copy/sparse", "r+b") as file:
        assert os.pread(file.fileno(), 5, 99 << 30) == b"data\0"
        os.pwrite(file.fileno(), b"\0", 150 << 30)
        assert are_same(top, "sparse")
        os.pwrite(file.fileno(), b"x", 160 << 30)
        assert not are_same(top, "sparse")


def test_a_large_file_is_never_held_whole(top):
    (top / "source/large").write_bytes(os.urandom(1 << 20) * 24 + b"end")
    tracemalloc.start()
    try:
        copy(top / "source", top / "copy")
        assert are_same(top, "large")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert (top / "copy/large").read_bytes() == (top / "source/large").read_bytes()


@pytest.mark.parametrize("put", [os.mkfifo, os.mkdir, lambda path: os.symlink("../secret", path)])
def test_a_file_that_is_replaced_after_the_listing_is_left_out(top, put):
    (top / "secret").write_text("secret")
    (top / "source/file").write_text("plain")
    (top / "copy").mkdir()
    with Tree(str(top / "source")) as old, Tree(str(top / "copy")) as new:
        entry = old.entry("file")
        (top / "source/file").unlink()
        put(top / "source/file")
        Copier(new).copy(old, "file", entry)
    assert not os.listdir(top / "copy")


def test_removing_follows_no_link_and_spares_what_is_kept(top):
    for path in ("source/a/kept/file", "source/a/gone/file", "outside/file"):
        (top / path).parent.mkdir(parents=True)
        (top / path).touch()
    (top / "source/link").symlink_to("../outside")
    (top / "source/a/gone").chmod(0)
    with Tree(str(top / "source")) as tree:
        tree.remove("", kept={"a/kept"})
        assert [path for path, _ in tree.walk()] == ["a", "a/kept", "a/kept/file"]
        tree.remove("a")
        tree.make_folder("a")
        tree.make_folder("a/new")
    assert os.listdir(top / "source/a") == ["new"] and (top / "outside/file").exists()
