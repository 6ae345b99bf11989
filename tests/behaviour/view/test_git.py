"""`protect_git`, against real repositories."""

import shutil

import pytest
from support.views import git, make_files, workspace

COMMIT = "echo a >>file && git add -A && git commit -qm agent"


@pytest.fixture
def repo(work):
    git(work, "init", "-q")
    git(work, "commit", "-qm", "first", "--allow-empty")
    return work


@pytest.fixture
def linked(repo, on_disk):
    git(repo, "worktree", "add", "-q", on_disk / "linked")
    return on_disk / "linked"


def test_everyday_git_works(shell, repo):
    line = f"git switch -qc side && {COMMIT} && echo b >file && git stash -q && git switch -q - && git merge -q side"
    result = shell(f"{line} && git tag v1 && git gc -q && git worktree add -q /tmp/other", workspace(repo))
    assert result.ok and result.enforced["protect_git"] == "namespace", result.stderr
    assert git(repo, "log", "--format=%s") == "agent\nfirst\n"


@pytest.mark.parametrize(
    "accident",
    [
        "echo exit >.git/hooks/pre-commit",
        "git config core.fsmonitor evil",
        "echo '[alias]' >>.git/config",
        "mv .git/hooks .git/old",
        "mv .git aside",
    ],
)
def test_what_git_runs_on_the_host_cannot_be_changed(shell, repo, accident):
    refused = shell(accident, workspace(repo))
    assert not refused.ok and "protect_git" in refused.message
    assert shell(accident, workspace(repo, protect_git=False)).ok


def test_a_missing_hooks_folder_cannot_be_planted(shell, repo):
    shutil.rmtree(repo / ".git/hooks")
    assert not shell("mkdir -p .git/hooks && touch .git/hooks/pre-commit", workspace(repo)).ok
    assert not list((repo / ".git/hooks").iterdir())


def test_a_moved_nested_or_bare_repository_is_protected(shell, repo, on_disk):
    assert not shell("touch /app/.git/hooks/x", workspace(repo, bind_at={repo: "/app"})).ok
    assert not shell(f"touch {repo}/.git/hooks/x || mv {repo} {on_disk}/aside", workspace(on_disk, repo)).ok
    git(on_disk, "clone", "-q", "--bare", repo, "bare")
    assert shell("! touch hooks/x && git branch side", workspace(on_disk / "bare")).ok


@pytest.mark.parametrize("place", [None, "/app"])
def test_a_linked_worktree_brings_its_git_folder_and_no_more(shell, repo, linked, place):
    make_files(repo, {"private": "secret"})
    policy = workspace(linked, bind_at={linked: place} if place else ())
    assert shell(f"git status -s && {COMMIT} && ls -A {repo}", policy).stdout == b".git\n"
    assert git(linked, "log", "-1", "--format=%s") == "agent\n"
    for path in (".git", *(f"{repo}/.git/{name}" for name in ("hooks/x", "config", "worktrees/linked/commondir"))):
        assert not shell(f"echo >>{path}", policy).ok
    assert not shell("git status", policy.replace(protect_git=False)).ok


def test_a_linked_worktree_cannot_prune_the_others(shell, repo, linked, on_disk):
    git(repo, "worktree", "add", "-q", on_disk / "sibling")
    shell("git worktree prune", workspace(linked))
    assert git(on_disk / "sibling", "status", "-s") == ""


@pytest.mark.parametrize("forgery", ["another's worktree", "the repository", "a commondir of its own"])
def test_a_forged_pointer_brings_nothing_into_view(shell, repo, linked, on_disk, forgery):
    folder = on_disk / "agent"
    target = {"another's worktree": repo / ".git/worktrees/linked", "the repository": repo / ".git"}
    own = {"worktrees/x/gitdir": f"{folder}/.git", "worktrees/x/commondir": f"{repo}/.git", "HEAD": ""}
    make_files(folder, own | {".git": f"gitdir: {target.get(forgery, folder / 'worktrees/x')}\n"})
    assert shell(f"test ! -e {repo}", workspace(folder)).ok
