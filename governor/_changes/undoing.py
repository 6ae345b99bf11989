"""`undo`: the steps of the last apply, turned round and merged into the user's files in the same way."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from governor._changes.applying import changes_of, clear_up_after_crashes
from governor._changes.arrivals import BRANCHES, Names, users_git_folder
from governor._changes.checkouts import folders_up_from, identity_of, locked
from governor._changes.comparing import Difference
from governor._changes.later_files import files_written_since
from governor._changes.merging import Merge
from governor._changes.records import MOST_UNDONE, Record, records_of, version_from
from governor._changes.report import Report
from governor._changes.room import explaining_full_disks
from governor._changes.scratch import Scratch, scratch_in
from governor._changes.scratch_git import ScratchGit
from governor._changes.users_git import UsersGit
from governor._changes.writing import Writer
from governor._files.trees import Tree
from governor._git.program import GitError
from governor._store.all_ids import with_all_ids
from governor._store.stack import Version
from governor._store.store import Store
from governor._text.names import listed_briefly, printable
from governor.errors import ApplyConflict, SandboxPolicyError


def undo(store: Store, folder: str) -> Report:
    """`folder` may also be one below that in which the apply was made."""
    for candidate in folders_up_from(folder):
        records = records_of(store, identity_of(candidate))
        if records:
            needs_all_ids = any(record.about.needs_all_ids for record in records)
            with explaining_full_disks("undo", store.path):
                return with_all_ids(undo_in, store, candidate) if needs_all_ids else undo_in(store, candidate)
    raise _nothing_to_undo(folder)


def undo_in(store: Store, folder: str) -> Report:
    report = Report()
    with locked(folder), Tree(folder) as host, scratch_in(store) as scratch:
        records = clear_up_after_crashes(store, host)
        start = next((at for at, record in enumerate(records) if record.about.can_be_undone), None)
        if start is None:
            raise _nothing_to_undo(folder)
        last = records[start]
        # An apply that was cut short and the one that finished its job are undone together.
        end = start + 1
        while end < len(records) and records[end].about.state != "done" and records[end].about.can_be_undone:
            if records[end].about.work_id != last.about.work_id:
                break
            end += 1
        for record in records[start:end]:
            _reverse(record, host, scratch, report)
        # The records that wrote nothing go too, since they count the undone work as applied.
        for record in reversed(records[:end]):
            record.holder.remove()
    return report


def _reverse(record: Record, host: Tree, scratch: Scratch, report: Report) -> None:
    scratch.holder.use(record.holder.used_layers(), of=record.holder)
    differences = [
        Difference(path, version_from(after, scratch.layers), version_from(before, scratch.layers))
        for path, before, after in record.contents.steps
    ]
    earlier = {each.path: each.new for each in differences}

    def users_renames(missing: Mapping[str, Version]) -> Mapping[str, str]:
        return ScratchGit(scratch).renames(missing, files_written_since(record, host))

    merge = Merge(host, scratch)
    steps = merge.steps_for(differences, earlier.get, users_renames)
    if merge.conflicts:
        paths = sorted(os.path.join(host.root, path) for path in merge.conflicts)
        raise ApplyConflict(
            paths,
            f"Nothing was undone, because you have since changed what the apply wrote in {listed_briefly(paths)}. "
            "Take those changes of yours back, and undo again.",
        )
    writer = Writer(host, steps, record.about.draft_prefix, restores=True)
    writer.check_room()
    state = record.about.state
    branches = []
    for path, branch, old, new in record.contents.fast_forwards:
        git_folder = users_git_folder(host.root, path)
        if git_folder:
            branches.append((UsersGit(scratch, git_folder), branch, old, new))
    record.set_state("undoing")
    try:
        writer.stage()
        for users, *_ in branches:
            users.require_room(ref_count=2)
    except BaseException:
        writer.drop_drafts()
        with contextlib.suppress(OSError):
            record.set_state(state)
        raise
    writer.commit()
    for users, branch, old, new in branches:
        try:
            report.notes += _take_back(users, branch, old, new, record.about.work_id, was_whole=state == "done")
        finally:
            users.hand_over()
    report.add_changes(host.root, changes_of(steps), ())


def _take_back(users: UsersGit, branch: str, old: str | None, new: str, work_id: str, was_whole: bool) -> list[str]:
    """Put a fast-forwarded branch back, if that loses nothing. Gives sentences for the user."""
    refs = users.refs()
    name = branch.removeprefix(BRANCHES)
    is_checked_out = users.branch() == branch
    if refs.get(branch) == old and not was_whole:  # The apply was cut short, perhaps after it had moved the index.
        if is_checked_out and users.index_holds(new):
            users.move_index(new, old)
        return []
    if refs.get(branch) != new:
        return [f"{printable(name)} has moved since, so it stays where it is."]
    if users.branches_in_use().count(branch) > is_checked_out:
        return [f"{printable(name)} is checked out in another worktree, so it stays where it is."]
    keeper = Names(refs).own_branch(work_id, name, new)
    if keeper not in refs:
        users.update_refs({keeper: (None, new)}, "governor undo")
    if is_checked_out:
        try:
            users.move_index(new, old)
        except GitError:
            if not users.has_staged_over(old, new):
                raise
            return [f"{printable(name)} stays where it is, since you have staged changes to the same files."]
    users.update_refs({branch: (new, old)}, "governor undo")
    return [f"{printable(name)} is back where it was, and the agent's commits are on {keeper.removeprefix(BRANCHES)}."]


def _nothing_to_undo(folder: str) -> SandboxPolicyError:
    return SandboxPolicyError(
        f"There is no apply to undo in {printable(os.path.abspath(folder))}. Name the folder that was applied to. "
        f"Undo reaches back {MOST_UNDONE} applies."
    )
