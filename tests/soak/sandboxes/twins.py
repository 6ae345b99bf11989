"""A folder in a sandbox beside a plain one that gets the same changes, through snapshots, restores and forks."""

import subprocess

from support.cow import contents
from support.programs import misbehave

from soak.sandboxes import trees
from soak.sandboxes.tally import Fault
from soak.sandboxes.visits import busybox

AGENTS = "agent"  # The agent's random changes are all below this subfolder.
_MOST_SNAPSHOTS = 6


class Twin:
    def __init__(self, visit, path_inside, plain, tree):
        self.visit = visit
        self.plain = plain
        self.saved = []  # Each entry is a snapshot, with what `state` gave at that time.
        self._path_inside = path_inside
        self._recent_lines = []
        trees.write_tree(plain, tree)

    def tree(self):
        return contents(self.plain)

    def edit(self):
        changer = trees.Changer(self.plain, AGENTS, self.visit.chance).make_some()
        self.run_lines(changer.lines, changer.touched)
        for kind in changer.kinds:
            self.visit.tally.count(kind)
        self.compare()

    def run_lines(self, lines, touched=()):
        self._recent_lines = [*self._recent_lines[-20:], *lines]
        return self.visit.output_of(busybox("sh", "-ec", "\n".join([f"cd {self._path_inside}", *lines])))

    def compare(self, box=None):
        listing = self.visit.output_of(trees.listing_argv(self._path_inside), box)
        try:
            trees.require_same("the listing inside", trees.tree_in(listing), self.tree())
        except Fault as fault:
            raise Fault(f"{fault}. The last changes were {self._recent_lines}") from None
        self.visit.tally.count("listings")

    def snapshot(self):
        """A process that lives through it must be thawed afterwards."""
        box = self.visit.box
        if self.visit.chance.random() < 0.5:
            self.saved.append((box.snapshot(), self.state()))
        else:
            with box.start(misbehave("read"), stdin=subprocess.PIPE) as bystander:
                self.saved.append((box.snapshot(), self.state()))
                self.visit.tally.judge(bystander.communicate(timeout=120), "exited", 0)
        if len(self.saved) > _MOST_SNAPSHOTS:
            oldest, _ = self.saved.pop(0)
            oldest.remove()
        self.compare()

    def restore(self):
        self.go_back_to(*self.visit.chance.choice(self.saved))
        self.compare()

    def fork(self):
        with self.visit.opened(self.visit.box.fork, pool=None) as fork:
            self.compare(fork)
            self.visit.run(busybox("rm", "-r", f"{self._path_inside}/{AGENTS}"), fork)
        self.compare()

    def state(self):
        return self.tree()

    def go_back_to(self, snapshot, state):
        self.visit.box.restore(snapshot)
        trees.write_tree(self.plain, state)

    def end(self):
        """Call this when the sandbox has ended, in whatever way."""
        self.remove_snapshots()

    def remove_snapshots(self):
        while self.saved:
            snapshot, _ = self.saved.pop()
            snapshot.remove()
