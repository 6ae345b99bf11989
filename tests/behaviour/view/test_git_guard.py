"""No command loses the user a commit or a worktree, or leaves a program for the host's git to run."""

import glob
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support.command import keeper_pid
from support.insides import sweep
from support.views import git, make_files, workspace
from support.waiting import until

import governor

pytestmark = pytest.mark.native
MONITOR = "printf '[core]\\nfsmonitor = \"touch %s/ran; false\"\\n' $PWD"


@pytest.fixture(params=["bubblewrap", "landlock"])
def policy(request):
    changes = {"use_bubblewrap": False, "use_landlock": True} if request.param == "landlock" else {}
    return lambda *binds, **more: workspace(*binds, **changes, **more)


@pytest.fixture
def repo(work):
    """It has a large pack, loose objects and two branches."""
    git(work, "init", "-q", "-b", "main")
    (work / "large").write_bytes(os.urandom(400_000))
    git(work, "add", "-A")
    git(work, "commit", "-qm", "first")
    git(work, "gc", "-q")
    git(work, "switch", "-qc", "side")
    git(work, "commit", "-qm", "second", "--allow-empty")
    git(work, "switch", "-q", "main")
    return work


def history(repo):
    git(repo, "fsck", "--no-dangling", "--no-reflogs")
    return sorted(git(repo, "log", "--all", "--format=%s").split())


@pytest.mark.parametrize(
    "accident",
    [
        "rm -rf .git",
        "rm -rf .git; git init -q",
        "git branch -D side && git reflog expire --expire=now --all && git gc -q --prune=now",
        "chmod -R u+w .git/objects; find .git -type f -exec truncate -s 0 {} +",
        "git merge -q side; git fetch -q --depth 1 . side; git reflog expire --expire=now --all; git gc -q --prune=now",
        "echo junk >.git/shallow",
        "git rev-parse main side >new; rm .git/packed-refs; cp new .git/packed-refs",
    ],
)
def test_every_commit_survives(shell, policy, repo, accident):
    result = shell(accident, policy(repo))
    assert history(repo) == ["first", "second"]
    assert "protect_git" in result.message and "could not" not in result.message.replace("git could not read", "")
    assert not glob.glob(f"/var/tmp/governor-git-{result.sandbox or result.run_id}")


@pytest.mark.parametrize("setting", ["filemode maybe", "repositoryformatversion 9", "worktree /none/x", "bare true"])
def test_a_config_that_git_refuses_is_restored(shell, repo, setting):
    result = shell(f"git config core.{setting}", workspace(repo, use_bubblewrap=False, use_landlock=True))
    assert git(repo, "status", "-s") == "" and "protect_git restored" in result.message


def test_an_index_that_was_overwritten_is_moved_aside_by_the_end(shell, policy, repo):
    shell("echo junk >.git/index", policy(repo))
    git(repo, "reset", "-q")
    assert git(repo, "status", "-s") == ""


def test_a_prune_costs_another_worktree_neither_its_branch_nor_what_it_has_staged(shell, policy, repo, on_disk):
    git(repo, "worktree", "add", "-q", linked := on_disk / "linked", "side")
    (linked / "staged").write_text("only in the index")
    git(linked, "add", "staged")
    shell("git worktree prune; git branch -D side; git gc -q --prune=now", policy(repo))
    git(linked, "commit", "-qm", "third")
    assert history(repo) == ["first", "second", "third"]


def test_without_the_guard_the_history_is_gone(shell, policy, repo):
    assert shell("rm -rf .git", policy(repo, protect_git=False)).ok and not (repo / ".git").exists()


def test_everyday_work_draws_no_word(shell, policy, repo):
    result = shell(
        "git merge -q side && git branch -d side && git commit -qm a --allow-empty && git gc -q", policy(repo)
    )
    assert result.ok and "protect_git" not in result.message
    assert git(repo, "for-each-ref", "--format=%(refname)") == "refs/heads/main\n"


def test_worktrees_and_their_repository_survive(shell, policy, repo, on_disk):
    git(repo, "worktree", "add", "-q", linked := on_disk / "linked", "side")
    shell("git worktree prune", policy(repo))
    assert git(linked, "status", "-s") == ""
    shell(f"rm -rf {repo}/.git .git", policy(linked))
    assert git(linked, "status", "-s") == git(repo, "status", "-s") == "" and history(repo) == ["first", "second"]


