"""What a sandbox changes in a `bind_cow` folder can be listed, shown, applied and dropped, and is never lost."""

import asyncio
import os
import subprocess
from types import SimpleNamespace

import pytest
from support.callers import GOVERNOR, call
from support.cow import contents, cow_policy, kinds_of
from support.views import git, make_files

import governor
from governor import ApplyConflict, AsyncSandbox, Sandbox, SandboxPolicyError, Snapshot
from governor._store.layout import Store
from governor._store.origin import Origin

EDITS = "echo more >>a; rm b; echo new >src/e; touch src/c; chmod +x src/deep/d; mkdir empty; ln -s a link"
EDITED = {
    "a": "modified",
    "b": "deleted",
    "src/e": "added",
    "src/deep/d": "modified",
    "empty": "added",
    "link": "added",
}
OVERLAY = pytest.mark.parametrize("kind", ["overlay"])


def ran(box, line):
    result = box.run(line)
    assert result.ok, (result.stderr, result.message)
    return result.stdout.decode()


@pytest.mark.verdict
def test_the_hosts_folder_changes_only_by_apply(open_cow, work, kind, backend):
    before, box = contents(work), open_cow(backend=backend)
    assert box.run(EDITS).enforced["bind_cow"] == kind
    assert contents(work) == before and kinds_of(box.changes(), work) == EDITED
    snapshot = box.snapshot()
    ran(box, "chmod 0 src/deep src; sleep 60 &")
    box.restore(snapshot)
    assert kinds_of(box.apply(), work) == EDITED and box.changes() == []
    assert (work / "a").read_text() == "one\nmore\n" and not (work / "b").exists()
    box.close()
    assert Snapshot.list() == [snapshot]


def test_apply_takes_only_the_paths_given(box, work):
    ran(box, EDITS + "; mkdir -p x/y; echo z >x/y/z; echo w >x/w")
    assert kinds_of(box.apply(["src", work / "x/y"]), work).keys() == {"src/e", "src/deep/d", "x/y/z"}
    assert kinds_of(box.changes(), work).keys() == {"a", "b", "empty", "link", "x/w"}
    with pytest.raises(SandboxPolicyError, match="in no folder of bind_cow"):
        box.apply(["/etc"])


def test_discard_drops_the_changes_and_the_sandbox_goes_on(box):
    server = box.start("echo more >>a; echo kept >~/note; echo up; sleep 60")
    server.stdout.readline()
    box.discard()
    assert server.wait().outcome == "cancelled" and box.changes() == []
    assert ran(box, "cat a ~/note") == "one\nkept\n"


@pytest.mark.parametrize(
    ("ours", "theirs", "path"),
    [
        ("echo ours >a", "echo theirs >a", "a"),
        ("rm a", "echo theirs >a", "a"),
        ("echo ours >new", "echo theirs >new", "new"),
        ("echo ours >x; mv x a", "rm a", "a"),
        ("rm -r src", "echo theirs >src/deep/d", "src/deep/d"),
        ("echo ours >src/c", "mv src old; mv ../other src", "src/c"),
    ],
)
def test_apply_never_loses_the_users_work(open_cow, work, ours, theirs, path):
    make_files(work.parent, {"other/c": "older than the opening"})
    ran(box := open_cow(), f"{ours}; echo ours >b")
    subprocess.run(theirs, shell=True, cwd=work, check=True)
    before = contents(work)
    with box.fork() as fork:
        for holder in (box, fork, box.snapshot()):
            with pytest.raises(ApplyConflict) as raised:
                holder.apply()
            assert raised.value.paths == [str(work / path)] and contents(work) == before
    box.apply(force=True)
    assert (work / "b").read_text() == "ours\n" and box.changes() == []


def test_work_that_does_not_collide_is_no_conflict(box, work):
    ran(box, "echo same >a; echo ours >new; rm -r src")
    make_files(work, {"a": "same\n", "b": "theirs", "other": "theirs", "src/deep/newer": "theirs"})
    assert kinds_of(box.apply(), work) == {"new": "added", "src/c": "deleted", "src/deep/d": "deleted"}
    assert contents(work).keys() == {"a", "b", "new", "other", "src", "src/deep", "src/deep/newer"}


