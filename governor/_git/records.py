"""A git folder's small files, which are all but its objects and indexes, and the refs that they hold."""

from __future__ import annotations

import os
import re
import stat

from governor._files.owned import File, OwnedFolder

Records = dict[str, File]

OF_A_WORKTREE = ("HEAD", "commondir", "gitdir", "config.worktree", "locked", "info/sparse-checkout")
SINGLE = (
    *(*OF_A_WORKTREE, "config", "packed-refs", "shallow", "logs/refs/stash", "objects/info/alternates"),
    *("hooks", "worktrees", "modules"),  # These are folders, and so count only when they are links.
)
TREES = ("refs", "reftable", "hooks", "info")
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_REF = re.compile(rb"(%s)\s*|ref:\s*refs/\S+\s*" % _ID)
_PACKED_REFS = re.compile(rb"(?:#.*\n)?(?:%s \S+\n|\^%s\n)*" % (_ID, _ID))


def read(folder: OwnedFolder) -> Records:
    names = [*SINGLE, *(name for tree in TREES for name in folder.walk(tree))]
    for entry in worktrees(folder):
        names += [*(f"{entry}/{name}" for name in OF_A_WORKTREE), *folder.walk(f"{entry}/refs")]
    files = ((name, folder.read(name)) for name in names if not name.endswith((".lock", ".sample")))
    return {name: file for name, file in files if file and not stat.S_ISDIR(file.mode)}


def worktrees(folder: OwnedFolder) -> list[str]:
    return [name for name, status in folder.entries("worktrees").items() if stat.S_ISDIR(status.st_mode)]


def submodules(folder: OwnedFolder) -> list[OwnedFolder]:
    """The git folders that are kept inside this one, at any depth. A submodule's name may have slashes."""
    found, pending = [], ["modules", *(f"{entry}/modules" for entry in worktrees(folder))]
    while pending:
        for name, status in folder.entries(pending.pop()).items():
            if stat.S_ISDIR(status.st_mode) and folder.status(f"{name}/HEAD"):
                found += [folder.at(name), *submodules(folder.at(name))]
            elif stat.S_ISDIR(status.st_mode):
                pending.append(name)
    return found


def is_ref(name: str) -> bool:
    return bool(re.fullmatch(r"(worktrees/[^/]+/)?(HEAD|refs/.+)", name))


def is_sound(name: str, file: File) -> bool:
    """False for a ref, or a list of them, that git can't read, and for a config that was emptied."""
    if stat.S_ISLNK(file.mode):
        return True
    if name in ("config", "packed-refs") and not file.content:
        return False
    if name == "shallow":
        return bool(re.fullmatch(rb"(?:%s\n)*" % _ID, file.content))
    if name == "packed-refs":
        return bool(_PACKED_REFS.fullmatch(file.content))
    return not is_ref(name) or bool(_REF.fullmatch(file.content))


def border(records: Records) -> set[str]:
    """The commits at which the history of a shallow clone ends."""
    return {commit.decode() for commit in re.findall(_ID, records["shallow"].content if "shallow" in records else b"")}


def tips(records: Records) -> dict[str, str]:
    """The object that each ref, detached HEAD and stash names."""
    found = {}
    if packed := records.get("packed-refs"):
        lines = re.findall(rb"(?m)^(%s) (\S+)$" % _ID, packed.content)
        found = {os.fsdecode(name): tip.decode() for tip, name in lines}
    for name, file in records.items():
        if is_ref(name) and (match := _REF.fullmatch(file.content)) and match[1]:
            found[name] = match[1].decode()
    if "refs/stash" in found and (log := records.get("logs/refs/stash")):
        stashes = re.findall(rb"(?m)^%s (%s) " % (_ID, _ID), log.content)
        found |= {f"refs/stash-{number}": tip.decode() for number, tip in enumerate(stashes[::-1]) if number}
    return found
