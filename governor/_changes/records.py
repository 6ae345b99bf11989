"""The record of each `apply`. It says how to undo that one, and what the next apply of the same work starts from.

A record is a holder in `applies/`, named by the identity of the user's folder and a number. It is made before the first
file is written, and names each version by the layer that has it, so most content is never copied.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from governor._files.trees import sync
from governor._store.holder import Holder
from governor._store.stack import Layer, OpenLayers, Version
from governor._store.store import Store

MOST_UNDONE = 10

Reference = tuple[str, str, int]  # A layer, a path in it, and a mode.
State = Literal["staging", "writing", "done", "undoing"]


@dataclass
class ApplyHeader:
    work_id: str  # That of the sandbox or the snapshot.
    folder: str
    lineage: dict[str, int]  # As in a `Manifest`.
    needs_all_ids: bool
    draft_prefix: str
    state: State = "staging"  # Until it is `writing`, only drafts have been made in the user's folder.
    can_be_undone: bool = True
    made_at: float = field(default_factory=time.time)


@dataclass
class Landed:
    """What has crossed from one of the agent's repositories."""

    tips: dict[str, str] = field(default_factory=dict)  # The commit of each ref, as it last crossed.
    branch_tip: str | None = None  # Where an apply last put the user's own branch.


@dataclass
class Contents:
    steps: list[tuple[str, Reference | None, Reference | None]]  # Each path, with its version before and after.
    fast_forwards: list[tuple[str, str, str | None, str]]  # The git folder, the branch, and its tips before and after.
    # These two also cover the earlier applies of the same work.
    applied: dict[str, str | None]  # For each path, the layer with the sandbox's version; None if it had none.
    landed: dict[str, Landed]  # By the path of the git folder.
    # An undo that looks for a moved file must not read these. They are as in a `Manifest` and in a `Volume`.
    hide: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


class Record:
    def __init__(self, holder: Holder, about: ApplyHeader) -> None:
        self.holder = holder
        self.about = about

    @classmethod
    def make(cls, draft: Holder, identity: str, about: ApplyHeader, contents: Contents) -> Record:
        """`draft` must use every layer that the contents name. The user's folder must be locked."""
        store = draft.store
        names = _names(store, identity)
        number = int(names[0].rpartition("-")[2]) + 1 if names else 1
        landed = {path: asdict(each) for path, each in contents.landed.items()}
        draft.write("contents", vars(contents) | {"landed": landed}, is_durable=True)
        draft.write("about", asdict(about), is_durable=True)
        holder = store.holder("applies", f"{identity}-{number:09}")
        os.rename(draft.path, holder.path)
        sync(f"{store.path}/applies")
        return cls(holder, about)

    @functools.cached_property
    def contents(self) -> Contents:
        fields: dict[str, Any] = self.holder.read("contents")
        landed = {path: Landed(**each) for path, each in fields["landed"].items()}
        return Contents(**{**fields, "landed": landed})

    def set_state(self, state: State) -> None:
        self.holder.write("about", asdict(self.about) | {"state": state})
        self.about.state = state

    def precedes(self, lineage: Mapping[str, int]) -> bool:
        """Whether files of that lineage are the ones that were applied, or were made from them."""
        own = self.about.lineage
        is_earlier = all(lineage.get(line, 0) >= count for line, count in own.items())
        return self.about.state == "done" and bool(own) and is_earlier


def records_of(store: Store, identity: str | None) -> list[Record]:
    """Those of one folder, the newest first."""
    found = []
    for name in _names(store, identity):
        holder = store.holder("applies", name)
        fields = holder.read("about")
        if fields:
            found.append(Record(holder, ApplyHeader(**fields)))
    return found


def last_before(records: Iterable[Record], lineage: Mapping[str, int]) -> Record | None:
    return next((record for record in records if record.precedes(lineage)), None)


def drop_old(store: Store, identity: str, most_kept: int = MOST_UNDONE) -> None:
    """Past the newest few, keep only the records that a sandbox or a snapshot would start its next apply from."""
    records = records_of(store, identity)
    undoable = [record for record in records if record.about.can_be_undone]
    old = [record for record in records if record not in undoable[:most_kept]]
    if not old:
        return
    lineages = [manifest.lineage for manifest in store.manifests() if manifest.lineage]
    needed = [last_before(old, lineage) for lineage in lineages]
    for record in old:
        if record not in needed:
            record.holder.remove()
        elif record.about.can_be_undone:
            record.about.can_be_undone = False
            record.set_state(record.about.state)


def identities_in(store: Store) -> set[str]:
    return {name.rpartition("-")[0] for name in store.listed("applies")}


def reference_to(version: Version | None) -> Reference | None:
    if version is None:
        return None
    assert isinstance(version.tree, Layer)
    return (version.tree.id, version.path, version.mode)


def version_from(reference: Reference | None, layers: OpenLayers) -> Version | None:
    if reference is None:
        return None
    layer, path, mode = reference
    version = Version.at(layers[layer], path)
    assert version
    return version.with_mode(mode)


def _names(store: Store, identity: str | None) -> list[str]:
    return sorted((name for name in store.listed("applies") if name.startswith(f"{identity}-")), reverse=True)
