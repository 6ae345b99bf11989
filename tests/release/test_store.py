"""A store of each version opens whole. `python tests/release/test_store.py` makes the sample for a new version."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from governor import SANDBOX_WORKSPACE, Sandbox, Snapshot

HERE = Path(__file__).parent
FOLDER = "/var/tmp/governor-sample"  # Where the samples' project was.
START = "mkdir -p d e; echo old | tee a b d/c e/f >/dev/null; git init -q -b main"
FIRST = "echo new >a; rm b; rm -r d; mkdir d; echo new >d/g; ln -s a link; echo home >~/h; echo tmp >/tmp/t"
SECOND = "git add -A; git commit -qm work; rm -r e"
TAR = ["tar", "--xattrs", "--xattrs-include=user.*", "--no-same-owner", "-pz"]


@pytest.mark.parametrize("sample", sorted(HERE.glob("store-*.tar.gz")), ids=lambda path: path.name)
def test_its_snapshots_open_and_apply(sample, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        (work := Path(top, "work")).mkdir()
        subprocess.run(START, shell=True, cwd=work, check=True)
        subprocess.run([*TAR, "-xf", sample], cwd=top, check=True)
        for path in Path(top).glob("store/snapshots/*/*.json"):
            path.write_text(path.read_text().replace(FOLDER, str(work)))
        monkeypatch.setenv("GOVERNOR_STORE_DIR", f"{top}/store")
        named, kept = Snapshot.list()
        with Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[work]), snapshot="first", keep_changes=False) as box:
            assert (
                box.run("cat link d/* e/f ~/h /tmp/t; ls").stdout.split() == b"new new old home tmp a d e link".split()
            )
        assert {os.path.relpath(path, work): kind for path, kind in kept.changes()} == {
            "a": "modified",
            "b": "deleted",
            "d/c": "deleted",
            "d/g": "added",
            "e/f": "deleted",
            "link": "added",
        }
        kept.apply(force=True)  # The project is a new one, so each of its files counts as changed.
        assert subprocess.check_output(["git", "log", "--format=%s"], cwd=work) == b"work\n" and named.size_bytes


def record():
    from governor._store.layout import VERSION

    os.mkdir(FOLDER)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        os.environ["GOVERNOR_STORE_DIR"] = f"{top}/store"
        subprocess.run(START, shell=True, cwd=FOLDER, check=True)
        with Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[FOLDER]), env={"PATH": "/usr/bin:/bin"}) as box:
            box.run(FIRST).check_returncode()
            box.snapshot("first")
            box.run(
                f"export GIT_AUTHOR_EMAIL=a@example.org GIT_COMMITTER_EMAIL=a@example.org; {SECOND}"
            ).check_returncode()
        subprocess.run([*TAR, "-cf", HERE / f"store-{VERSION}.tar.gz", "store"], cwd=top, check=True)
    subprocess.run(["rm", "-rf", FOLDER], check=True)


if __name__ == "__main__":
    record()
