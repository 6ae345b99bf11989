"""A sandbox sees a `bind_cow` folder as it was when the sandbox opened."""

import subprocess
import sys

import pytest
from support.checkouts import ran, sh
from support.cow import contents, cow_policy, kinds_of
from support.views import git

from governor import SANDBOX_WORKSPACE, Sandbox, SandboxNotAvailable, SandboxPolicyError, Snapshot, run_sandboxed

LISTING = "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -r cat"
OVERLAY = pytest.mark.parametrize("kind", ["overlay"])


def stored_bytes(store):
    return b"".join(path.read_bytes() for path in store.glob("layers/**/*") if path.is_file())


def test_nothing_that_the_user_does_afterwards_reaches_a_sandbox_its_snapshots_or_its_forks(repo, open_cow):
    box = open_cow()
    state = "ls -R; cat a b; git log --oneline; git status -sb"
    before = sh(repo, state)
    snapshot = box.snapshot()
    sh(repo, "git switch -qc other; echo mine >>a; git commit -qam mine; rm b; echo half-done >new")
    with box.fork() as applied, box.fork() as sibling:
        ran(applied, "echo ours >src/e")
        applied.apply()
        box.restore(snapshot)
        assert ran(box, state) == ran(sibling, state) == ran(open_cow(snapshot=snapshot), state) == before
    assert box.changes() == [] and box.diff() == b""


def test_each_later_opening_shows_the_folder_as_it_is_then(open_cow, work):
    steps = [
        "echo ONE >a",
        "touch -r a t; echo EIN >a; touch -r t a; rm t",
        "rm -r src; echo file >src",
        "rm src; mkdir -p src/deep; ln -s ../a src/link",
        "chmod 700 src; chmod +x b; mv src lib",
        "rm a; mkdir a; echo x >a/x",
    ]
    for line in steps + [f"echo {number} >>b; rm -f n*; touch n{number}" for number in range(14)]:
        sh(work, line)
        with open_cow() as box:
            assert ran(box, LISTING) == sh(work, LISTING), line


@OVERLAY
def test_a_later_opening_copies_only_what_has_changed_and_git_reads_no_file_again(repo, open_cow, store, kind):
    sh(repo, "head -c 1M /dev/urandom >large; touch -d 2001-01-01 a b large .gitignore src/c src/deep/d; git add -A")
    for version in (2, 4):
        sh(repo, f"echo {version} >>a; git update-index --index-version {version}; git status")
        box = open_cow()
        # Plumbing trusts the index's notes alone, so it lists each file that `git status` would have to read.
        assert ran(box, "git diff-files --name-only") == "a\n"
    # Only the ctime gives this edit away, and git compares that to the second.
    assert ran(box, "sleep 1; echo TWO >b; touch -d 2001-01-01 b; git status -s") == " M a\n M b\nA  large\n"
    assert len(list(store.glob("layers/*/files/large"))) == 1


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_sandbox_and_its_forks_go_on_when_the_folder_is_deleted(repo, open_cow, on_disk, is_linked):
    git(repo, "worktree", "add", "-qb", "side", on_disk / "linked")
    ran(box := open_cow(on_disk / "linked" if is_linked else repo), "echo more >>a")
    sh(on_disk, "rm -rf work linked")
    with box.fork() as fork:
        assert ran(fork, "cat src/c; git status -s") == "three\n M a\n"
        assert b"+more" in fork.diff()
        fork.discard()
        assert ran(fork, "cat a") == "one\n"
    with pytest.raises(SandboxPolicyError, match="which is gone"):
        box.apply()


def test_a_moved_checkout_is_followed_and_another_at_its_path_is_left_alone(repo, open_cow, on_disk, monkeypatch):
    ran(box := open_cow(), "echo new >n; git add n; git commit -qm second")
    box.close()
    snapshot = Snapshot.get(box.id)
    sh(on_disk, "mv work moved; git clone -q moved work")
    other = contents(repo)
    assert b"+new" in snapshot.diff()
    with pytest.raises(SandboxPolicyError, match="another is there now"):
        snapshot.apply()
    monkeypatch.chdir(on_disk / "moved/src")
    assert kinds_of(snapshot.apply(), on_disk / "moved") == {"n": "added"}
    assert contents(repo) == other and git(on_disk / "moved", "log", "-1", "--format=%s") == "second\n"


