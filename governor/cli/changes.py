"""`governor diff`, `apply`, `branch`, `undo` and `discard`."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Iterable

from governor._client.reviews import changes_in, patch_file
from governor._client.steps import drive
from governor._policy.binds import holds
from governor._policy.paths import whole_path
from governor._text.names import listed_briefly
from governor._text.warnings import redirect
from governor.cli import complain, paging, tables, work_ids
from governor.cli.last import LAST
from governor.result import Change
from governor.sandbox import Sandbox
from governor.snapshot import Snapshot, undo


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    if command == "undo":
        add("folder", nargs="?", default=".", metavar="FOLDER", help="where the apply was (default: the current one)")
        return
    add("id", metavar="ID", help="of a sandbox, a run or a snapshot; a snapshot's name; or last")
    if command == "diff":
        add("folder", nargs="?", metavar="FOLDER", help="which one, if it has several --cow folders")
        add("--stat", action="store_true", help="list the files, with how many lines changed in each")
        add("--ignored", action="store_true", help="also show the paths that git ignores")
    elif command == "apply":
        add("paths", nargs="*", metavar="PATH", help="only the changes at or below these")
        add("--force", action="store_true", help="where your changes conflict with the sandbox's, overwrite yours")
        add("--ignored", action="store_true", help="also write and delete the paths that git ignores")
        add("--dry-run", action="store_true", help="say what it would do, and do nothing")
    elif command == "branch":
        add("name", nargs="?", metavar="NAME", help="the new branch (default: governor/ID)")


def run(args: argparse.Namespace) -> int:
    redirect(complain)
    if args.command == "undo":
        _print_changes(undo(whole_path("FOLDER", args.folder)), "Undid the last apply, with")
        return 0
    work = work_ids.work_named(args.id)
    last = work if isinstance(work, Snapshot) and args.id == LAST else None
    if last and args.command != "diff":
        work_ids.check_was_shown(last, args.command)
    if args.command == "diff":
        _diff(work, args)
    elif args.command == "apply":
        _apply(work, args)
    elif args.command == "branch":
        print(work.branch(args.name))
    elif isinstance(work, Sandbox):
        work.discard()
        print(f"Dropped the changes of {work.id}, and ended its processes.")
    else:
        work.remove()
        print(f"Removed the snapshot {work.id}.")
    if last and args.command == "diff":
        work_ids.note_shown(last)
    elif args.command in ("apply", "branch") and not getattr(args, "dry_run", False):
        work_ids.note_landed(work.id)
    return 0


def _diff(work: Sandbox | Snapshot, args: argparse.Namespace) -> None:
    folder = args.folder and whole_path("FOLDER", args.folder)
    with patch_file() as patch:
        report = drive(
            work_ids.review_for(work).write_patch(patch, folder, args.ignored, "summary" if args.stat else "explained")
        )
        try:
            paging.show(patch, is_patch=not args.stat)
        finally:
            for note in report.notes:
                complain(note)


def _apply(work: Sandbox | Snapshot, args: argparse.Namespace) -> None:
    chosen = [whole_path("PATH", path) for path in args.paths] or None
    report = drive(work_ids.review_for(work).land(chosen, args.force, args.ignored, args.dry_run))
    _print_changes(changes_in(report), "Would apply" if args.dry_run else "Applied")
    for note in report.notes:
        complain(note)
    if report.changes and not args.dry_run:
        print("`governor undo` reverses that.")


def _print_changes(changes: list[Change], verb: str) -> None:
    for change in changes:
        tables.print_line(f"{change.kind:<9}{change.path}")
    print(f"{verb} {counted(changes)}." if changes else "No file had to be changed.", flush=True)


def tell_of_changes(snapshot_id: str, bind_rw: Iterable[str]) -> None:
    """For `governor run`, as it ends."""
    snapshot = Snapshot.get(snapshot_id)
    report = drive(work_ids.review_for(snapshot).overview())
    changes = changes_in(report)
    shown = [change for change in changes if not change.ignored]
    made = [counted(shown)] if shown else []
    if report.commit_count:
        made.insert(0, tables.counted(report.commit_count, "commit"))
    if len(shown) < len(changes):
        made.append(f"{tables.counted(len(changes) - len(shown), 'change')} that git ignores")
    if len(made) > 2:
        made[:2] = [", ".join(made[:2])]
    what = f"It made {' and '.join(made)}" if made else "It changed only the git repository"
    offers = {"diff": "shows that", "apply": "merges it into your files", "discard": "drops it"}
    if report.commit_count:
        offers = {"branch": "makes that a new branch", **offers, "diff": "shows it"}
    commands = "".join(f"\n  {f'governor {verb} {snapshot_id[:8]}':<27}# {effect}" for verb, effect in offers.items())
    direct = [path for path in map(os.path.realpath, bind_rw) if any(holds(top, path) for top in snapshot.bind_cow)]
    exception = f", apart from whatever it wrote to {listed_briefly(direct)}" if direct else ""
    complain(f"{what}, and your folder is as it was{exception}.{commands}")


def counted(changes: list[Change]) -> str:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(Counter(one.kind for one in changes).items()))
    return f"{tables.counted(len(changes), 'change')} ({kinds})"
