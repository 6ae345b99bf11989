"""Reading a git folder's refs from its files, since git can't be run on a folder that an agent has written."""

from __future__ import annotations

import os
import re

from governor._files.trees import joined
from governor._store.merged import Overlaid

_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_MOST_REF_BYTES = 4096


def refs_in(files: Overlaid, git_folder: str, own_folder: str) -> dict[str, str]:
    """The object of each ref, by name. HEAD, which is in `own_folder`, may be `ref: NAME` instead."""
    refs = packed_refs_in(files, git_folder)
    for path in files.files_below(joined(git_folder, "refs")):
        if not path.endswith(".lock") and (
            tip := re.fullmatch(rb"(%s)\s*" % _ID, files.read(path, _MOST_REF_BYTES) or b"")
        ):
            refs[path.removeprefix(git_folder + "/") if git_folder else path] = tip[1].decode()
    head = re.fullmatch(rb"(%s|ref: refs/\S+)\s*" % _ID, files.read(joined(own_folder, "HEAD"), _MOST_REF_BYTES) or b"")
    return refs | ({"HEAD": os.fsdecode(head[1])} if head else {})


def packed_refs_in(files: Overlaid, git_folder: str) -> dict[str, str]:
    packed = files.read(joined(git_folder, "packed-refs")) or b""
    return {os.fsdecode(name): tip.decode() for tip, name in re.findall(rb"(?m)^(%s) (refs/\S+)$" % _ID, packed)}
