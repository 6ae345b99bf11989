"""The user's side: a repository on the host, which outlives many sandboxes and changes between and during them.

The user and the agent each have a subfolder, and every other line of one shared file. So each merge has one right
result, and a conflict comes only when a scene wants one.
"""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from support.cow import contents

from soak.sandboxes import trees
from soak.sandboxes.twins import AGENTS

USERS = "user"
AGENTS_LINE = 1
USERS_LINE = 9
GIT = ["git", "-c", "user.name=Soak", "-c", "user.email=soak@example.org", "-c", "maintenance.auto=false"]
_SHARED = "shared-"


class Checkout:
    def __init__(self, parent):
        self.path = Path(tempfile.mkdtemp(dir=parent))
        lines = "".join(f"{number} of the lines that both sides share\n" for number in range(12))
        shared = {f"{_SHARED}0": trees.file_with(lines)}
        trees.write_tree(self.path, trees.first_tree(AGENTS) | trees.first_tree(USERS) | shared)
        self.git("init", "-q", "--template=", "--initial-branch=main")
        self.tree = contents(self.path)  # This is what the folder must hold now.
        self.committed = {}  # This is what it held when the user last committed.

    def git(self, *words):
        return subprocess.run([*GIT, *words], cwd=self.path, check=True, stdout=subprocess.PIPE, text=True).stdout

    def head(self):
        """The commit of `main`, or None if another branch is checked out."""
        if (self.path / ".git/HEAD").read_text() != "ref: refs/heads/main\n":
            return None
        return (self.path / ".git/refs/heads/main").read_text().strip()

    def move_on(self, chance):
        """Do what a user does between two sandboxes: change anything, commit, and leave some more uncommitted."""
        trees.Changer(self.path, AGENTS, chance).make_some()
        self.edit(chance)
        self.commit()
        if chance.random() < 0.5:
            trees.Changer(self.path, USERS, chance).make_some()
            self.tree = contents(self.path)

    def edit(self, chance):
        trees.Changer(self.path, USERS, chance).make_some()
        self.set_line(USERS_LINE, chance.randbytes(4).hex())
        if chance.random() < 0.2:
            os.rename(self.path / shared_name(self.tree), self.path / f"{_SHARED}{chance.randrange(10**6)}")
            self.tree = contents(self.path)

    def set_line(self, number, text):
        name = shared_name(self.tree)
        _, content = with_line(self.tree, number, text)[name]
        (self.path / name).write_bytes(content)
        self.tree = contents(self.path)

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "The user's work")
        self.committed = self.tree

    def compare(self):
        trees.require_same(f"the host's folder {self.path}", contents(self.path), self.tree)

    def blobs_on(self, branch):
        blobs = {}
        for line in self.git("ls-tree", "-r", branch).splitlines():
            mode, _, blob_id, path = line.split()
            blobs[path] = (mode, blob_id)
        return blobs


def blobs_of(tree):
    """A tree as `Checkout.blobs_on` would give it."""
    blobs = {}
    for path, (mode, detail) in tree.items():
        if mode[0] != "d":
            content = os.fsencode(detail)
            git_mode = "120000" if mode[0] == "l" else "100755" if mode[3] == "x" else "100644"
            blobs[path] = (git_mode, hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest())
    return blobs


def shared_name(tree):
    [name] = (path for path in tree if path.startswith(_SHARED))
    return name


def line_of(tree, number):
    return tree[shared_name(tree)][1].decode().splitlines()[number]


def with_line(tree, number, text):
    name = shared_name(tree)
    lines = tree[name][1].decode().splitlines()
    lines[number] = text
    return tree | {name: trees.file_with("\n".join(lines) + "\n")}


def with_folder(tree, top, source):
    """The tree, with its folder `top` as `source` has it."""
    outside = {path: entry for path, entry in tree.items() if path.partition("/")[0] != top}
    return outside | {path: entry for path, entry in source.items() if path.partition("/")[0] == top}


def with_agents_part(tree, source):
    return with_line(with_folder(tree, AGENTS, source), AGENTS_LINE, line_of(source, AGENTS_LINE))
