"""`apply` in one folder: choosing the differences, merging them, and landing the files and the commits."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterable

from governor._changes.bound_folder import BoundFolder
from governor._changes.checkouts import identity_of
from governor._changes.comparing import Difference, worth_listing
from governor._changes.merging import Merge, Step
from governor._changes.records import ApplyHeader, Contents, Record, drop_old, records_of, reference_to
from governor._changes.repositories import Repository
from governor._changes.room import require_room
from governor._changes.writing import Writer, new_draft_prefix, remove_drafts
from governor._files.trees import Tree, ancestors, is_at_or_below, with_ancestors
from governor._store.disk import new_id
from governor._store.holder import Holder
from governor._store.stack import Layer
from governor._store.store import Store
from governor._text.names import listed_briefly, printable
from governor.errors import ApplyConflict, SandboxPolicyError


class Landing:
    """Making one works out all that an apply would do, and writes nothing.

    `tops` are the paths that the caller named in this folder, or None for all of it.
    """

    def __init__(self, bound: BoundFolder, tops: Collection[str] | None, force: bool, with_ignored: bool, work_id: str):
        bound.require_host()
        self.bound = bound
        self.host = bound.scratch.closer.enter_context(Tree(bound.path))
        self._work_id = work_id
        self._tops = None if tops is None else set(tops)
        self._identity = identity_of(bound.path) or ""
        self._record: Record | None = None
        work = bound.work
        self._differences = bound.real_changes(work.unapplied(anew=tops if tops and force else ()))
        self.ignored = bound.ignored_among(self._differences)
        # To name a folder is not to name the ignored files in it, unless that folder is ignored itself.
        named_folders = {top: True for top in tops or () if top}
        self._named_ignored = bound.ignoring.among(named_folders) | self.ignored.intersection(named_folders)
        self._with_ignored = with_ignored
        asked = [each for each in self._differences if self._is_named(each.path)]
        self._chosen = [each for each in asked if each.path not in self.ignored or self._takes_ignored(each.path)]
        chosen_paths = {each.path for each in self._chosen}
        self.left_out = [each for each in worth_listing(asked) if each.path not in chosen_paths]
        self._check_named_paths()
        merge = Merge(self.host, bound.scratch, force, set(work.volume.doubtful).difference(self._applied_before()))
        self.steps = merge.steps_for(self._to_merge(), work.files.find, bound.users_renames)
        repositories = self._repositories()
        self.arrivals = [bound.arrivals_of(each, work_id) for each in repositories if each.has_news]
        self.conflicts = {os.path.join(bound.path, path) for path in merge.conflicts}
        self.reasons = _reasons_for(self.conflicts, force)
        if not force:
            self._refuse_unsafe(repositories)
        self._draft_prefix = new_draft_prefix()
        self._writer = Writer(self.host, self.steps, self._draft_prefix)

    def _is_named(self, path: str) -> bool:
        return self._tops is None or is_at_or_below(path, self._tops)

    def _takes_ignored(self, path: str) -> bool:
        return self._with_ignored or is_at_or_below(path, self._named_ignored)

    def _applied_before(self) -> dict[str, str | None]:
        last = self.bound.work.last_apply
        return last.contents.applied if last else {}

    def _check_named_paths(self) -> None:
        known = with_ancestors([*(each.path for each in self._differences), *self._applied_before()])
        for top in self._tops or ():
            if top not in known and not self.host.entry(top) and not self.bound.work.files.find(top):
                path = printable(os.path.join(self.bound.path, top))
                raise SandboxPolicyError(f"Nothing at or below {path} has changed. Check the path.")

    def _to_merge(self) -> list[Difference]:
        """A new folder is made for what lands in it. A file that the agent replaced by such a folder has to go."""
        listed = {each.path for each in worth_listing(self._differences)}
        chosen = {each.path for each in self._chosen if each.path in listed or each.new is None}
        needed = with_ancestors(each.path for each in self._chosen if each.new and each.path in listed)
        return [
            each
            for each in self._differences
            if each.path in chosen or (each.path in needed and each.old and not each.old.entry.is_folder)
        ]

    def _repositories(self) -> list[Repository]:
        """A repository goes along with the whole of its checkout."""
        ignored = [each for each in self.bound.ignored_repositories() if not self._takes_ignored(each.checkout or "")]
        return [
            each
            for each in self.bound.work.repositories
            if each not in ignored and (self._is_named(each.path) or self._is_named(each.checkout or each.path))
        ]

    def _refuse_unsafe(self, repositories: list[Repository]) -> None:
        for path, sentence in self.bound.unfinished(repositories).items():
            self.conflicts.add(path)
            self.reasons.append(f"{sentence} Finish it there, or take its files as they are with force=True (--force).")
        deleted = {step.path for step in self.steps if step.result is None}
        chosen = {each.path for each in self._chosen}
        unwritten = [each for each in self._differences if each.path in self.ignored and each.path not in chosen]
        moves = self.bound.moved_into((each for each in self._chosen if each.path in deleted), unwritten)
        if moves:
            self.conflicts.update(os.path.join(self.bound.path, path) for path in moves)
            shown = listed_briefly(f"{path} to {target}" for path, target in moves.items())
            self.reasons.append(
                f"The agent moved files to paths that git ignores, so they would only be deleted: {shown}. "
                "Write the ignored paths too with ignored=True (--ignored), or name them."
            )

    def stage(self) -> None:
        """Do all that can fail for lack of room or rights. Nothing that the user sees has changed afterwards."""
        if not (self._chosen or self.arrivals):
            return
        self._writer.check_room()
        for arrivals in self.arrivals:
            arrivals.bring_objects()
        self._record = self._new_record()
        self._writer.stage()
        # These need room again once the files are in place, when it would be too late to refuse.
        require_room(self.bound.scratch.holder.path)
        for arrivals in self.arrivals:
            if arrivals.users:
                arrivals.users.require_room(len(arrivals.new_refs))

    def abandon(self) -> None:
        if self._record and self._record.about.state == "staging":
            self._writer.drop_drafts()
            self._record.holder.remove()

    def commit(self) -> None:
        if not self._record:
            return
        self._record.set_state("writing")
        self._writer.commit()
        for arrivals in self.arrivals:
            arrivals.move_refs()
        self._record.set_state("done")
        drop_old(self._record.holder.store, self._identity)

    def _new_record(self) -> Record:
        work = self.bound.work
        scratch = self.bound.scratch
        steps = []
        for step in self.steps:
            before = step.stored or (step.users and scratch.kept(step.users))
            after = step.result and scratch.kept(step.result)
            steps.append((step.path, reference_to(before), reference_to(after)))
        scratch.seal()
        landed = dict(work.last_apply.contents.landed) if work.last_apply else {}
        landed |= {each.repository.path: each.landed() for each in self.arrivals}
        moves = [(each.repository.path, *each.fast_forward) for each in self.arrivals if each.fast_forward]
        applied = self._applied_before() | self._now_applied()
        contents = Contents(steps, moves, applied, landed, work.manifest.hide, work.volume.skipped)
        about = ApplyHeader(
            self._work_id, self.bound.path, work.manifest.lineage, bool(work.manifest.root_ids), self._draft_prefix
        )
        about.can_be_undone = bool(steps or moves or any(each.new_refs for each in self.arrivals))
        draft = Holder(scratch.holder.store, f"{scratch.holder.path}/draft-{new_id()}")
        draft.make()
        references = {reference[0] for _, *sides in contents.steps for reference in sides if reference}
        draft.use(references.union(filter(None, contents.applied.values())), of=scratch.holder)
        return Record.make(draft, self._identity, about, contents)

    def _now_applied(self) -> dict[str, str | None]:
        """A deleted folder counts once all that it held does, and a new one as soon as anything in it does."""
        chosen = {each.path for each in self._chosen}
        unfinished = with_ancestors(each.path for each in self._differences if each.path not in chosen)
        begun = with_ancestors(each.path for each in self._chosen if each.new)
        applied: dict[str, str | None] = {}
        for each in self._differences:
            if each.new and isinstance(each.new.tree, Layer):
                is_needed = each.path in begun and not (each.old and each.old.entry.is_folder)
                if each.path in chosen or is_needed:
                    applied[each.path] = each.new.tree.id
            elif each.path in chosen and each.path not in unfinished:
                applied[each.path] = None
        return applied

    def sentences(self, is_done: bool) -> list[str]:
        found = [sentence for each in self.arrivals for sentence in each.sentences(is_done)]
        return found + left_out_sentences(self.bound, self.left_out)


def changes_of(steps: Iterable[Step]) -> list[Difference]:
    return worth_listing([Difference(step.path, step.users, step.result) for step in steps])


def left_out_sentences(bound: BoundFolder, left_out: list[Difference], can_be_taken: bool = True) -> list[str]:
    """Name the ignored paths that are left out, each folder that is ignored as a whole only once."""
    if not left_out:
        return []
    folders = with_ancestors(each.path for each in left_out) - {each.path for each in left_out} - {""}
    ignored_folders = bound.ignoring.among(dict.fromkeys(folders, True))
    groups: dict[str, Counter[str]] = {}
    for each in left_out:
        tops = [folder for folder in ancestors(each.path) if folder in ignored_folders] if ignored_folders else []
        groups.setdefault(f"{tops[-1]}/" if tops else each.path, Counter())[each.kind] += 1
    lines = []
    for name, kinds in sorted(groups.items()):
        counts = ", ".join(f"{count:,} {kind}" if name.endswith("/") else kind for kind, count in sorted(kinds.items()))
        worktree = "; a worktree that the agent made" if name.rstrip("/") in bound.work.new_worktrees else ""
        lines.append(f"{printable(name)} ({counts}{worktree})")
    way = " (ignored=True or --ignored takes them too)" if can_be_taken else ""
    return [indented(f"Left out, because git ignores them{way}:", lines)]


def indented(heading: str, lines: list[str], most_lines: int = 200) -> str:
    more = [f"and {len(lines) - most_lines:,} more"] if len(lines) > most_lines else []
    return "\n  ".join([heading, *lines[:most_lines], *more])


def refuse_conflicts(landings: list[Landing]) -> None:
    paths = sorted(path for landing in landings for path in landing.conflicts)
    if paths:
        reasons = [reason for landing in landings for reason in landing.reasons]
        raise ApplyConflict(paths, " ".join(["Nothing was applied.", *reasons]))


def clear_up_after_crashes(store: Store, host: Tree) -> list[Record]:
    """Remove the drafts that a killed apply or undo has left, and give the records that remain."""
    remaining = []
    for record in records_of(store, identity_of(host.root)):
        if record.about.state != "done":
            remove_drafts(host, (path for path, _, _ in record.contents.steps), record.about.draft_prefix)
        if record.about.state == "staging":
            record.holder.remove()
        else:
            remaining.append(record)
    return remaining


def _reasons_for(conflicts: Collection[str], was_forced: bool) -> list[str]:
    if not conflicts:
        return []
    if was_forced:
        return [f"A file would replace a folder that holds files of yours: {listed_briefly(conflicts)}. Move those."]
    return [
        f"Your changes and the sandbox's can't both be kept in {listed_briefly(conflicts)}. Take its work as a branch "
        "(`governor branch`) and merge that, name only the other paths, or overwrite yours with force=True (--force)."
    ]
