"""What a sandbox changes in a `bind_cow` folder can be listed, shown, applied and dropped, and is never lost."""

import asyncio
import os
import struct
import subprocess

import pytest
from support.callers import GOVERNOR, call
from support.checkouts import ran, sh
from support.cow import contents, cow_policy, kinds_of
from support.views import git, make_files

import governor
from governor import ApplyConflict, AsyncSandbox, Sandbox, SandboxPolicyError, Snapshot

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
        ("mv a x", "mv a y", "a"),
        ("printf '\\0ours' >>a", "sed -i 1itheirs a", "a"),
        ("echo ours >a", "touch -r a t; echo two >a; touch -r t a; rm t", "a"),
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
        assert ran(fork, "cat src/.env later || :") == ""
    box.restore(snapshot := box.snapshot())
    assert ran(box, "cat src/.env later || :") == ran(open_cow(snapshot=snapshot), "cat src/.env later || :") == ""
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


@pytest.mark.parametrize("kind", ["copy"])
def test_under_landlock_the_original_is_out_of_view_and_the_message_says_so(box, work, kind):
    assert "commands work in a copy" in box.run(f"cat {work}/a").message
    assert box.run("cat c", cwd=work / "src").stdout == b"three\n"


@pytest.mark.root
def test_a_mount_below_the_folder_is_part_of_its_base(work):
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


def test_a_patch_leaves_out_git_and_what_the_users_git_ignores(open_cow, repo):
    box = open_cow()
    ran(box, "echo more >>a; mkdir build; echo x >build/x; echo '*.o' >src/.gitignore; echo x >src/x.o; git add a")
    subprocess.run(["git", "apply"], input=box.diff(), cwd=repo, check=True)
    assert git(repo, "status", "-s", "--ignored") == " M a\n?? src/.gitignore\n!! src/x.o\n"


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
                with pytest.raises(SandboxPolicyError, match="top of a git checkout"):
                    await fork.branch()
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


def test_what_the_user_has_reverted_is_applied_again_only_by_name_and_force(box, work):
    ran(box, "echo ours >a")
    snapshot = box.snapshot()
    snapshot.apply()
    for holder in (snapshot, box):
        (work / "a").write_text("one\n")
        assert holder.apply() == holder.apply(force=True) == holder.changes() == []
        assert kinds_of(holder.apply(["a"], force=True), work) == {"a": "modified"}
    with pytest.raises(SandboxPolicyError, match="Check the path"):
        snapshot.apply(["misspelt"])


LINES = "".join(f"line {number}\n" for number in range(1, 31))
OURS, THEIRS = "sed -i '2s/$/ ours/'", "sed -i '29s/$/ theirs/'"
BOTH = LINES.replace("line 2\n", "line 2 ours\n").replace("line 29\n", "line 29 theirs\n")


@pytest.mark.parametrize(
    ("ours", "theirs", "path"),
    [
        (f"{OURS} text", f"{THEIRS} text", "text"),
        (f"{OURS} text; mv text moved", f"{THEIRS} text", "moved"),
        (f"{OURS} text", f"{THEIRS} text; mv text src/moved", "src/moved"),
        (f"{OURS} text; mv text moved", f"{THEIRS} text; mv text moved", "moved"),
    ],
)
def test_edits_to_different_lines_both_land_and_follow_a_rename(open_cow, work, ours, theirs, path):
    (work / "text").write_text(LINES)
    ran(box := open_cow(), ours)
    sh(work, theirs)
    assert b"line 29" not in box.diff() and b"+line 2 ours" in box.diff()
    box.apply()
    assert {name: detail for name, (_, detail) in contents(work).items() if b"line" in (detail or b"")} == {
        path: BOTH.encode()
    }


def test_a_touch_is_no_conflict_and_a_mode_merges_with_an_edit(box, work):
    ran(box, "echo ours >a; chmod +x b; touch src/c")
    sh(work, "touch a; echo theirs | tee b src/c")
    assert kinds_of(box.apply(), work) == {"a": "modified", "b": "modified"}
    assert sh(work, "cat a b src/c; test -x b") == "ours\ntheirs\ntheirs\n"