def test_a_second_apply_may_overwrite_the_first_but_not_a_siblings_or_the_users(box, work):
    with box.fork() as sibling:
        ran(sibling, "echo sibling >a")
        ran(box, "echo 1 >a; echo 1 >b; mkdir made; echo 1 >made/x")
        box.apply()
        with pytest.raises(ApplyConflict):
            sibling.apply()
    (work / "b").write_text("the user's")
    ran(box, "echo 2 >a; rm made/x")
    assert kinds_of(box.apply(), work) == {"a": "modified", "made/x": "deleted"}
    assert (work / "b").read_text() == "the user's"


def test_apply_follows_no_link_and_makes_no_setuid_file(box, work, on_disk):
    (outside := on_disk / "outside").mkdir()
    ran(box, "echo x >src/c; echo x >tool; chmod 6755 tool")
    subprocess.run(f"mv src old; ln -s {outside} src", shell=True, cwd=work, check=True)
    box.apply(force=True)
    assert not list(outside.iterdir()) and (work / "tool").stat().st_mode & 0o7777 == 0o755


@OVERLAY
def test_what_is_hidden_stays_hidden_and_is_never_written_over(open_cow, work, kind):
    make_files(work, {"src/.env": "secret"})
    box = open_cow(hide=[f"{work}/**/.env", f"{work}/later"])
    make_files(work, {"later": "secret"})
    assert ran(box, "cat src/.env later; echo x >src/c; rm -rf src 2>/dev/null; true") == ""
    with box.fork() as fork:
        assert ran(fork, "cat src/.env later") == ""
    box.restore(snapshot := box.snapshot())
    assert ran(box, "cat src/.env later") == ran(open_cow(snapshot=snapshot), "cat src/.env later") == ""
    box.apply(force=True)
    assert (work / "src/.env").read_text() == (work / "later").read_text() == "secret"


@OVERLAY
def test_other_binds_inside_it_last_through_a_restore(open_cow, work, kind):
    box = open_cow(bind_rw=[work / "src/deep"], bind_at={work: "/app", work / "src/deep": "/app/src/deep"})
    box.restore(box.snapshot())
    assert ran(box, "echo direct >src/deep/d; echo x >a; pwd") == "/app\n"
    assert (work / "src/deep/d").read_text() == "direct\n" and kinds_of(box.apply(["/app/a"]), work) == {
        "a": "modified"
    }


@OVERLAY
def test_renaming_a_folder_works_or_the_message_gives_the_way_round(open_cow, repo, kind):
    box = open_cow()
    assert "use plain `mv`" in box.run("git mv src lib").message
    assert ran(box, "mv src lib; cat lib/deep/d") == "four\n"


@pytest.mark.parametrize("kind", ["copy"])
def test_under_landlock_the_original_is_out_of_view_and_the_message_says_so(box, work, kind):
    assert "commands work in a copy" in box.run(f"cat {work}/a").message
    assert box.run("cat c", cwd=work / "src").stdout == b"three\n"


@pytest.mark.root
def test_a_folder_with_a_mount_below_it_is_copied(work):
    line = f'mount -t tmpfs none {work}/src && echo mounted >{work}/src/m && exec "$@"'
    run = [*GOVERNOR, "run", "--quiet", "--cow", work, "--", "sh", "-c", "cat src/m && rm -r src"]
    done = call(["unshare", "-m", "--propagation", "private", "sh", "-c", line, "sh", *run], "portable")
    assert done.stdout == "mounted\n" and "1 deleted" in done.stderr


@pytest.mark.root
def test_root_acts_as_the_folders_owner(open_cow, repo):
    subprocess.run(["chown", "-R", "12345:12345", repo], check=True)
    box = open_cow()
    assert ran(box, "id -u; mkdir x; echo y >x/y; git add -A; git commit -qm second") == "12345\n"
    with box.fork() as fork:
        ran(fork, "echo z >>x/y; echo z >~/z")
        fork.apply()
    assert {path.lstat().st_uid for path in repo.rglob("*")} == {12345}


def test_a_patch_leaves_out_git_and_what_git_ignores(open_cow, repo):
    box = open_cow()
    ran(box, "echo more >>a; mkdir build; echo x >build/x; echo '*.o' >src/.gitignore; echo x >src/x.o; git add a")
    subprocess.run(["git", "apply"], input=box.diff(), cwd=repo, check=True)
    assert git(repo, "status", "-s", "--ignored") == " M a\n?? src/.gitignore\n"


