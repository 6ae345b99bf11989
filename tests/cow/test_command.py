"""Reviewing and landing an agent's work from the command line."""

import pytest
from support.callers import GOVERNOR, call
from support.checkouts import sh
from support.cow import contents
from support.views import git

from cow.test_git import subjects

pytestmark = pytest.mark.native


@pytest.fixture
def governor(repo):
    def governor(*words, status=0):
        done = call([*GOVERNOR, *words], "portable", cwd=repo)
        assert done.returncode == status, done.stderr
        return done

    return governor


def agent(governor, line):
    """Gives what the run said as it ended, and its id."""
    said = governor("run", "--cow", ".", "--", "sh", "-ec", line).stderr
    return said, said.partition("governor diff ")[2].split()[0]


def test_three_agents_work_while_the_user_commits_and_all_of_it_lands(governor, repo):
    sh(repo, "seq 30 >text; git add text; git commit -qm text")
    said, first = agent(governor, "sed -i 2s/$/one/ text; git commit -qam one")
    assert "It made 1 commit and 1 change (1 modified), and your folder is as it was.\n  governor branch" in said
    _, second = agent(governor, "git switch -qc two; sed -i 10s/$/two/ text; git commit -qam two; echo x >x")
    said, third = agent(governor, "sed -i 20s/$/three/ text; mkdir build; touch build/o")
    assert "1 change (1 modified) and 1 change that git ignores" in said and "governor branch" not in said
    sh(repo, "sed -i 29s/$/mine/ text; git commit -qam mine")
    for each in (first, second):
        sh(repo, f"git merge -q --no-edit {governor('branch', each).stdout}")
    governor("apply", third)
    assert (repo / "text").read_text() == sh(repo, "seq 30 | sed '2s/$/one/; 10s/$/two/; 20s/$/three/; 29s/$/mine/'")
    assert {"one", "two", "mine"} < set(subjects(repo)) and git(repo, "status", "-s") == " M text\n"


def test_diff_names_all_that_apply_would_do_beyond_the_patch(governor, repo):
    agent(
        governor,
        "git commit -qm forwards --allow-empty; git switch -qc side; echo x >x; git add x; git commit -qm aside; "
        "git switch -q main; mkdir empty build; touch build/1 build/2; chmod 600 a; echo more >>b",
    )
    shown = governor("diff", "last")
    assert shown.stdout.count("diff --git") == 1 and "+more" in shown.stdout
    for words in ("last is ", "aside", "forwards", "would fast-forward main", "would make the branch side"):
        assert words in shown.stderr
    for words in ("empty (a new folder)", "a (its mode, now 600)", "build/ (2 added)"):
        assert words in shown.stderr
    assert " b | 1 +" in governor("diff", "last", "--stat").stdout
    assert "build/1" in governor("diff", "last", "--ignored").stdout
    before = contents(repo, leaving_out=())
    planned = governor("apply", "last", "--dry-run").stdout
    assert contents(repo, leaving_out=()) == before
    assert governor("apply", "last").stdout.splitlines()[:3] == planned.splitlines()[:3]
    assert "3 changes" in governor("undo").stdout and subjects(repo) == ["first"]
    assert "no apply to undo" in governor("undo", status=1).stderr


def test_apply_last_refuses_a_snapshot_that_is_newer_than_the_one_shown(governor, repo):
    assert "has none" in governor("diff", "last", status=1).stderr
    _, seen = agent(governor, "echo seen >a")
    governor("diff", "last")
    agent(governor, "echo unseen >b")
    assert seen in governor("apply", "last", status=1).stderr
    governor("apply", seen)
    assert sh(repo, "cat a b") == "seen\ntwo\n"
    governor("apply", "last")
    assert sh(repo, "cat b") == "unseen\n"


def test_last_is_the_only_open_sandbox_where_there_is_no_snapshot(governor):
    box = governor("open", "--cow", ".").stdout.strip()
    try:
        governor("exec", box, "--", "rm", "a")
        assert box in governor("diff", "last").stderr and box in governor("snapshot", "last").stderr
        governor("discard", box)
    finally:
        governor("kill", box)


def test_the_end_of_a_run_names_a_writable_bind_inside_the_folder(governor, repo):
    said = governor("run", "--cow", ".", "--rw", "src/deep", "--", "sh", "-c", "echo x | tee a src/deep/d").stderr
    assert f"as it was, apart from whatever it wrote to '{repo}/src/deep'." in said