def test_an_agent_can_go_on_and_be_applied_again_from_a_snapshot(open_cow, work):
    ran(box := open_cow(), "echo first >a; echo first >new")
    box.close()
    later = open_cow(snapshot=box.id)
    Snapshot.get(box.id).apply()
    ran(later, "echo second >a; rm new")
    assert b"-first\n+second" in later.diff()
    assert kinds_of(later.apply(), work) == {"a": "modified", "new": "deleted"}


def test_work_from_before_a_restore_is_not_taken_back(box, work):
    clean = box.snapshot()
    for name in ("a", "b"):
        ran(box, f"echo ours >{name}")
        assert kinds_of(box.apply(), work) == {name: "modified"}
        box.restore(clean)
    assert sh(work, "cat a b") == "ours\nours\n"


def test_an_ignored_path_is_written_or_deleted_only_when_asked_for(open_cow, repo, caplog):
    sh(repo, "echo .env >>.git/info/exclude; echo key >.env; mkdir build; echo old >build/old")
    ran(box := open_cow(), "git clean -qfdx; echo fix >>a; mkdir build; echo new >build/new; echo x >later")
    sh(repo, "echo later >>.gitignore")
    ignored = {os.path.relpath(change.path, repo) for change in box.changes() if change.ignored}
    assert ignored == {".env", "build/old", "build/new", "later"}
    assert b".env" not in box.diff() and b"-key" in box.diff(ignored=True)
    assert kinds_of(box.apply([repo]), repo) == {"a": "modified"}
    assert ".env (deleted)" in caplog.text and "build/ (1 added, 1 deleted)" in caplog.text
    assert sh(repo, "cat .env build/*") == "key\nold\n"
    assert kinds_of(box.apply(["build"]), repo) == {"build/old": "deleted", "build/new": "added"}
    assert kinds_of(box.apply(ignored=True), repo) == {".env": "deleted", "later": "added"}


def test_an_ignored_hook_does_not_land_and_the_agents_own_rules_hide_nothing(open_cow, repo):
    sh(repo, "mkdir build; echo ok >build/pre-commit; git config core.hooksPath build")
    box = open_cow()
    ran(box, "echo evil >>build/pre-commit; mkdir tests; echo '*' >tests/.gitignore; echo evil >tests/conftest.py")
    assert b"tests/conftest.py" in box.diff()
    assert kinds_of(box.apply(), repo).keys() == {"tests/.gitignore", "tests/conftest.py"}
    assert (repo / "build/pre-commit").read_text() == "ok\n"


def test_a_tracked_file_is_not_ignored_and_nor_is_a_folder_that_an_outer_repository_ignores(open_cow, repo):
    sh(repo, "mkdir build; echo old | tee build/tracked build/other; git add -f build/tracked")
    for folder, ignored in ((repo, ["other"]), (repo / "build", [])):
        ran(box := open_cow(folder), f"cd {'build' if ignored else '.'}; echo new | tee tracked other")
        assert [os.path.basename(change.path) for change in box.changes() if change.ignored] == ignored
        assert b"build/tracked" in box.diff()


def test_a_move_into_an_ignored_path_is_a_conflict(open_cow, repo):
    ran(box := open_cow(), "mkdir build; mv a build/kept")
    with pytest.raises(ApplyConflict, match="build/kept") as raised:
        box.apply()
    assert raised.value.paths == [str(repo / "a")] and (repo / "a").exists()
    assert kinds_of(box.apply(ignored=True), repo) == {"a": "deleted", "build/kept": "added"}


def test_files_get_the_time_of_the_apply_in_the_sandboxs_order(box, work):
    ran(box, "touch -d 2001-01-01 z.o; echo 1 >a; touch -d 2002-01-01 a; touch -d 2000-01-01 src/z.c")
    (work / "built").touch()
    box.apply()
    times = [(work / name).stat().st_mtime_ns for name in ("built", "src/z.c", "z.o", "a")]
    assert times == sorted(set(times))


