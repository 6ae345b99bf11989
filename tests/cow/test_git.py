"""An agent's commits arrive in the user's repository, and none of the user's own state moves unless that is safe."""

import pytest
from support.checkouts import git_state, ran, sh
from support.cow import kinds_of
from support.views import git

from governor import ApplyConflict, Snapshot

COMMIT = "echo more >>a; git commit -qam second"


def subjects(repo, *words):
    git(repo, "fsck", "--no-dangling")
    return git(repo, "log", "--format=%s", *words, "--").splitlines()


def branches(repo):
    return git(repo, "branch", "--format=%(refname:short)").split()


def test_the_branch_is_fast_forwarded_and_no_setting_or_hook_crosses(repo, open_cow):
    git(repo, "branch", "old")
    config, box = (repo / ".git/config").read_text(), open_cow()
    ran(box, f"{COMMIT}; git tag -am v1 v1; git branch -qD old; git gc -q; echo staged >b; git add b")
    ran(box, "git config core.fsmonitor evil; echo evil >.git/hooks/pre-commit; git worktree add -q --detach ~/w")
    assert kinds_of(box.apply(), repo) == {"a": "modified", "b": "modified"}
    assert subjects(repo) == subjects(repo, "v1") == ["second", "first"]
    assert git(repo, "status", "-sb") == "## main\n M b\n" and branches(repo) == ["main", "old"]
    assert (repo / ".git/config").read_text() == config
    assert not (repo / ".git/hooks/pre-commit").exists() and not (repo / ".git/worktrees").exists()
    ran(box, "git commit -qm third; git gc -q")
    box.apply()
    assert subjects(repo) == ["third", "second", "first"] and git(repo, "status", "-s") == ""


@pytest.mark.parametrize(
    "users",
    [
        "echo mine >b; git commit -qam mine",
        "echo mine >b; git add b",
        "echo mine >n; git add -N n",
        "git switch -qc other",
        "git switch -q --detach",
    ],
)
def test_otherwise_the_files_land_uncommitted_and_the_commits_on_a_new_branch(repo, open_cow, users, caplog):
    ran(box := open_cow(), COMMIT)
    sh(repo, users)
    before, main = git_state(repo), git(repo, "rev-parse", "main")
    box.apply()
    name = f"governor/{box.id[:8]}-main"
    assert git_state(repo).replace(" M a\n", "") == before != git_state(repo)
    assert git(repo, "rev-parse", "main") == main
    assert subjects(repo, name) == ["second", "first"] and name in caplog.text


def test_the_user_stays_on_their_branch_when_three_agents_commit_on_three_others(repo, open_cow):
    boxes = {name: open_cow() for name in ("one", "two", "three")}
    for name, box in boxes.items():
        ran(box, f"git switch -qc {name}; echo x >{name}; git add -A; git commit -qm {name}")
    sh(repo, "echo mine >b; git commit -qam mine")
    for name, box in boxes.items():
        box.apply()
        assert subjects(repo, name) == [name, "first"]
    assert subjects(repo) == ["mine", "first"] and git(repo, "status", "-sb") == "## main\n?? one\n?? three\n?? two\n"


def test_no_stash_or_detached_commit_is_lost(repo, open_cow):
    sh(repo, "echo mine >>a")
    box = open_cow()
    ran(box, "git stash -q; echo try >>b; git stash -q; git switch -q --detach; git commit -qm loose --allow-empty")
    box.apply()
    own = f"governor/{box.id[:8]}"
    assert branches(repo) == [f"{own}-head", f"{own}-stash", f"{own}-stash-2", "main"]
    assert git(repo, "show", f"{own}-stash:b", f"{own}-stash-2:a") == "two\ntry\none\nmine\n"
    assert subjects(repo, f"{own}-head") == ["loose", "first"] and git(repo, "stash", "list") == ""


@pytest.mark.parametrize("line", ["git reset -q --soft HEAD~1", "git commit -q --amend -m rewritten"])
def test_a_branch_never_moves_back_or_sideways(repo, open_cow, line):
    sh(repo, "echo mine >>a; git commit -qam mine")
    ran(box := open_cow(), line)
    before = git_state(repo)
    box.apply()
    assert git_state(repo) == before and ("rewritten" in subjects(repo, "--all")) == ("amend" in line)


@pytest.mark.parametrize(
    "line",
    [
        "git branch -qD fix; git branch fix/one",
        "git update-ref refs/heads/other HEAD",
        "git branch release",
        "git update-ref refs/heads/--force HEAD",
        "git tag fix",
    ],
)
def test_a_ref_whose_name_is_taken_or_misleading_arrives_under_another(repo, open_cow, on_disk, line):
    sh(repo, f"git branch fix; git tag release; git worktree add -qb other {on_disk}/linked")
    before = git(repo, "for-each-ref")
    ran(box := open_cow(), f"git switch -q --detach; {COMMIT}; {line}; git switch -q main")
    box.apply()
    (new,) = set(git(repo, "for-each-ref").splitlines()) - set(before.splitlines())
    assert f"refs/heads/governor/{box.id[:8]}-" in new and subjects(repo, new.split()[0]) == ["second", "first"]
    assert set(before.splitlines()) < set(git(repo, "for-each-ref").splitlines())