@OVERLAY
def test_hidden_paths_and_nested_binds_are_never_copied(open_cow, work, store, kind):
    sh(work, "echo hidden-key >src/.env; mkdir data; echo nested-data >data/set")
    box = open_cow(hide=[f"{work}/**/.env"], bind_ro=[*SANDBOX_WORKSPACE.bind_ro, work / "data"])
    assert ran(box, "cat src/.env data/set") == "nested-data\n" and box.changes() == []
    box.snapshot()
    assert b"three" in stored_bytes(store)
    assert b"hidden-key" not in stored_bytes(store) and b"nested-data" not in stored_bytes(store)
    assert ran(open_cow(), "cat src/.env data/set") == "hidden-key\nnested-data\n"


@pytest.mark.ordinary_user
def test_what_cannot_be_read_is_left_out_and_named(open_cow, work, caplog):
    sh(work, "chmod 0 a src/deep")
    box = open_cow()
    assert ran(box, "ls . src/deep | xargs") == ".: b src src/deep:\n" and box.changes() == []
    assert "can't be read and are left out: 'a', 'src/deep'" in caplog.text
    sh(work, "chmod 700 a src/deep")
    assert ran(open_cow(), "cat a src/deep/d") == "one\nfour\n"


def test_a_file_that_keeps_changing_is_taken_as_read_and_named(open_cow, work, caplog):
    sh(work, "head -c 30M /dev/zero >log")
    code = "import os, time\nend = time.time() + 60\nprint(flush=True)\nwhile time.time() < end: os.utime('log')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=work, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        try:
            for _ in range(10):  # On a busy host, the writer may get no turn during one short copy.
                assert ran(open_cow(), "stat -c %s log") == f"{30 << 20}\n"
                if "kept changing" in caplog.text:
                    break
        finally:
            writer.kill()
    assert "kept changing, and the sandbox has them as they were read: 'log'" in caplog.text


def test_a_folder_that_is_too_large_is_refused_before_it_is_copied(kind, work, store, monkeypatch):
    sh(work, "head -c 2M /dev/zero >src/deep/data; truncate -s 1G sparse")
    monkeypatch.setenv("GOVERNOR_BASE_BYTES", "1M")
    with pytest.raises(SandboxPolicyError, match=rf"largest subfolder is {work}/src, .* bind_ro"):
        Sandbox(cow_policy(kind, work), backend="portable")
    assert not list(store.glob("layers/*"))
    monkeypatch.setenv("GOVERNOR_BASE_BYTES", "3M")
    assert run_sandboxed(["true"], cow_policy(kind, work), backend="portable").ok


@OVERLAY
def test_unused_bases_are_a_bounded_cache_and_a_full_store_names_its_largest_snapshots(
    kind, on_disk, store, monkeypatch
):
    monkeypatch.setenv("GOVERNOR_BASE_BYTES", "3M")
    for number in range(5):
        sh(on_disk, f"mkdir p{number}; head -c {(number and 1) or 2}M /dev/zero >p{number}/data")
        with Sandbox(cow_policy(kind, on_disk / f"p{number}"), backend="portable") as box:
            if number < 2:
                box.snapshot(f"kept-{number}")
    assert len(list(store.glob("layers/*/files/data"))) == 4
    monkeypatch.setenv("GOVERNOR_STORE_BYTES", "2M")
    with pytest.raises(SandboxNotAvailable, match=r"hold the most are kept-0 \(2.*kept-1 \(1"):
        Sandbox(cow_policy(kind, on_disk / "p4"), backend="portable")
    assert len(list(store.glob("layers/*/files/data"))) == 2


def test_gits_lock_files_are_not_copied(repo, open_cow):
    (repo / ".git/index.lock").touch()
    ran(open_cow(), "echo more >>a; git commit -qam second")
