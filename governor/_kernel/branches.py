"""One process tree that holds many commands, divided among them by their marks and by descent."""

from __future__ import annotations

from governor._kernel import mark, procfs
from governor._kernel.files import read
from governor._kernel.tree import Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._kernel.procfs import Process


class Census:
    """Says which branch each process of a lasting box belongs to."""

    def __init__(self, tree: Tree, box_id: str) -> None:
        self.tree = tree
        self.adopters: tuple[int, ...] = ()  # The helpers whose children are the commands and their orphans.
        self.discarder: int | None = None  # The one among them that keeps no figures of the dead.
        self.strays = Branch(self, mark.mark_in(box_id, 0))  # Orphans that changed both their mark and their session.
        self.is_deserted = False  # True proves that the box holds no process but the helpers.
        self._box_id = box_id
        self._by_mark: dict[int, Branch] = {}
        self._owners: dict[int, Branch] = {}
        self._divided: list[Process] | None = None
        self._shares: dict[Branch, list[Process]] = {}
        self._slot = 0

    def new_branch(self) -> Branch:
        while True:
            self._slot = self._slot % mark.MOST_SLOTS + 1
            if (number := mark.mark_in(self._box_id, self._slot)) not in self._by_mark:
                self._by_mark[number] = Branch(self, number)
                return self._by_mark[number]

    def drop(self, branch: Branch) -> None:
        del self._by_mark[branch.mark]
        self._divided = None

    def owner_of(self, pid: int, number: int | None) -> Branch | None:
        """The branch of a process with this mark, if it has one without asking who its parent is."""
        for branch in self._by_mark.values():
            if branch.root == pid and branch.root_status is None:
                return branch
        known = self._by_mark.get(number or 0) or self._owners.get(pid)
        return known if known and self._by_mark.get(known.mark) is known else None

    def share_of(self, branch: Branch, thorough: bool) -> list[Process]:
        return self.shares(self.tree.members(thorough) if thorough else self.tree.last_members()).get(branch, [])

    def shares(self, members: list[Process]) -> dict[Branch, list[Process]]:
        """One look at the whole tree, divided."""
        if members is not self._divided:
            self._divide(members)
        return self._shares

    def has_only_others(self, branch: Branch) -> bool:
        """True proves, without a look at every process, that the branch has none."""
        if not procfs.HAS_CHILDREN_FILES:
            return False
        listed = b" ".join([read(f"/proc/{pid}/task/{pid}/children") or b"" for pid in self.adopters]).split()
        self.is_deserted = not listed
        return all(self._by_mark.get(mark.mark_on(int(pid)) or 0, branch) is not branch for pid in listed)

    def _divide(self, members: list[Process]) -> None:
        by_session = {branch.root: branch for branch in self._by_mark.values()}
        owners: dict[int, Branch] = {}
        self._shares = {}
        for member in members:
            if member.pid not in self.tree.helpers:
                owner = owners.get(member.parent) or self.owner_of(member.pid, mark.mark_on(member.pid))
                owners[member.pid] = owner = owner or by_session.get(member.session, self.strays)
                self._shares.setdefault(owner, []).append(member)
        self._owners, self._divided = owners, members


class Branch(Tree):
    """One command's processes. The spawner reaps them, and `note_end` is told of each."""

    def __init__(self, census: Census, number: int) -> None:
        super().__init__()
        self._census = census
        self.mark = number
        self._reaped_io = (0, 0)

    def plant(self, pid: int) -> None:
        self.root, self._is_settled, self._census.is_deserted = pid, False, False

    def note_writes(self, written_bytes: int, passed_bytes: int) -> None:
        self._reaped_io = (self._reaped_io[0] + written_bytes, self._reaped_io[1] + passed_bytes)

    def reap(self) -> None:
        pass

    def is_empty(self) -> bool:
        if self._has_children and self.root_status is not None:
            # The quick proof would lose the last figures of any process but the main one.
            is_proven = not self._has_orphan() and self._census.has_only_others(self)
            # A process that forks and exits while we look can hide from one look.
            self._has_children = not is_proven and bool(self.members() or self.members(thorough=True))
        return not self._has_children

    def _has_orphan(self) -> bool:
        return any(member.pid != self.root for member in self._members)

    def _find(self, thorough: bool) -> list[Process]:
        return self._census.share_of(self, thorough).copy()

    def _discarding_parents(self) -> set[int]:
        return super()._discarding_parents() | {self._census.discarder or 0}

    def _reaped_writes(self) -> tuple[int, int] | None:
        return self._reaped_io if procfs.COUNTS_WRITES else None