@pytest.mark.parametrize("operation", ["merge", "rebase", "cherry-pick"])
def test_an_unfinished_merge_or_rebase_is_a_conflict(repo, open_cow, operation):
    box = open_cow()
    ran(box, "git switch -qc side; echo side >a; git commit -qam side; git switch -q main")
    ran(box, f"{COMMIT}; ! git {operation} side")
    before = git_state(repo)
    for land in (box.apply, box.branch):
        with pytest.raises(ApplyConflict, match=f"left a {operation} unfinished"):
            land()
    assert git_state(repo) == before and branches(repo) == ["main"]


def test_a_worktree_that_the_agent_made_brings_its_commits_and_no_files(repo, open_cow, caplog):
    ran(box := open_cow(), "git worktree add -q --detach inner; cd inner; " + COMMIT)
    assert box.apply() == [] and "inner/" in caplog.text and "worktree" in caplog.text
    assert subjects(repo, f"governor/{box.id[:8]}-head") == ["second", "first"]


def test_a_wrecked_repository_and_git_maintenance_are_no_change(repo, open_cow):
    before = git_state(repo)
    for line in ("touch a; git status", "rm -rf .git", "git maintenance run --task=loose-objects --task=gc"):
        ran(box := open_cow(), line)
        assert box.apply() == [] and git_state(repo) == before
        box.close()
    assert Snapshot.list() == []


def test_a_commit_alone_is_kept_even_in_a_pack_that_maintenance_made(repo, open_cow):
    box = open_cow()
    ran(box, "git commit -qm second --allow-empty; git maintenance run --task=loose-objects; git prune-packed")
    box.close()
    assert Snapshot.get(box.id).apply() == [] and subjects(repo) == ["second", "first"]


def test_the_users_gc_takes_nothing_that_the_agents_commits_need(repo, open_cow):
    sh(repo, "echo mine >b; git commit -qam mine")
    ran(box := open_cow(), COMMIT)
    sh(repo, "git reset -q --hard HEAD~1; git reflog expire --expire=now --all; git gc -q --prune=now")
    box.apply()
    assert subjects(repo, f"governor/{box.id[:8]}-main") == ["second", "mine", "first"]


@pytest.fixture
def upstream(on_disk):
    sh(on_disk, "git init -q -b main upstream")
    sh(on_disk / "upstream", "git config uploadpack.allowFilter true")
    sh(on_disk / "upstream", "for n in 1 2 3; do echo $n | tee u$n >u; git add -A; git commit -qm up$n; done")
    return on_disk / "upstream"


@pytest.mark.parametrize("option", ["--depth=1", "--filter=blob:none"])
def test_a_shallow_or_partial_fetch_does_not_stop_the_work(repo, open_cow, upstream, option, caplog):
    box = open_cow(bind_ro=["/usr", upstream])
    ran(box, f"git remote add up file://{upstream}; git fetch -q {option} up; git branch theirs up/main; {COMMIT}")
    box.apply()
    assert subjects(repo) == ["second", "first"] and git(repo, "status", "-s") == ""
    if option == "--depth=1":
        assert subjects(repo, "theirs") == ["up3"] and "shallow" in caplog.text
    else:
        assert "theirs is left out" in caplog.text


@pytest.mark.parametrize("option", ["--depth=1", "--filter=blob:none"])
def test_a_shallow_or_partial_clone_is_fast_forwarded(open_cow, upstream, on_disk, option):
    sh(on_disk, f"git clone -q {option} file://{upstream} clone")
    ran(box := open_cow(on_disk / "clone"), "echo more >>u; git commit -qam second")
    box.apply()
    assert subjects(on_disk / "clone")[:2] == ["second", "up3"] and git(on_disk / "clone", "status", "-s") == ""


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_fast_forward_does_not_hide_an_edit_that_came_in_the_same_second_as_the_index(repo, open_cow, is_sparse):
    sh(repo, "git switch -qc side; echo x >src/x; git add -A; git commit -qm side; git switch -q main")
    if is_sparse:
        sh(repo, "git sparse-checkout set none")
    then = "touch -d 2020-01-01"
    sh(repo, f"git config core.trustctime false; {then} b; git add b; echo TWO >b; {then} b .git/index")
    ran(box := open_cow(), "git merge -q side; echo more >>a; git commit -qm second a")
    box.apply()
    assert subjects(repo) == ["second", "side", "first"] and git(repo, "status", "-s") == " M b\n"


def test_a_sparse_checkout_and_an_intent_to_add_delete_and_stage_nothing(repo, open_cow):
    ran(box := open_cow(), f"git sparse-checkout set none; test ! -e src; {COMMIT}; echo n >n; git add -N n")
    assert kinds_of(box.apply(), repo) == {"a": "modified", "n": "added"}
    assert git(repo, "status", "-s") == "?? n\n" and (repo / "src/deep/d").exists()


