"""`governor diff`, `apply` and `discard`."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections import Counter

from governor._client.warnings import redirect
from governor._git.program import git
from governor._state import live
from governor._values.names import printable, quoted
from governor._values.paths import whole_path
from governor.cli import complain, selection, tables
from governor.errors import SandboxPolicyError
from governor.result import Change
from governor.sandbox import Sandbox
from governor.snapshot import Snapshot

_HEADER, _HUNK, _BY_SIGN = "1", "36", {"+": "32", "-": "31"}  # git's own colours.


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help="of an open sandbox, of a run that has ended, or of a snapshot; or a snapshot's name")
    if command == "diff":
        add("folder", nargs="?", metavar="FOLDER", help="which one, if it has several --cow folders")
        add("--stat", action="store_true", help="list the files, with how many lines changed in each")
    elif command == "apply":
        add("paths", nargs="*", metavar="PATH", help="only the changes at or below these")
        add("--force", action="store_true", help="overwrite what you have changed since the sandbox opened")


def run(args: argparse.Namespace) -> int:
    redirect(complain)
    holder = open_sandbox(args.id, may_be_snapshot=True) or _snapshot(args.id)
    if args.command == "diff":
        patch = holder.diff(args.folder and whole_path("FOLDER", args.folder))
        _show(git("apply", "--stat", given=patch) if args.stat and patch else patch, is_patch=not args.stat)
    elif args.command == "apply":
        chosen = [whole_path("PATH", path) for path in args.paths] or None
        changes = holder.apply(chosen, force=args.force)
        for change in changes:
            tables.print_line(f"{change.kind:<9}{change.path}")
        print(f"Applied {counted(changes)}." if changes else "No file had to be changed.")
        if not chosen:
            print("Any new commits and branches are in your repository too.")
    elif isinstance(holder, Sandbox):
        holder.discard()
        print(f"Dropped the changes of {holder.id}, and ended its processes.")
    else:
        holder.remove()
        print(f"Removed the snapshot {holder.id}.")
    return 0


def tell_of_changes(snapshot_id: str) -> None:
    """For `governor run`, as it ends."""
    changes = Snapshot.get(snapshot_id).changes()
    what = f"It made {counted(changes)}" if changes else "It changed only the git repository"
    commands = "".join(f"\n  governor {verb} {snapshot_id[:8]}" for verb in ("diff", "apply", "discard"))
    complain(f"{what}, and your folder is as it was. To show, apply or drop that:{commands}")


def counted(changes: list[Change]) -> str:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(Counter(one.kind for one in changes).items()))
    return f"{tables.counted(len(changes), 'change')} ({kinds})"


def open_sandbox(word: str, may_be_snapshot: bool = False) -> Sandbox | None:
    """None if no live box has that id, or if it may be a snapshot's name and is one."""
    described = filter(None, map(live.read_description, live.stems()))
    found = selection.with_prefix(word, described) if word.strip() else None
    if not found or (may_be_snapshot and any(word == snapshot.name for snapshot in Snapshot.list())):
        return None
    if not any(run.status["run_id"] == found["run_id"] for run in live.live_runs()):
        return None  # Its keeper has died, so by now its changes are a snapshot.
    if not found.get("sandbox"):
        raise SandboxPolicyError(f"The run {found['run_id']} has yet to end. Its changes can be had once it has.")
    return Sandbox.attach(found["run_id"])


def _snapshot(word: str) -> Snapshot:
    try:
        return Snapshot.get(word)
    except SandboxPolicyError as error:
        if not str(error).startswith("No snapshot"):
            raise
    raise SandboxPolicyError(
        f"No open sandbox and no snapshot has the id {quoted(word)}. A run or a sandbox that ends with no changes "
        "leaves none. See `governor snapshots` and `governor ps`."
    )


def _show(output: bytes, is_patch: bool) -> None:
    """On a terminal it is coloured and paged, and the agent's control characters are spelt out."""
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(output)
        return
    lines = ["\t".join(map(printable, line.split("\t"))) for line in output.decode(errors="replace").split("\n")]
    text = "\n".join(_coloured(lines) if is_patch and not os.environ.get("NO_COLOR") else lines)
    pager = _pager()
    if not (text and pager and shutil.which(pager.split()[0])):
        sys.stdout.write(text)
    else:
        subprocess.run(pager, shell=True, input=text.encode(), env={"LESS": "FRX", **os.environ}, check=False)


def _coloured(lines: list[str]) -> list[str]:
    coloured, is_header = [], False
    for line in lines:
        is_header = line.startswith("diff --git ") or (is_header and not line.startswith("@@"))
        code = _HEADER if is_header else _HUNK if line.startswith("@@") else _BY_SIGN.get(line[:1])
        coloured.append(f"\x1b[{code}m{line}\x1b[m" if code and line else line)
    return coloured


def _pager() -> str:
    """The one that git would use. It is asked outside any repository, whose settings an agent may have written."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("GIT_") or name == "GIT_PAGER"
    }
    try:
        return git("var", "GIT_PAGER", env=variables).decode().strip()
    except OSError:
        return ""
