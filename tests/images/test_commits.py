"""An agent in an image, whose files belong to that image's users, hands its work back to the folder's owner."""

import os

import pytest
from support.checkouts import sh
from support.views import git

from governor import undo


def owners_below(folder):
    return {(path.lstat().st_uid, path.lstat().st_gid) for path in folder.rglob("*")}


@pytest.mark.many_ids
@pytest.mark.parametrize("user", ["root", "app"])
def test_branch_apply_and_undo_leave_everything_the_owners(make_image, open_image, work, user):
    sh(work, "echo two >b; git init -qb main; git add -A; git commit -qm first")
    # The image has no git, so the commit is made here and moved into place inside.
    sh(work, "cp -r .git next; git --git-dir=next commit -qm second --allow-empty; echo next >.git/info/exclude")
    if os.geteuid() == 0:
        sh(work, "chown -R 1234:1235 .")
    owners = owners_below(work)
    box = open_image(make_image(User=user), bind_cow=[work])
    result = box.run(f"cd {work} && rm -rf .git b && cp -r next .git && echo more >>a && mkdir d && echo new >d/new")
    assert result.ok, result.stderr
    assert b"+more" in box.diff()
    name = box.branch()
    assert len(box.apply()) == 3 and owners_below(work) == owners
    assert git(work, f"--git-dir={work}/.git", "rev-parse", "main") == git(work, "--git-dir=next", "rev-parse", "main")
    assert git(work, f"--git-dir={work}/.git", "show", f"{name}:d/new") == "new\n"
    assert len(undo(work)) == 3 and owners_below(work) == owners
    assert (work / "a").read_text() == "one\n" and (work / "b").read_text() == "two\n"
