"""What a user can ask of a snapshot's changes. A live sandbox's come here as a draft, which is a snapshot too."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack

from governor._changes.applying import (
    Landing,
    changes_of,
    clear_up_after_crashes,
    indented,
    left_out_sentences,
    refuse_conflicts,
)
from governor._changes.arrivals import BRANCHES, Names, fetch_for, is_good_name, users_git_folder
from governor._changes.bound_folder import BoundFolder
from governor._changes.branching import WorkCommit
from governor._changes.checkouts import locked
from governor._changes.comparing import worth_listing
from governor._changes.drift import drift_of
from governor._changes.migration import migrated
from governor._changes.patches import Patch, unusual_folders
from governor._changes.report import Report
from governor._changes.scratch import scratch_in
from governor._changes.users_git import UsersGit
from governor._changes.work import Work
from governor._files.trees import Tree
from governor._policy.binds import holds
from governor._store.disk import new_id
from governor._store.holder import Holder
from governor._text.names import listed_briefly, printable, quoted
from governor.errors import ApplyConflict, SandboxPolicyError

_MOST_COMMITS_SHOWN = 20


def list_changes(source: Holder, work_id: str, counts_commits: bool = False) -> Report:
    report = Report()
    with _bound_folders(source) as folders:
        for bound in folders:
            differences = worth_listing(bound.real_changes(bound.work.unapplied()))
            report.add_changes(bound.path, differences, bound.ignored_among(differences))
            for repository in bound.with_news if counts_commits else ():
                if not repository.is_new and not repository.has_unreadable_refs:
                    report.commit_count += len(bound.arrivals_of(repository, work_id).commits)
    return report


def describe_drift(source: Holder, work_id: str) -> Report:
    """It has a note for each of the user's folders that is no longer as the base has it."""
    report = Report()
    with _bound_folders(source) as folders:
        for bound in folders:
            folder = printable(bound.path)
            if not bound.host:
                report.notes.append(f"The folder that this work began from is no longer at {folder}.")
                continue
            drift = drift_of(bound, bound.host)
            what = [listed_briefly(drift.paths)] if drift.paths else []
            if drift.has_other_commit:
                what.insert(0, "it is at another commit")
            if what:
                report.notes.append(
                    f"{folder} has changed since this work began ({'; '.join(what)}). "
                    "The sandbox doesn't see those changes, and `governor apply` merges the two."
                )
    return report


def write_patch(
    source: Holder, work_id: str, bind: str | None, with_ignored: bool, output_path: str, form: str = "bare"
) -> Report:
    """`form` is `bare` for the patch alone, `explained` to get notes on it as well, or `summary` for its figures."""
    report = Report()
    with _bound_folders(source) as folders, open(output_path, "r+b") as output:
        bound = _the_one_named(folders, bind)
        differences = bound.real_changes(bound.work.unapplied())
        ignored = set() if with_ignored else bound.ignored_among(differences)
        listed = worth_listing(differences)
        own = bound.work.repository_at("")
        shown = [each for each in listed if each.path not in ignored]
        patch = Patch(shown, bound.path if bound.host else None, own.base.hash_name if own else None, bound.scratch)
        if form == "summary":
            patch.write_summary(output)
        else:
            patch.write(output)
        if form != "bare":
            report.notes += _notes_on_repositories(bound, work_id, with_ignored)
            uncarried = unusual_folders(differences, shown) + patch.uncarried()
            if uncarried:
                heading = "apply also writes these, which a patch can't carry:"
                report.notes.append(indented(heading, uncarried, most_lines=len(uncarried)))
            report.notes += left_out_sentences(bound, [each for each in listed if each.path in ignored])
            if bound.work.last_apply:
                report.notes.append("What has been applied already is not shown.")
    return report


def apply(
    source: Holder, work_id: str, paths: list[str] | None, force: bool, with_ignored: bool, is_dry: bool = False
) -> Report:
    report = Report()
    with _bound_folders(source, takes_any=force) as folders, ExitStack() as closer:
        named = [_located(folders, path) for path in paths or ()]
        landings = []
        for bound in sorted(folders, key=lambda each: each.path):
            tops = None if paths is None else [inner for owner, inner in named if owner is bound]
            if tops == [] or not (bound.host or bound.work.is_anything_unapplied()):
                continue
            closer.enter_context(locked(bound.require_host().root))
            if not is_dry:
                with Tree(bound.path) as host:
                    clear_up_after_crashes(source.store, host)
            landings.append(Landing(bound, tops, force, with_ignored, work_id))
        refuse_conflicts(landings)
        if not is_dry:
            for landing in landings:
                closer.callback(landing.abandon)
                landing.stage()
            for landing in landings:
                landing.commit()
        for landing in landings:
            report.add_changes(landing.bound.path, changes_of(landing.steps), landing.ignored)
            report.notes += landing.sentences(is_done=not is_dry)
    return report