@pytest.mark.parametrize(
    "plant",
    [
        f"cp -r .git other; {MONITOR} >>other/config; echo ../other >.git/commondir",
        f"{MONITOR} >.git/config.worktree",
        f"{MONITOR} >included",
        f"git init -q in; git -C in commit -qm a --allow-empty; git add in; {MONITOR} >>in/.git/config",
    ],
    ids=["commondir", "config.worktree", "included", "nested"],
)
def test_a_planted_program_is_not_run(shell, policy, repo, plant):
    git(repo, "config", "extensions.worktreeConfig", "true")
    git(repo, "config", "include.path", "../included")
    shutil.copytree(repo, control := repo.with_name("control"))
    for folder, is_guarded in ((repo, True), (control, False)):
        shell(plant, policy(folder, protect_git=is_guarded))
        git(folder, "status")
        assert (folder / "ran").exists() != is_guarded


def test_the_users_own_work_stays_and_is_kept(policy, repo):
    with governor.Sandbox(policy(repo), backend="portable") as box:
        box.run("true")
        git(repo, "config", "core.editor", "mine")
        git(repo, "branch", "-D", "side")
        git(repo, "commit", "-qm", "third", "--allow-empty")
        assert "protect_git" not in box.run("true").message
        result = box.run("git config core.editor theirs && git config a.b c")
        assert "protect_git" in result.message and git(repo, "config", "core.editor") == "mine\n"
        assert ("a.b=c" in git(repo, "config", "-l")) == result.ok
        git(repo, "commit", "-qm", "fourth", "--allow-empty")
        box.run("rm -rf .git")
        assert history(repo) == ["first", "fourth", "third"]
        assert "protect_git" in box.run("echo exit >.git/hooks/pre-commit; chmod -R 0 .git/refs").message
        assert not (repo / ".git/hooks/pre-commit").exists() and len(history(repo)) == 3


def start_repository(folder, subject):
    git(folder, "init", "-q")
    git(folder, "commit", "-qm", subject, "--allow-empty")


@pytest.mark.parametrize("first", ["true", "git init -q", "sleep 60 >/dev/null 2>&1 &"])
def test_a_repository_that_the_user_starts_between_two_commands_is_guarded(policy, work, first):
    with governor.Sandbox(policy(work), backend="portable") as box:
        box.run(first)
        start_repository(work, "mine")
        assert "protect_git restored" in box.run("rm -rf .git").message
        assert history(work) == ["mine"]


def test_a_repository_that_the_user_removes_and_starts_again_is_guarded_with_its_hooks(policy, repo, on_disk):
    (other := on_disk / "other").mkdir()
    start_repository(other, "other")
    with governor.Sandbox(policy(repo, other), backend="portable") as box:
        shutil.rmtree(repo / ".git")
        box.run("true")
        start_repository(repo, "again")
        (hook := repo / ".git/hooks/pre-commit").write_text("mine")
        box.run(f"rm -rf {repo}/.git {other}/.git/objects")
    assert (history(repo), history(other), hook.read_text()) == (["again"], ["other"], "mine")


def test_a_worktree_that_the_user_adds_between_two_commands_is_guarded(policy, repo, on_disk):
    (linked := on_disk / "linked").mkdir()
    with governor.Sandbox(policy(linked), backend="portable") as box:
        git(repo, "worktree", "add", "-q", linked, "side")
        box.run("rm .git")
        assert history(linked) == ["first", "second"]


def test_a_repository_that_the_agent_starts_has_no_hook_and_can_be_removed_while_it_is_empty(policy, work):
    with governor.Sandbox(policy(work), backend="portable") as box:
        assert "protect_git" in box.run("git init -q; echo exit >.git/hooks/pre-commit").message
        assert not (work / ".git/hooks/pre-commit").exists()
        assert "protect_git" not in box.run("rm -rf .git").message
    assert not (work / ".git").exists()


def test_the_guards_writes_are_not_the_commands(shell, policy, repo):
    result = shell("rm -rf .git/objects", policy(repo, write_bytes=200_000))
    assert result.outcome == "exited" and history(repo) == ["first", "second"]


@pytest.mark.root
def test_root_leaves_no_file_of_its_own_and_follows_no_link(shell, policy, repo, on_disk):
    on_disk.chmod(0o755)
    (outside := on_disk / "outside").mkdir()
    subprocess.run(["chown", "-R", "4321:4321", repo], check=True)
    shell(f"rm -rf .git; ln -s {outside} .git/refs; ln -s {outside} .git/objects; ln -s {outside} .git", policy(repo))
    assert history(repo) == ["first", "second"] and not list(outside.iterdir())
    assert {path.lstat().st_uid for path in repo.rglob("*")} == {4321}