def test_the_users_sparse_checkout_stays_sparse(repo, open_cow):
    sh(repo, "git switch -qc side; echo x >src/x; git add -A; git commit -qm side; git switch -q main")
    sh(repo, "git sparse-checkout set none")
    ran(box := open_cow(), f"git merge -q side; {COMMIT}")
    box.apply()
    assert subjects(repo) == ["second", "side", "first"]
    assert git(repo, "status", "-s") == "" and not (repo / "src").exists()


def test_nothing_in_the_agents_repository_makes_git_run_a_program(repo, open_cow, on_disk):
    trap = f"touch {on_disk}/ran"
    settings = ["core.fsmonitor", "core.pager", "diff.external", "diff.x.textconv", "filter.x.clean", "merge.x.driver"]
    settings += ["uploadpack.packObjectsHook", "core.alternateRefsCommand", "core.sshCommand", "gpg.program"]
    box = open_cow()
    ran(box, "echo '* filter=x diff=x merge=x' >.gitattributes; git add -A; " + COMMIT + "; echo ours >>b")
    ran(box, "git init -q inner; git -C inner commit -qm inner --allow-empty; git sparse-checkout set src inner")
    for folder in (".git", "inner/.git"):
        ran(box, "".join(f"git config -f {folder}/config {name} '{trap}'; " for name in settings))
        for hook in ("reference-transaction", "post-index-change", "post-checkout", "pre-auto-gc"):
            ran(box, f"mkdir -p {folder}/hooks; printf '#!/bin/sh\\n{trap}' >{folder}/hooks/{hook}")
        ran(box, f"chmod +x {folder}/hooks/*; mkfifo {folder}/objects/info/alternates {folder}/objects/pack/pack-1.idx")
    sh(repo, "sed -i 1imine b")
    assert box.changes() and box.diff() and box.branch() and box.apply()
    sh(repo, "git status; git diff; git -C inner status; git -C inner commit -qm mine --allow-empty")
    assert not (on_disk / "ran").exists()


def test_a_forged_object_does_not_reach_the_users_repository(repo, open_cow, caplog):
    box = open_cow()
    ran(box, COMMIT)
    ran(
        box,
        "p() { echo .git/objects/${1:0:2}/${1:2}; }; forged=$(echo forged | git hash-object -w --stdin); "
        "cp -f $(p $forged) $(p $(git rev-parse HEAD:a))",
    )
    box.apply(["a"])
    with pytest.raises(RuntimeError, match="commits can't be added"):
        box.apply()
    assert subjects(repo, "--all") == ["first"]


def test_a_new_repository_gets_its_commits_and_none_of_its_settings(open_cow, work):
    box = open_cow()
    ran(box, "git init -q in; cd in; echo x >x; git add x; git commit -qm inner; git config core.fsmonitor evil")
    box.apply()
    assert subjects(work / "in") == ["inner"] and git(work / "in", "status", "-s") == ""
    assert "evil" not in (work / "in/.git/config").read_text()
    ran(box, "git -C in -c core.fsmonitor= commit -qm again --allow-empty")
    box.apply()
    assert subjects(work / "in") == ["again", "inner"]


def test_the_first_commit_of_an_empty_repository_is_a_fast_forward(open_cow, work):
    git(work, "init", "-q")
    ran(box := open_cow(), "git add -A; git commit -qm first")
    box.apply()
    assert subjects(work) == ["first"] and git(work, "status", "-s") == ""


def test_a_linked_worktrees_repository_is_copy_on_write_too(repo, open_cow, on_disk):
    git(repo, "worktree", "add", "-qb", "side", linked := on_disk / "linked")
    ran(box := open_cow(linked), COMMIT)
    assert subjects(repo, "--all") == ["first"]
    with box.fork() as fork:
        assert kinds_of(fork.apply(), linked) == {"a": "modified"}
    assert subjects(linked) == ["second", "first"] and subjects(repo) == ["first"]
    assert git(linked, "status", "-s") == git(repo, "status", "-s") == ""


def test_a_new_submodule_gets_its_repository(repo, open_cow):
    ran(
        box := open_cow(),
        'git -c protocol.file.allow=always submodule add -q "file://$PWD" sub; '
        "git -C sub commit -qm inner --allow-empty",
    )
    ran(box, "git commit -qam outer")
    box.apply()
    assert subjects(repo / "sub") == ["inner", "first"] and git(repo, "status", "-s") == ""
    ran(box := open_cow(), "git -C sub commit -qm again --allow-empty; git commit -qam bump")
    box.apply()
    assert subjects(repo / "sub") == ["again", "inner", "first"] and git(repo, "status", "-s") == ""


def test_a_split_index_follows_the_new_commit(repo, open_cow):
    ran(box := open_cow(), "git update-index --split-index; echo new >n; git add n; git commit -qm second")
    box.apply()
    assert subjects(repo) == ["second", "first"] and git(repo, "status", "-s") == ""
