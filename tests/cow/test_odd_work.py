"""Work that an agent has damaged or laid out oddly lands as far as it can, and only where the user was told."""

import pytest
from support.checkouts import ran, sh
from support.cow import kinds_of
from support.views import git

from governor import undo
from governor.cli import main

COMMIT = "echo more >>a; git commit -qam second"
FILE_OF = "file_of() { local id=$(git rev-parse $1); echo .git/objects/${id:0:2}/${id:2}; }"


@pytest.fixture
def kind():
    return "overlay"


def notes_of_diff(box, capfd):
    capfd.readouterr()
    assert main(["diff", box.id]) == 0
    return capfd.readouterr().err


@pytest.mark.parametrize("damage", ["cp -f /dev/null", "cp -f a", "rm -f"])
def test_a_damaged_commit_is_named_and_lands_once_it_is_mended(repo, open_cow, damage, caplog):
    box = open_cow()
    ran(box, f"git switch -qc good; git commit -qm good --allow-empty; git switch -q main; {COMMIT}")
    path = ran(box, f"{FILE_OF}; file_of HEAD").strip()
    ran(box, f"cp {path} ~/saved; {damage} {path}")
    with pytest.raises(RuntimeError, match="can't be a branch"):
        box.branch()
    assert kinds_of(box.apply(), repo) == {"a": "modified"}
    assert "main is left out" in caplog.text
    assert git(repo, "log", "--all", "--format=%s").split() == ["good", "first"]
    ran(box, f"cp -f ~/saved {path}")
    box.apply()
    assert git(repo, "log", "--format=%s").split() == ["second", "first"]


def test_a_forged_ancestry_moves_no_branch(repo, open_cow):
    sh(repo, "for n in {1..60}; do git commit -qm mine --allow-empty; done")
    mine = git(repo, "rev-parse", "main")
    box = open_cow()
    ran(
        box,
        f"{FILE_OF}; first=$(git rev-parse HEAD~60); after=$(git commit-tree -m x -p HEAD HEAD^{{tree}}); "
        "git reset -q $(git commit-tree -m new -p $first HEAD^{tree}); "
        "cp -f $(file_of $after) $(file_of $first)",
    )
    box.apply()
    assert git(repo, "rev-parse", "main") == mine


def test_commits_do_not_follow_a_link_to_another_repository(repo, open_cow, on_disk):
    sh(on_disk, "git init -q other; git -C other commit -qm other --allow-empty; ln -s ../other work/in")
    box = open_cow()
    ran(box, "rm in; git init -qb inner in; cd in; echo x >x; git add x; git commit -qm inner")
    box.apply()
    assert git(repo / "in", "log", "--format=%s").split() == ["inner"]
    assert git(on_disk / "other", "count-objects").startswith("2 objects")


def test_files_that_look_like_a_git_folder_are_not_taken_for_a_linked_worktrees_repository(repo, open_cow, on_disk):
    git(repo, "worktree", "add", "-qb", "side", linked := on_disk / "linked")
    box = open_cow(linked)
    ran(box, "git init -q --bare ~/bare; cp -r ~/bare/{HEAD,config,objects,refs} .")
    box.apply()
    ran(box, COMMIT)
    box.apply()
    assert git(repo, "log", "--format=%s", "side").split() == ["second", "first"]


def test_a_lock_in_the_users_repository_is_explained_and_the_next_apply_finishes(repo, open_cow):
    box = open_cow()
    ran(box, COMMIT)
    (repo / ".git/index.lock").touch()
    with pytest.raises(OSError, match=r"(?s)files were applied.*index\.lock.*apply again"):
        box.apply()
    (repo / ".git/index.lock").unlink()
    box.apply()
    assert git(repo, "log", "--format=%s").split() == ["second", "first"]


def test_a_new_repository_that_git_refuses_leaves_no_draft(repo, open_cow):
    box = open_cow()
    ran(
        box,
        "git init -q in; cd in; echo x >x; blob=$(git hash-object -w x); "
        "git update-ref HEAD $(git commit-tree -m bad $(printf '100644 blob %s\\t.git' $blob | git mktree))",
    )
    with pytest.raises(OSError, match="files were applied"):
        box.apply()
    assert [path.name for path in (repo / "in").iterdir()] == ["x"]


def test_diff_says_where_a_repository_without_a_checkout_would_be_made(repo, open_cow, capfd):
    box = open_cow()
    ran(box, "git init -q --bare .git/modules/stray")
    assert "a new repository in .git/modules/stray" in notes_of_diff(box, capfd)


def test_diff_names_every_mode_that_a_patch_cannot_carry(box, capfd):
    ran(box, "mkdir -m 777 open; mkdir usual; touch open/x usual/x f{000..250}; chmod 666 f*")
    notes = notes_of_diff(box, capfd)
    assert "open (a new folder, with the mode 777)" in notes and "f250 (its mode, now 666)" in notes
    assert "usual" not in notes


def test_undo_after_an_apply_that_only_made_a_branch_leaves_the_one_before(repo, open_cow):
    first, second = open_cow(), open_cow()
    ran(first, "echo first >a")
    ran(second, "git switch -qc side; git commit -qm side --allow-empty")
    first.apply()
    second.apply()
    assert undo(repo) == []
    assert kinds_of(undo(repo), repo) == {"a": "modified"}


def test_an_edit_lands_in_a_file_whose_mode_shuts_out_its_owner(box, work):
    ran(box, "echo new >b")
    (work / "b").chmod(0)
    assert kinds_of(box.apply(), work) == {"b": "modified"}
    undo(work)
    assert (work / "b").stat().st_mode & 0o777 == 0
    (work / "b").chmod(0o600)
    assert (work / "b").read_text() == "two\n"