def test_a_patch_applies_in_a_folder_below_the_top_of_a_repository(open_cow, repo, on_disk):
    (other := on_disk / "other").mkdir()
    ran(box := open_cow(repo / "src", other), "echo more >>c")
    with pytest.raises(SandboxPolicyError, match="Name one of these"):
        box.diff()
    subprocess.run(["git", "apply"], input=box.diff(repo / "src"), cwd=repo / "src", check=True)
    assert (repo / "src/c").read_text() == "three\nmore\n"


def test_changes_that_were_neither_applied_nor_discarded_become_a_snapshot(kind, work):
    policy, options = cow_policy(kind, work), {"backend": "portable"}
    result = governor.run_sandboxed(["sh", "-c", EDITS], policy, **options)
    assert result.snapshot == result.run_id and kinds_of(Snapshot.get(result.snapshot).changes(), work) == EDITED
    with Sandbox(policy, **options) as box:
        ran(box, "echo x >a; head -c 1M /dev/zero >~/large")
    assert Snapshot.get(box.id).size_bytes < 100_000
    assert governor.run_sandboxed(["touch", "a"], policy, **options).snapshot is None
    assert governor.run_sandboxed(["rm", "a"], policy, keep_changes=False, **options).snapshot is None
    for keeps in (False, True):
        (job,) = governor.run_batch(
            [{"id": 1, "argv": ["rm", "a"], "cwd": str(work)}], policy, keep_changes=keeps, **options
        )
        assert job["ok"] and bool(job["snapshot"]) == keeps
    assert len(Snapshot.list()) == 3


def test_each_method_has_an_asyncio_twin(kind, work):
    async def main():
        async with AsyncSandbox(cow_policy(kind, work), backend="portable") as box:
            snapshot = await box.snapshot("clean")
            await box.run("rm a")
            async with await box.fork() as fork:
                assert b"-one" in await fork.diff()
                await fork.discard()
                assert await fork.changes() == []
            await box.restore(snapshot)
            return await box.apply()

    assert asyncio.run(main()) == []


def test_a_bind_that_cannot_be_copy_on_write_is_refused(work, on_disk):
    for policy, words in [
        (cow_policy("overlay", work / "a"), "takes folders"),
        (cow_policy("overlay", work, bind_rw=[work]), "both bind_cow and bind_rw"),
        (cow_policy("overlay", on_disk), "holds the store"),
        (governor.SANDBOX_DEFAULT.with_binds(cow=[work]), "needs isolation"),
    ]:
        with pytest.raises(SandboxPolicyError, match=words):
            Sandbox(policy, backend="portable")
    with pytest.raises(SandboxPolicyError, match="home folder"):
        governor.SANDBOX_WORKSPACE.with_binds(cow=[os.path.expanduser("~")])
    with pytest.raises(SandboxPolicyError, match="bind_cow"):
        governor.wrap_with_bubblewrap(["true"], cow_policy("overlay", work))


def test_changes_can_be_applied_again_after_the_user_has_reverted_them(box, work):
    ran(box, "echo ours >a")
    snapshot = box.snapshot()
    for holder, paths in ((snapshot, None), (box, ["a"])):
        holder.apply(force=True)
        (work / "a").write_text("one\n")
        assert kinds_of(holder.apply(paths, force=True), work) == {"a": "modified"}
        (work / "a").write_text("one\n")
    assert b"+ours" in snapshot.diff()
    with pytest.raises(SandboxPolicyError, match="Check the path"):
        snapshot.apply(["misspelt"])


@OVERLAY
def test_a_folder_that_was_read_only_in_a_snapshots_sandbox_takes_changes_in_another(open_cow, work, kind):
    snapshot = open_cow(bind_ro=[*governor.SANDBOX_WORKSPACE.bind_ro, work / "src"]).snapshot()
    ran(box := open_cow(snapshot=snapshot), "echo ours >src/c")
    assert kinds_of(box.changes(), work) == {"src/c": "modified"}


def test_a_file_made_on_the_stroke_of_a_second_before_the_opening_is_not_recent(box, work, store):
    (layer,) = [path.parts[-3] for path in store.glob("layers/*/files/opened")]
    opened_at_ns = int((store / "layers" / layer / "files/opened").read_text())
    origin, stroke_ns = Origin(Store(str(store)), layer, str(work)), opened_at_ns // 10**9 * 10**9
    assert not origin.is_recent(SimpleNamespace(ctime_ns=stroke_ns))
    assert origin.is_recent(SimpleNamespace(ctime_ns=stroke_ns + 10**9))
