"""The first store of format 1 opens whole. It came without its project, so a like one is made."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from governor import SANDBOX_WORKSPACE, Sandbox, Snapshot
from release.store import TAR, TOP

HERE = Path(__file__).parent
START = "mkdir -p d e; echo old | tee a b d/c e/f >/dev/null; git init -q -b main"


@pytest.mark.parametrize("sample", sorted(HERE.glob("store-*.tar.gz")), ids=lambda path: path.name)
def test_its_snapshots_open_and_apply(sample, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        (work := Path(top, "work")).mkdir()
        subprocess.run(START, shell=True, cwd=work, check=True)
        subprocess.run([*TAR, "-xf", sample], cwd=top, check=True)
        for path in Path(top).glob("store/snapshots/*/*.json"):
            path.write_text(path.read_text().replace(str(TOP), str(work)))
        monkeypatch.setenv("GOVERNOR_STORE_DIR", f"{top}/store")
        named, kept = Snapshot.list()
        with Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[work]), snapshot="first", keep_changes=False) as box:
            assert (
                box.run("cat link d/* e/f ~/h /tmp/t; ls").stdout.split() == b"new new old home tmp a d e link".split()
            )
        assert {os.path.relpath(path, work): kind for path, kind, _ in kept.changes()} == {
            "a": "modified",
            "b": "deleted",
            "d/c": "deleted",
            "d/g": "added",
            "e/f": "deleted",
            "link": "added",
        }
        kept.apply(force=True)  # The project is a new one, so each of its files counts as changed.
        assert subprocess.check_output(["git", "log", "--format=%s"], cwd=work) == b"work\n" and named.size_bytes
