"""Copy-on-write sandboxes for tests, and comparing trees."""

import os
import stat

from governor import SANDBOX_WORKSPACE

KINDS = ("overlay", "copy")


def cow_policy(kind, *folders, **fields):
    """Landlock always works on a copy."""
    policy = SANDBOX_WORKSPACE.replace(wall_seconds=90, use_bubblewrap=kind == "overlay", use_landlock=kind == "copy")
    return policy.with_binds(cow=folders).replace(**fields)


def contents(top, leaving_out=(".git",)):
    """Each path's type and mode, with a file's bytes or a link's target."""
    found, pending = {}, [str(top)]
    while pending:
        for entry in os.scandir(pending.pop()):
            if entry.name in leaving_out:
                continue
            mode, detail = entry.stat(follow_symlinks=False).st_mode, None
            if stat.S_ISLNK(mode):
                detail = os.readlink(entry)
            elif stat.S_ISREG(mode):
                with open(entry, "rb") as file:
                    detail = file.read()
            elif stat.S_ISDIR(mode):
                pending.append(entry.path)
            found[os.path.relpath(entry, top)] = (stat.filemode(mode), detail)
    return found


def kinds_of(changes, top):
    return {os.path.relpath(change.path, top): change.kind for change in changes}
