"""Reading a box's processes from /proc, and sharing them out among its commands' trees.

A reading covers only the trees that have run since the last one, and whatever is new. So a command costs about the
same however many processes are asleep beside it.
"""

from __future__ import annotations

import os
import sys

from governor._linux import children, mark, procfs
from governor._linux.children import Ending
from governor._linux.process_tree import ProcessTree

if sys.platform == "linux":
    from governor._linux.descendants import Descendants
else:
    from governor._linux.without_proc import PsutilDescendants as Descendants


class Census:
    def __init__(self, box_id: str, is_lasting: bool) -> None:
        # These are the parents of the commands and of their orphans: the keeper, or else its spawner and init.
        self.adopters = [os.getpid()]
        # This tree gets every process that can't be traced to a command. In a one-off run it is the command's own tree.
        self.unclaimed = ProcessTree(mark.mark_in(box_id, 0) if is_lasting else mark.mark_of(box_id), self._read_one)
        self._box_id = box_id
        self._finder = Descendants()
        self._by_mark: dict[int | None, ProcessTree] = {}
        self._by_root: dict[int, ProcessTree] = {}
        self._by_pid: dict[int, ProcessTree] = {}
        self._slot = 0

    def new_tree(self) -> ProcessTree:
        while True:
            self._slot = self._slot % mark.MOST_SLOTS + 1
            number = mark.mark_in(self._box_id, self._slot)
            if number not in self._by_mark and number != self.unclaimed.mark:
                return self._by_mark.setdefault(number, ProcessTree(number, self._read_one))

    def plant(self, tree: ProcessTree, pid: int) -> None:
        tree.root, self._by_root[pid] = pid, tree
        tree.invalidate()
        self._finder.expect(pid)

    def drop(self, tree: ProcessTree) -> None:
        del self._by_mark[tree.mark]
        if self._by_root.get(tree.root) is tree:
            del self._by_root[tree.root]
        for process in tree.processes:  # Any processes still in the tree could not be killed.
            self._by_pid.pop(process.pid, None)

    def trees(self) -> list[ProcessTree]:
        return [*self._by_mark.values(), self.unclaimed]

    def reap(self) -> None:
        """Collect the keeper's own children."""
        for ending in children.reap():
            self.note_end(ending)

    def note_end(self, ending: Ending) -> None:
        if ending.pid in children.helpers:
            children.helpers.remove(ending.pid)
        else:
            tree = self._claimant(ending.pid, ending.mark) or self._by_pid.get(ending.pid)
            (tree or self.unclaimed).note_end(ending)

    def note_stop(self, root: int) -> None:
        if root in self._by_root:
            self._by_root[root].on_stop()

    def sample(self) -> bool:
        """Bring every tree up to date in one reading. False if none of them has run."""
        if stale := [tree for tree in self.trees() if tree.has_run()]:
            self._read(stale, thorough=False)
        return bool(stale)

    def _read_one(self, tree: ProcessTree, thorough: bool) -> bool:
        # A command that was seen before its exec had no mark yet, and may have been left unclaimed.
        has_strays = self.unclaimed.processes and tree is not self.unclaimed
        return self._read([tree, self.unclaimed] if has_strays else [tree], thorough)

    def _read(self, trees: list[ProcessTree], thorough: bool) -> bool:
        clocks = {tree: procfs.cpu_clocks_ns(tree.processes) for tree in trees}
        before = {process.pid: self._by_pid.pop(process.pid, tree) for tree in trees for process in tree.processes}
        shares: dict[ProcessTree, list[procfs.Process]] = {tree: [] for tree in trees}
        found, is_whole = self._finder.find(self.adopters, before, self._by_pid, thorough)
        for process in found:
            tree = (
                self._by_pid.get(process.parent)
                or self._claimant(process.pid, mark.mark_on(process.pid))
                or self._by_root.get(process.session)
                or before.get(process.pid, self.unclaimed)
            )
            self._by_pid[process.pid] = tree
            shares.setdefault(tree, []).append(process)
        for tree, processes in shares.items():
            if tree in clocks:
                tree.take_reading(processes, clocks[tree])
            else:
                tree.take_reading(tree.processes + processes, [])
        return is_whole

    def _claimant(self, pid: int, number: int | None) -> ProcessTree | None:
        tree = self._by_root.get(pid)
        return tree if tree and tree.root_status is None else self._by_mark.get(number)
