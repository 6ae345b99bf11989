"""The agent's side: one sandbox's work on a copy-on-write checkout, and where each change of it must end up."""

import os
import shlex
import time
from dataclasses import dataclass

from governor import ApplyConflict, Snapshot, undo
from soak.sandboxes import checkouts, trees
from soak.sandboxes.checkouts import AGENTS_LINE, USERS
from soak.sandboxes.tally import Fault
from soak.sandboxes.twins import Twin

MOST_UNDONE = 10
_EVERYTHING = "."
RESCUE_S = 30


@dataclass(frozen=True)
class Applied:
    """What an `undo` must bring back."""

    hosts_tree: dict
    hosts_head: str
    settled: dict


@dataclass(frozen=True)
class State:
    tree: dict
    head: str
    applies: tuple


class Work(Twin):
    def __init__(self, visit, checkout, plain):
        super().__init__(visit, ".", plain, checkout.tree)
        self.checkout = checkout
        self._in_doubt = set()  # A blow can cut a call short. Then nobody knows what is at or below these paths.
        self._begin()

    def _begin(self):
        self.applies = []
        self._settled = self.checkout.tree  # This is the base, or the sandbox's files when they were last applied.
        self._committed_in_base = self.checkout.committed
        self._head = self.checkout.head()  # This is the sandbox's own.
        self._hosts_head = self._head
        self._has_user_committed = False

    def run_lines(self, lines, touched=()):
        self._in_doubt = set(touched)
        output = super().run_lines(lines)
        self._in_doubt = set()
        return output

    def compare(self, box=None):
        super().compare(box)
        self._compare_host()

    def review(self):
        self._compare_changes(self.visit.box.changes())

    def let_user_edit(self):
        self.checkout.edit(self.visit.chance)
        if self.visit.chance.random() < 0.1:
            self.checkout.commit()
            self._hosts_head = self.checkout.head()
            self._has_user_committed = True
        self.compare()

    def commit(self):
        git = shlex.join(checkouts.GIT)
        lines = [f"{git} add -A . :!{USERS}", f"{git} commit -qm Work", "cat .git/refs/heads/main"]
        self._edit_shared_line()
        self._head = self.run_lines(lines, {".git"}).decode().strip()

    def merge(self):
        """Both sides have edited the shared file."""
        self._edit_shared_line()
        self.checkout.edit(self.visit.chance)
        self._apply(self.visit.box)
        self.review()

    def conflict(self):
        self._edit_shared_line()
        before = checkouts.line_of(self.checkout.tree, AGENTS_LINE)
        self.checkout.set_line(AGENTS_LINE, "the user's own words")
        try:
            self.visit.box.apply()
        except ApplyConflict:
            self._compare_host()
        else:
            raise Fault(f"both sides changed one line in {self.checkout.path}, and that was no conflict")
        finally:
            self.checkout.set_line(AGENTS_LINE, before)

    def undo(self):
        self.checkout.edit(self.visit.chance)
        self._undo()
        self.review()

    def branch(self):
        self._edit_shared_line()
        name = self.visit.box.branch(f"soak-{self.visit.new_word()}")
        expected = checkouts.with_folder(self.tree(), USERS, self._committed_in_base)
        trees.require_same(f"the branch {name}", self.checkout.blobs_on(name), checkouts.blobs_of(expected))
        self._compare_host()

    def discard(self):
        self.remove_snapshots()
        self.checkout.move_on(self.visit.chance)
        self._hosts_head = self.checkout.head()
        self._in_doubt = {_EVERYTHING}
        self.visit.box.discard()
        self._in_doubt = set()
        trees.write_tree(self.plain, self.checkout.tree)
        self._begin()
        self.compare()

    def state(self):
        return State(self.tree(), self._head, tuple(self.applies))

    def go_back_to(self, snapshot, state):
        """The user first takes back what has been applied since, so that the next merge has one right result."""
        while self.applies and not any(self.applies[-1] is applied for applied in state.applies):
            self._undo()
        self._in_doubt = trees.differing(self.tree(), state.tree) | {".git"}
        super().go_back_to(snapshot, state.tree)
        self._in_doubt = set()
        self._head = state.head

    def end(self):
        """Whatever was neither applied nor discarded must be in a snapshot now."""
        super().end()
        self._compare_host()
        changed_files, _ = self._expected_changes()
        snapshot = self._last_snapshot(RESCUE_S if changed_files else 0)
        if snapshot is None:
            if changed_files:
                raise Fault(f"the changes {changed_files} of {self.visit.box.id} are neither applied nor in a snapshot")
            return
        self._compare_changes(snapshot.changes())
        if not self._in_doubt and self.visit.chance.random() < 0.3:
            self._apply(snapshot)
            self.visit.tally.count("applies after the end")
        snapshot.remove()

    def _last_snapshot(self, patience_s):
        """A killed keeper's files are a snapshot only once its last helper has let go of them."""
        deadline = time.monotonic() + patience_s
        while True:
            found = [snapshot for snapshot in Snapshot.list() if snapshot.id == self.visit.box.id]
            if found or time.monotonic() >= deadline:
                return found[0] if found else None
            time.sleep(0.1)

    def _edit_shared_line(self):
        tree = checkouts.with_line(self.tree(), AGENTS_LINE, self.visit.new_word())
        name = checkouts.shared_name(tree)
        _, content = tree[name]
        (self.plain / name).write_bytes(content)
        self._in_doubt = {name}
        self.visit.box.write(name, content)
        self._in_doubt = set()

    def _apply(self, holder):
        holder.apply()
        self.applies.append(Applied(self.checkout.tree, self._hosts_head, self._settled))
        self._settled = self.tree()
        self.checkout.tree = checkouts.with_agents_part(self.checkout.tree, self._settled)
        if not self._has_user_committed:
            self._hosts_head = self._head
        self._compare_host()
        if self._head != self._hosts_head and not self.checkout.git("for-each-ref", "--contains", self._head):
            raise Fault(f"the agent's commit {self._head} is on no branch of {self.checkout.path}")

    def _undo(self):
        applied = self.applies.pop()
        undo(self.checkout.path)
        undone = trees.differing(self._settled, applied.settled)
        self._settled = applied.settled
        self.checkout.tree = checkouts.with_agents_part(self.checkout.tree, applied.hosts_tree)
        if not self._has_user_committed:
            self._hosts_head = applied.hosts_head
        self._compare_host()
        # If a blow ended the sandbox before the undo, this work still counted as applied, and so was not kept.
        self._in_doubt = undone
        self.visit.box.changes()
        self._in_doubt = set()

    def _compare_host(self):
        self.checkout.compare()
        if self.checkout.head() != self._hosts_head:
            raise Fault(f"{self.checkout.path} is at {self.checkout.head()}, and should be at {self._hosts_head}")

    def _expected_changes(self):
        """The files and links that must be listed, and the folders that may be."""
        now = self.tree()
        files = set()
        folders = set()
        for path in filter(self._is_sure, trees.differing(now, self._settled)):
            modes = [tree[path][0] for tree in (now, self._settled) if path in tree]
            (folders if all(mode[0] == "d" for mode in modes) else files).add(path)
        return files, folders

    def _compare_changes(self, changes):
        files, folders = self._expected_changes()
        paths = (os.path.relpath(change.path, self.checkout.path) for change in changes)
        listed = set(filter(self._is_sure, paths))
        if not files <= listed <= files | folders:
            raise Fault(f"the list of changes lacks {files - listed}, and has {listed - files - folders} too many")

    def _is_sure(self, path):
        if _EVERYTHING in self._in_doubt:
            return False
        # A folder above such a path may be listed for being empty.
        return not any(f"{path}/".startswith(f"{one}/") or one.startswith(f"{path}/") for one in self._in_doubt)
