"""Random work on a copy-on-write folder, and the account of where each change must end up.

Every change is a file with a new name. A blow can cut any call short, so the account is loosened before each call and
made exact again after it.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from support.programs import misbehave

from governor import Snapshot


class Checkout:
    def __init__(self, parent):
        self.path = tempfile.mkdtemp(dir=parent)
        self.box_id, self.faults = None, []
        self._made = 0
        self._in_view = set()  # The sandbox surely has these.
        self._applied, self._may_be_applied = set(), set()
        self._settled = set()  # These were applied from the sandbox's present line of work, so they are no changes.
        self._users = set()  # The user has made these since the sandbox opened.
        self._snapshots = []

    def step(self, box, chance):
        """Gives the name of what it did."""
        steps = [self._edit] * 4
        steps += [self._users_edit, self._snapshot, self._restore, self._fork, self._apply, self._discard]
        (step := chance.choice(steps))(box, chance)
        self._compare(box)
        return step.__name__.strip("_")

    def audit(self):
        """Call it when the sandbox has ended and the store has been pruned."""
        on_host = set(os.listdir(self.path))
        if not self._applied | self._users <= on_host <= self._may_be_applied | self._users:
            yield f"{self.path} has {on_host}, after {self._applied} were applied"
        kept = next((_names(one) for one in Snapshot.list() if one.id == self.box_id), set())
        if lost := self._in_view - on_host - kept:
            yield f"the changes {lost} of {self.box_id} are neither applied nor in a snapshot"
        yield from self.faults

    def _compare(self, box):
        """After a restore to before an apply, what that wrote is a change again."""
        changed = _names(box)
        if not self._in_view - self._applied <= changed <= self._in_view - self._settled:
            self.faults.append(f"{box.id} has the changes {changed}, and should have {self._in_view - self._settled}")

    def _edit(self, box, chance):
        self._made += 1
        box.write(name := f"file-{self._made}", name)
        self._in_view.add(name)

    def _users_edit(self, box, chance):
        name = f"users-{len(self._users)}"
        Path(self.path, name).write_text(name)
        self._users.add(name)
        with contextlib.suppress(FileNotFoundError):
            self.faults.append(f"{box.id} sees the user's later file {box.read(name)}")

    def _snapshot(self, box, chance):
        """A process that lives through it must be thawed afterwards."""
        with box.start(["cat"] if chance.random() < 0.5 else misbehave("exit 0"), stdin=subprocess.PIPE) as bystander:
            self._snapshots.append((box.snapshot(), set(self._in_view), set(self._settled)))
            bystander.communicate(timeout=120)

    def _restore(self, box, chance):
        if self._snapshots:
            snapshot, then, settled = chance.choice(self._snapshots)
            self._in_view &= then
            box.restore(snapshot)
            self._in_view = set(then)
            self._settled = set(settled)

    def _fork(self, box, chance):
        with box.fork(pool=None) as fork:
            self._compare(fork)
            fork.write("only-in-the-fork", "")

    def _apply(self, box, chance):
        self._may_be_applied |= self._in_view
        box.apply()
        self._applied |= self._in_view
        self._settled = set(self._in_view)

    def _discard(self, box, chance):
        self._in_view = set()
        box.discard()
        self._settled = set()


def _names(holder):
    return {os.path.basename(change.path) for change in holder.changes()}
