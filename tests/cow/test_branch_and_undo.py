"""`branch` changes nothing of the user's, and `undo` takes an apply back while it keeps what they have done since."""

import os

import pytest
from support.checkouts import git_state, ran, sh
from support.cow import contents, kinds_of
from support.views import git

from cow.test_git import COMMIT, branches, subjects
from governor import ApplyConflict, SandboxPolicyError, undo


def test_a_branch_has_the_agents_commits_and_one_more_without_the_users_or_ignored_work(repo, open_cow):
    sh(repo, "seq 30 >text; git add text; git commit -qm text; sed -i 29s/$/mine/ text; echo mine | tee b draft")
    box = open_cow()
    ran(box, "echo more >>a; git commit -qm second a; sed -i 2s/$/ours/ text; rm src/c; ln -s a link")
    ran(box, "mkdir build; echo x >build/x")
    before = contents(repo), git_state(repo)
    name = box.branch()
    assert name == f"governor/{box.id}" and (contents(repo), git_state(repo)) == before
    assert subjects(repo, name)[1:] == ["second", "text", "first"]
    assert git(repo, "show", "--format=", "--name-status", name).split() == ["A", "link", "D", "src/c", "M", "text"]
    assert git(repo, "show", f"{name}:text") == sh(repo, "seq 30 | sed 2s/$/ours/")
    assert box.branch() == f"{name}-2" and box.snapshot().branch("fix/login") == "fix/login"


@pytest.mark.parametrize(
    "line", [COMMIT, "echo more >>a", f"{COMMIT}; git reset -q HEAD~1", "echo more >>a; rm -rf .git"]
)
def test_a_branch_has_the_files_however_they_were_left(repo, open_cow, line):
    ran(box := open_cow(), line)
    name = box.branch()
    assert len(subjects(repo, name)) == 2 and git(repo, "show", f"{name}:a") == "one\nmore\n"


def test_what_the_agent_has_uncommitted_by_a_reset_is_on_the_branch(repo, open_cow):
    sh(repo, "echo mine >>b; git commit -qam mine")
    ran(box := open_cow(), "git reset -q HEAD~1")
    assert git(repo, "diff", "main", box.branch()) == ""


def test_a_branch_is_refused_with_the_cause(repo, open_cow):
    sh(repo, "echo mine >draft")
    box = open_cow()
    with pytest.raises(SandboxPolicyError, match="nothing that your history lacks"):
        box.branch()
    ran(box, COMMIT)
    for name, words in (("main", "is taken"), ("main/below", "is taken"), ("a b", "takes no"), ("-f", "takes no")):
        with pytest.raises(SandboxPolicyError, match=words):
            box.branch(name)
    ran(box, "echo ours >>draft")
    with pytest.raises(ApplyConflict, match=r"draft.* not committed"):
        box.branch()
    assert branches(repo) == ["main"]


def test_undo_gives_back_the_files_and_the_branch_and_keeps_the_commits(repo, open_cow):
    sh(repo, "echo mine >>b; mkdir -m 750 empty; echo untracked >u; chmod 600 u")
    os.setxattr(repo / "u", "user.note", b"mine")
    ran(box := open_cow(), f"{COMMIT}; rm -r src u empty; echo file >src; mkdir -p x/y; echo z >x/y/z; chmod +x b")
    before = contents(repo), git_state(repo)
    made = box.apply()
    assert {change.path for change in undo(repo / "x")} == {change.path for change in made}
    assert (contents(repo), git_state(repo)) == before and os.getxattr(repo / "u", "user.note") == b"mine"
    assert subjects(repo, f"governor/{box.id[:8]}-main") == ["second", "first"]
    assert box.apply() == made and subjects(repo) == ["second", "first"]


def test_undo_keeps_what_the_user_has_done_since(repo, open_cow):
    sh(repo, "seq 30 >text; git add text; git commit -qm text")
    ran(box := open_cow(), "sed -i 2s/$/ours/ text; mkdir new; echo x >new/x; git add -A; git commit -qm second")
    sh(repo, "sed -i 15s/$/before/ text")
    box.apply()
    box.close()
    sh(repo, "sed -i 29s/$/after/ text; echo mine >new/mine; git commit -qam mine")
    assert kinds_of(undo(repo), repo) == {"text": "modified", "new/x": "deleted"}
    assert (repo / "text").read_text() == sh(repo, "seq 30 | sed '15s/$/before/; 29s/$/after/'")
    assert subjects(repo)[:2] == ["mine", "second"] and (repo / "new/mine").exists()


def test_undo_gives_back_what_force_overwrote_and_refuses_to_overwrite_later_work(box, work):
    ran(box, "echo ours | tee a b")
    sh(work, "echo theirs >a")
    box.apply(force=True)
    sh(work, "echo later >b")
    with pytest.raises(ApplyConflict, match="Nothing was undone"):
        undo(work)
    assert sh(work, "cat a; echo ours >b") == "ours\n"
    undo(work)
    assert sh(work, "cat a b") == "theirs\ntwo\n"


def test_undo_reaches_back_ten_applies_even_in_a_folder_that_has_moved(box, work):
    for number in range(12):
        ran(box, f"echo {number} >a")
        assert box.apply() and not box.apply()
    moved = work.rename(work.parent / "moved")
    for number in range(10, 0, -1):
        undo(moved)
        assert (moved / "a").read_text() == f"{number}\n"
    with pytest.raises(SandboxPolicyError, match="no apply to undo"):
        undo(moved)