def test_a_file_keeps_its_acl_and_its_attributes(open_cow, work):
    entries = [(1, 6, -1), (2, 6, 12345), (4, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    wanted = {"system.posix_acl_access": acl, "user.note": b"mine"}
    for name, value in wanted.items():
        os.setxattr(work / "a", name, value)
    ran(box := open_cow(), "cp a x; echo more >>x; chmod 660 x; mv x a")
    box.apply()
    assert {name: os.getxattr(work / "a", name) for name in os.listxattr(work / "a")} == wanted
    assert (work / "a").read_text() == "one\nmore\n"


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
def test_git_apply_takes_the_patch_of_binary_large_renamed_and_filtered_files(open_cow, work, on_disk, hash_name):
    sh(work, f"git init -q --object-format={hash_name}; printf '\\0old' >binary; seq 100 >text; truncate -s 17M large")
    sh(work, "git config filter.up.clean 'tr a-z A-Z'; git config filter.up.smudge 'tr A-Z a-z'")
    sh(work, "echo 'a filter=up' >.gitattributes; truncate -s 18M moved; git add a; git commit -qm first")
    box = open_cow()
    ran(box, "printf new >>binary; mv text 'te xt'; seq 999 >>large; mv moved 'mo\tved'; echo more >>a")
    patch = box.diff()
    assert b"rename from text" in patch and b"rename from moved" in patch
    sh(on_disk, "cp -a work patched")
    subprocess.run(["git", "apply"], input=patch, cwd=on_disk / "patched", check=True)
    box.apply()
    assert contents(on_disk / "patched") == contents(work)


def test_a_large_file_counts_as_binary_and_a_sparse_one_stays_sparse(open_cow, work):
    sh(work, "seq 2400000 >large")
    ran(box := open_cow(), "sed -i 1s/1/ours/ large; truncate -s 400M sparse")
    sh(work, "echo theirs >>large")
    with pytest.raises(ApplyConflict, match="large"):
        box.apply()
    box.apply(["sparse"])
    assert (work / "sparse").stat().st_size == 400 << 20 and (work / "sparse").stat().st_blocks < 100


@OVERLAY
def test_a_long_diff_can_be_cancelled_and_leaves_the_sandbox_free(kind, work, store):
    async def main():
        async with AsyncSandbox(cow_policy(kind, work), backend="portable", keep_changes=False) as box:
            await box.run("truncate -s 900M $(seq 2000)")  # Its patch would take hours.
            diff = asyncio.ensure_future(box.diff())
            assert (await box.run("sleep 0.5")).ok and not diff.done()
            diff.cancel()
            with pytest.raises(asyncio.CancelledError):
                await diff
            assert [path.name for path in (store / "boxes").iterdir()] == [box.id]

    asyncio.run(main())


@OVERLAY
def test_folders_a_thousand_deep(open_cow, repo, kind):
    box = open_cow()
    ran(
        box,
        "python3 -c \"import os\nfor _ in range(1000): os.mkdir('deep'); os.chdir('deep')\nopen('f', 'w').write('x')\"",
    )
    assert b"+x" in box.diff() and len(box.apply()) == 1
    assert len(governor.undo(repo)) == 1 and not (repo / "deep").exists()


def test_a_sandbox_without_bind_cow_says_so(work):
    with Sandbox(governor.SANDBOX_WORKSPACE.with_binds(rw=[work]), backend="portable") as box:
        snapshot = box.snapshot()
        calls = [getattr(holder, name) for holder in (box, snapshot) for name in ("changes", "diff", "apply", "branch")]
        for method in (*calls, box.discard, box.fork):
            with pytest.raises(SandboxPolicyError, match="bind_cow"):
                method()


def test_a_file_that_is_named_like_a_draft_is_a_file_like_any_other(box, work):
    ran(box, "echo ours | tee a .governor-draft-0")
    sh(work, "echo mine >.governor-draft-1")
    box.apply()
    assert sh(work, "cat a .governor-draft-*") == "ours\nours\nmine\n"