def test_the_checks_end_once_the_repository_is_left_alone(repo):
    with governor.Sandbox(workspace(repo)) as box:

        def brings_a_check(line):
            state = f"/var/tmp/governor-git-{box.id}/state"  # Each check writes it anew.
            written_ns = os.stat(state).st_mtime_ns
            box.run(f"sleep 0.02; {line}", cwd=repo).check_returncode()
            return os.stat(state).st_mtime_ns != written_ns

        assert brings_a_check("touch new; git add new")
        assert until(lambda: not brings_a_check("true"), 10)


def test_the_sweep_mends_what_a_dead_keeper_could_not(policy, repo):
    with governor.Sandbox(policy(repo), backend="portable") as box:
        box.start("rm -rf .git; touch done; sleep 30")
        assert until((repo / "done").exists, 30) and not (repo / ".git/HEAD").exists()
        os.kill(keeper_pid(box.id), signal.SIGKILL)
        assert until(lambda: (sweep(), not glob.glob(f"/var/tmp/governor-git-{box.id}"))[1], 30)
    assert history(repo) == ["first", "second"]


def test_a_commit_is_as_on_the_host(shell, policy, repo, on_disk, monkeypatch):
    settings = '[user]\nname=Own\nemail=own@example.org\n[filter "lfs"]\nclean=tr a b\n[http]\nextraHeader=secret\n'
    monkeypatch.setenv(
        "HOME", str(make_files(on_disk / "home", {".gitconfig": settings, ".config/git/ignore": ".env"}))
    )
    make_files(repo, {".gitattributes": "data filter=lfs", "data": "a", ".env": ""})
    result = shell("git add -A && git commit -qm third && git config -l", policy(repo))
    assert result.ok and b"secret" not in result.stdout
    assert git(repo, "log", "-1", "--format=%an %ae") + git(repo, "show", "HEAD:data") == "Own own@example.org\nb"
    assert ".env" not in git(repo, "ls-files")


def test_an_upstream_is_saved_or_the_message_says_why_not(shell, policy, repo, on_disk):
    git(on_disk, "clone", "-q", repo, clone := on_disk / "clone")
    result = shell("git checkout side", policy(clone))
    assert ("branch.side.remote" in git(clone, "config", "-l")) != ("protect_git" in result.message)


def test_the_message_names_what_to_bind(shell, policy, repo, on_disk):
    make_files(repo, {"part/file": ""})
    assert f"bind {repo} with" in shell("git status", policy(repo / "part")).message
    (on_disk / "env/bin").mkdir(parents=True)
    (on_disk / "env/bin/python").symlink_to(sys.executable)
    hook = f"#!/bin/sh\nINSTALL_PYTHON={on_disk}/env/bin/python\necho '`pre-commit` not found' >&2; exit 1\n"
    (make_files(repo, {".git/hooks/pre-commit": hook}) / ".git/hooks/pre-commit").chmod(0o755)
    assert f"bind {on_disk}/env with" in shell("git commit -m a --allow-empty", policy(repo)).message


@pytest.mark.parametrize("protect_git", [True, False])
def test_the_message_names_each_repository_that_a_shared_clone_borrows_from(shell, policy, repo, on_disk, protect_git):
    git(on_disk, "clone", "-q", "--shared", repo, middle := on_disk / "middle")
    git(on_disk, "clone", "-q", "--shared", middle, clone := on_disk / "clone")
    needed = [middle / ".git/objects", repo / ".git/objects"]
    assert (
        f"bind {needed[0]} and {needed[1]} with bind_ro"
        in shell("git log", policy(clone, protect_git=protect_git)).message
    )
    assert f"bind {needed[1]} with bind_ro" in shell("git log", policy(clone, ro=needed[:1])).message
    assert shell("git log", policy(clone, ro=needed)).ok
    assert "bind" not in shell(f"git show {'1' * 40}", policy(clone, ro=needed)).message


def test_git_does_not_add_a_hidden_file_as_an_empty_one(repo):
    for name in ("key [1].env", "notes"):
        (repo / name).write_text("secret")
    policy = governor.SANDBOX_WORKSPACE.with_binds(rw=[repo]).replace(hide=[f"{repo}/*.env"])
    result = governor.run_sandboxed(["sh", "-c", "git add -A && git status --short"], policy, backend="portable")
    assert result.stdout == b"A  notes\n"
