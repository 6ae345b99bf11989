"""What an agent does in a sandbox, what the user does on the host, and the state of the user's repository."""

import os
import subprocess


def ran(box, line):
    result = box.run(line)
    assert result.ok, (result.stderr, result.message)
    return result.stdout.decode()


def sh(folder, line):
    names = {f"GIT_{role}_{part}": "user@example.org" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
    return subprocess.check_output(["bash", "-ec", line], cwd=folder, env=os.environ | names, text=True)


def git_state(repo):
    """All that the user would notice of a repository, but for new branches."""
    return sh(repo, "git rev-parse HEAD; git symbolic-ref -q HEAD || :; git status -s; git ls-files -s; git stash list")
