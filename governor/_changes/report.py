"""What a review gives back. It is plain data, since it may come from another process."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from governor._changes.comparing import Difference


@dataclass
class Report:
    changes: list[tuple[str, str, bool]] = field(default_factory=list)  # The fields of each `Change`.
    notes: list[str] = field(default_factory=list)  # What the user should know beyond those, in sentences.
    commit_count: int = 0
    branch: str = ""

    def add_changes(self, folder: str, differences: Iterable[Difference], ignored: Container[str]) -> None:
        prefix = os.path.join(folder, "")
        self.changes += [(prefix + each.path, each.kind, each.path in ignored) for each in differences]
        self.changes.sort()
