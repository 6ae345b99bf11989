"""`.git` is applied as a repository, and not as files."""

import pytest
from support.cow import kinds_of
from support.views import git

from cow.test_changes import ran
from governor import ApplyConflict, SandboxNotAvailable, Snapshot

COMMIT = "echo more >>a; git commit -qam second"


def subjects(repo, *words):
    git(repo, "fsck", "--no-dangling")
    return git(repo, "log", "--format=%s", *words).split()


def test_commits_branches_and_the_index_cross_and_nothing_else_does(repo, open_cow):
    git(repo, "branch", "old")
    config, box = (repo / ".git/config").read_text(), open_cow()
    ran(box, f"git switch -qc fix; {COMMIT}; git branch -qD old; git gc -q; echo staged >b; git add b")
    ran(box, "git config core.fsmonitor evil; echo evil >.git/hooks/pre-commit; git worktree add -q --detach ~/w")
    assert kinds_of(box.changes(), repo) == {"a": "modified", "b": "modified"}
    git(repo, "status")
    box.apply()
    assert subjects(repo) == ["second", "first"] and git(repo, "status", "-sb") == "## fix\nM  b\n"
    assert git(repo, "branch", "--format=%(refname:short)").split() == ["fix", "main", "old"]
    assert (repo / ".git/config").read_text() == config
    assert not (repo / ".git/hooks/pre-commit").exists() and not (repo / ".git/worktrees").exists()
    ran(box, "git commit -qm third")
    box.apply()
    assert subjects(repo) == ["third", "second", "first"] and git(repo, "status", "-s") == ""


@pytest.mark.parametrize(("users", "path"), [("commit", ".git/refs/heads/main"), ("add", ".git/index")])
def test_a_ref_that_the_user_has_moved_or_an_index_with_their_work_conflicts(repo, open_cow, users, path):
    ran(box := open_cow(), COMMIT)
    (repo / "b").write_text("the user's")
    git(repo, *(["commit", "-qam", "mine"] if users == "commit" else ["add", "b"]))
    with pytest.raises(ApplyConflict) as raised:
        box.apply()
    assert raised.value.paths == [str(repo / path)] and (repo / "a").read_text() == "one\n"


def test_a_forced_apply_keeps_the_users_commits_on_a_branch(repo, open_cow):
    ran(box := open_cow(), COMMIT)
    git(repo, "commit", "-qm", "mine", "--allow-empty")
    branch = f"main-before-apply-{git(repo, 'rev-parse', 'HEAD')[:7]}"
    with pytest.raises(ApplyConflict, match="-before-apply-"):
        box.apply()
    assert "before-apply" not in git(repo, "branch")
    box.apply(force=True)
    assert (subjects(repo), subjects(repo, branch)) == (["second", "first"], ["mine", "first"])


def test_a_wrecked_repository_and_a_refreshed_index_are_no_change(repo, open_cow):
    for line in ("touch a; git status", "rm -rf .git"):
        ran(box := open_cow(), line)
        assert box.apply() == [] and subjects(repo) == ["first"]
        box.close()
    assert Snapshot.list() == []


def test_a_commit_alone_is_kept(repo, open_cow):
    ran(box := open_cow(), "git commit -qm second --allow-empty")
    box.close()
    assert Snapshot.get(box.id).apply() == [] and subjects(repo) == ["second", "first"]


def test_a_new_repository_gets_its_commits_and_none_of_its_settings(open_cow, work):
    box = open_cow()
    ran(box, "git init -q in; cd in; echo x >x; git add x; git commit -qm inner; git config core.fsmonitor evil")
    box.apply()
    assert subjects(work / "in") == ["inner"] and git(work / "in", "status", "-s") == ""
    assert "evil" not in (work / "in/.git/config").read_text()


def test_a_linked_worktrees_repository_is_copy_on_write_too(repo, open_cow, on_disk):
    git(repo, "worktree", "add", "-qb", "side", linked := on_disk / "linked")
    ran(box := open_cow(linked), COMMIT)
    assert subjects(repo, "--all") == ["first"]
    with box.fork() as fork:
        assert kinds_of(fork.apply(), linked) == {"a": "modified"}
    assert subjects(linked) == ["second", "first"] and subjects(repo) == ["first"]
    assert git(linked, "status", "-s") == git(repo, "status", "-s") == ""


def test_a_commit_that_the_sandbox_has_packed_is_not_lost(repo, open_cow):
    git(repo, "gc", "-q")
    ran(box := open_cow(), f"git switch -qc fix; {COMMIT}")
    box.apply()
    ran(box, "git commit -qm third --allow-empty; git gc -q")
    box.apply()
    assert subjects(repo) == ["third", "second", "first"]
    git(repo, "gc", "-q")
    ran(box := open_cow(), "git commit -qm fourth --allow-empty; git gc -q")
    git(repo, "commit", "-qm", "mine", "--allow-empty")
    with pytest.raises(ApplyConflict):
        box.apply()


def test_a_clone_by_path_works_or_the_message_gives_the_way_round(repo, open_cow):
    """The kernel can't keep a file's inode number through an ordinary user's overlay, and git checks it."""
    result = (box := open_cow()).run("git clone -q . by-path")
    assert result.ok or "`file://` URL, or pass `--no-hardlinks`" in result.message, result.stderr
    ran(box, 'git clone -q "file://$PWD" by-url && git clone -q --no-hardlinks . by-copy')


def test_a_new_submodule_gets_its_repository(repo, open_cow):
    ran(
        box := open_cow(),
        'git -c protocol.file.allow=always submodule add -q "file://$PWD" sub; '
        "git -C sub commit -qm inner --allow-empty",
    )
    ran(box, "git commit -qam outer")
    box.apply()
    assert subjects(repo / "sub") == ["inner", "first"] and git(repo, "status", "-s") == ""


def test_a_split_index_follows_the_new_commit(repo, open_cow):
    ran(box := open_cow(), "git update-index --split-index; echo new >n; git add n; git commit -qm second")
    box.apply()
    assert subjects(repo) == ["second", "first"] and git(repo, "status", "-s") == ""


def test_a_ref_that_cannot_be_moved_safely_stops_the_apply_before_it_writes(repo, open_cow, on_disk):
    git(repo, "branch", "fix")
    git(repo, "worktree", "add", "-qb", "other", on_disk / "linked")
    for line, error in (
        ("git branch -qD fix; git switch -qc fix/one", SandboxNotAvailable),
        ("git update-ref refs/heads/other HEAD", ApplyConflict),
    ):
        ran(box := open_cow(), f"{COMMIT}; {line}")
        with pytest.raises(error):
            box.apply()
        assert (repo / "a").read_text() == "one\n"
