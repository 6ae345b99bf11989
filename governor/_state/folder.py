"""Where the state folder is."""

from __future__ import annotations

import os
import sys


def state_dir() -> str:
    """The path of this user's state folder, which may not exist yet."""
    if chosen := os.environ.get("GOVERNOR_STATE_DIR"):
        return os.path.abspath(chosen)
    if sys.platform == "win32":
        return os.path.expanduser("~/AppData/Local/governor")
    uid = os.geteuid()
    if uid == 0:
        return "/var/lib/governor"
    # su and sudo can leave another user's HOME behind.
    home = os.environ.get("HOME", "")
    if _is_ours(home):
        base = os.environ.get("XDG_STATE_HOME", "")
        return os.path.join(base if os.path.isabs(base) else os.path.join(home, ".local/state"), "governor")
    import pwd

    try:
        home = pwd.getpwuid(uid).pw_dir
    except KeyError:
        home = ""
    return os.path.join(home, ".local/state/governor") if _is_ours(home) else f"/var/tmp/governor-{uid}"


def subfolder(name: str, create: bool = False) -> str:
    """A part of the state folder. Raises OSError if it can't be made, or is another user's."""
    root = state_dir()
    path = os.path.join(root, name)
    if create:
        os.makedirs(root, mode=0o700, exist_ok=True)
    for folder in (root, path):
        if create and folder is path:
            os.makedirs(path, mode=0o700, exist_ok=True)
        # Root may look into a user's folder, but what it wrote there would lock that user out.
        if os.path.exists(folder) and not _is_ours(folder) and (create or not _is_root()):
            raise PermissionError(13, "The state folder is another user's. Set GOVERNOR_STATE_DIR to your own", folder)
    return path


def _is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def _is_ours(path: str) -> bool:
    try:
        return sys.platform == "win32" or os.stat(path).st_uid == os.geteuid()
    except OSError:
        return False
