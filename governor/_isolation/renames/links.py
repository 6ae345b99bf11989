"""Getting `git clone` to copy the objects that it can't link.

A link makes the overlay copy the file up, which can give it a new inode number. git compares the numbers, and takes a
difference for an attack. If the link fails instead, as it does between two disks, git copies its objects.
"""

from __future__ import annotations

import errno
import os

from governor._isolation.renames.entries import HeldEntry, entry_at, spare_name
from governor._isolation.renames.questions import AskedCall
from governor._linux import files


def answer_to_link(call: AskedCall) -> int:
    source_path, target_path = call.source(), call.target()
    # A clone keeps each object's name. When git stores a new object, it links a temporary name to the real one.
    in_objects = source_path.rpartition(b"/objects/")[2]
    if not target_path.endswith(b"/objects/" + in_objects):
        return 0
    if files.read(f"{call.question.pid}/comm") != b"git\n":
        return 0
    with entry_at(source_path) as source, entry_at(target_path) as target:
        if not source.is_on_overlay():
            return 0
        inode = source.status().st_ino
        trial = HeldEntry(target.parent_fd, spare_name())
        os.link(source.name, trial.name, src_dir_fd=source.parent_fd, dst_dir_fd=trial.parent_fd, follow_symlinks=False)
        try:
            return 0 if trial.status().st_ino == inode else errno.EXDEV
        finally:
            os.unlink(trial.name, dir_fd=trial.parent_fd)