def make_branch(source: Holder, work_id: str, name: str | None) -> Report:
    if name is not None and not is_good_name(name):
        raise SandboxPolicyError(f"git takes no branch with the name {quoted(name)}. Choose one such as fix/login.")
    report = Report()
    # A new branch harms no repository, so a fresh clone at the old path will do.
    with _bound_folders(source, takes_any=True) as folders, ExitStack() as closer:
        made = []
        has_repository = False
        for bound in sorted(folders, key=lambda each: each.path):
            repository = bound.work.repository_at("")
            git_folder = users_git_folder(bound.require_host().root, repository.path) if repository else None
            if not (repository and git_folder):
                continue
            has_repository = True
            closer.enter_context(locked(bound.path))
            bound.require_readable(repository)
            for path, sentence in bound.unfinished([repository]).items():
                raise ApplyConflict([path], f"No branch was made. {sentence} Finish it there first.")
            users = UsersGit(bound.scratch, git_folder)
            commit = WorkCommit(bound, repository, users, work_id)
            report.notes += commit.notes + _notes_on_other_refs(bound, commit)
            if commit.tip:
                made.append((repository, users, commit, commit.tip))
        if not made:
            raise _no_branch(has_repository, report)
        report.branch = _free_name(
            [Names(users.refs(), users.branches_in_use()) for _, users, _, _ in made], name, work_id
        )
        for repository, users, commit, tip in made:
            fetch_for(repository, commit.mirror, users, [tip])
            users.require_room(ref_count=1)
        for _, users, _, tip in made:
            try:
                users.update_refs({BRANCHES + report.branch: (None, tip)}, "governor branch")
            finally:
                users.hand_over()
    return report


@contextlib.contextmanager
def _bound_folders(source: Holder, takes_any: bool = False) -> Iterator[list[BoundFolder]]:
    manifest = migrated(source)
    with scratch_in(source.store) as scratch:
        for volume in manifest.cow_volumes().values():
            scratch.holder.use(volume.uses(), of=source)
        binds = [bind for bind in manifest.bind_cow if bind in manifest.volumes]
        yield [BoundFolder(Work(scratch.layers, manifest, bind), scratch, takes_any) for bind in binds]


def _located(folders: list[BoundFolder], path: str) -> tuple[BoundFolder, str]:
    """A path's folder, and its place in there. It may be the path inside the sandbox, or relative to the first bind."""
    path = os.path.normpath(os.path.join(folders[0].path, path))
    beside_real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    for choice in (path, beside_real, os.path.realpath(path)):
        for bound in folders:
            for top in (bound.path, bound.work.folder, bound.work.manifest.bind_at.get(bound.work.folder)):
                if top and holds(top, choice):
                    return bound, choice[len(top) :].strip("/")
    binds = ", ".join(bound.path for bound in folders)
    raise SandboxPolicyError(printable(f"{path} is in no folder of bind_cow, which has {binds}."))


def _the_one_named(folders: list[BoundFolder], bind: str | None) -> BoundFolder:
    if bind is None and len(folders) > 1:
        binds = printable(", ".join(bound.path for bound in folders))
        raise SandboxPolicyError(f"A patch is for one folder. Name one of these: {binds}.")
    bound, inner = _located(folders, bind or ".")
    if inner:
        raise SandboxPolicyError(f"{printable(bind or '')} is not itself in bind_cow. Name the whole folder.")
    return bound


def _notes_on_repositories(bound: BoundFolder, work_id: str, with_ignored: bool) -> list[str]:
    notes = list(bound.unfinished(bound.work.repositories).values())
    ignored = [] if with_ignored else bound.ignored_repositories()
    for repository in bound.with_news:
        if repository in ignored or repository.has_unreadable_refs:
            continue
        arrivals = bound.arrivals_of(repository, work_id)
        if arrivals.commits and not arrivals.makes_repository:
            lines = list(map(printable, arrivals.mirror.subjects(arrivals.commits[:_MOST_COMMITS_SHOWN])))
            if len(arrivals.commits) > len(lines):
                lines.append(f"and {len(arrivals.commits) - len(lines):,} more")
            where = f" in {printable(repository.checkout)}" if repository.checkout else ""
            notes.append(indented(f"New commits{where}:", lines))
        notes += arrivals.sentences(is_done=False)
    return notes


def _notes_on_other_refs(bound: BoundFolder, commit: WorkCommit) -> list[str]:
    repository = bound.work.repository_at("")
    assert repository
    tips = commit.mirror.commits_at(repository.news.values())
    held = [*commit.mirror.old_commits, *filter(None, [commit.tip])]
    with contextlib.suppress(OSError):
        unheld = set(commit.mirror.commits_between(held, tips.values()))
        names = {name.partition(" ")[0] for name, tip in repository.news.items() if tips.get(tip) in unheld}
        if names:
            lines = sorted(printable(name.removeprefix(BRANCHES)) for name in names)
            return [indented("The agent has other commits, which apply would bring, on:", lines)]
    return []


def _no_branch(has_repository: bool, report: Report) -> SandboxPolicyError:
    if not has_repository:
        return SandboxPolicyError(
            "A branch needs a folder in bind_cow that is the top of a git checkout. Use apply for this one."
        )
    why = "No branch was made, since the agent's checkout has nothing that your history lacks."
    return SandboxPolicyError("\n".join([why, *report.notes]))


def _free_name(repositories: list[Names], name: str | None, work_id: str) -> str:
    if name is not None:
        if not all(names.is_free(name) for names in repositories):
            raise SandboxPolicyError(f"The name {quoted(name)} is taken in your repository. Choose another.")
        return name
    separator = "/" if all(names.is_free(f"governor/{new_id()}") for names in repositories) else "-"
    stem = f"governor{separator}{work_id}"
    choices = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(choice for choice in choices if all(names.is_free(choice) for names in repositories))
