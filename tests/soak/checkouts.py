"""Random work on a copy-on-write folder, and the account of where each change must end up.

Every change is a file with a new name. A blow can cut any call short, so the account is loosened before each call and
made exact again after it.
"""

import os
import subprocess
import tempfile

from support.programs import misbehave

from governor import Snapshot


class Checkout:
    def __init__(self, parent):
        self.path = tempfile.mkdtemp(dir=parent)
        self.box_id, self.faults = None, []
        self._made = 0
        self._in_view = set()  # The sandbox surely has these.
        self._applied, self._may_be_applied = set(), set()
        self._snapshots = []

    def step(self, box, chance):
        """Gives the name of what it did."""
        steps = [self._edit] * 4 + [self._snapshot, self._restore, self._fork, self._apply, self._discard]
        (step := chance.choice(steps))(box, chance)
        self._compare(box)
        return step.__name__.strip("_")

    def audit(self):
        """Call it when the sandbox has ended and has been swept up."""
        on_host = set(os.listdir(self.path))
        if not self._applied <= on_host or not {name for name in on_host if name[0] != "."} <= self._may_be_applied:
            yield f"{self.path} has {on_host}, after {self._applied} were applied"
        kept = next((_names(one) for one in Snapshot.list() if one.id == self.box_id), set())
        if lost := self._in_view - on_host - kept:
            yield f"the changes {lost} of {self.box_id} are neither applied nor in a snapshot"
        yield from self.faults

    def _compare(self, box):
        if (changed := _names(box)) != self._in_view - self._applied:
            self.faults.append(f"{box.id} has the changes {changed}, and should have {self._in_view - self._applied}")

    def _edit(self, box, chance):
        self._made += 1
        box.write(name := f"file-{self._made}", name)
        self._in_view.add(name)

    def _snapshot(self, box, chance):
        """A process that lives through it must be thawed afterwards."""
        with box.start(["cat"] if chance.random() < 0.5 else misbehave("exit 0"), stdin=subprocess.PIPE) as bystander:
            self._snapshots.append((box.snapshot(), set(self._in_view)))
            bystander.communicate(timeout=120)

    def _restore(self, box, chance):
        if self._snapshots:
            snapshot, then = chance.choice(self._snapshots)
            self._in_view &= then
            box.restore(snapshot)
            self._in_view = set(then)

    def _fork(self, box, chance):
        with box.fork(pool=None) as fork:
            self._compare(fork)
            fork.write("only-in-the-fork", "")

    def _apply(self, box, chance):
        self._may_be_applied |= self._in_view
        box.apply()
        self._applied |= self._in_view

    def _discard(self, box, chance):
        self._in_view = set()
        box.discard()


def _names(holder):
    return {os.path.basename(change.path) for change in holder.changes()}
