"""Where the state folder is."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping

from governor._policy.quantities import parse_size
from governor.errors import SandboxPolicyError


def state_dir() -> str:
    """The path of this user's state folder, which may not exist yet."""
    if chosen := os.environ.get("GOVERNOR_STATE_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    if sys.platform == "win32":
        return os.path.expanduser("~/AppData/Local/governor")
    return usual_state_dir(os.geteuid(), os.environ, _is_ours)


def store_dir() -> str:
    """Where this user's snapshots are."""
    chosen = os.environ.get("GOVERNOR_STORE_DIR")
    return os.path.realpath(os.path.expanduser(chosen) if chosen else os.path.join(state_dir(), "store"))


def usual_state_dir(uid: int, variables: Mapping[str, str], is_theirs: Callable[[str], bool]) -> str:
    """Where a process of this user keeps its state, unless GOVERNOR_STATE_DIR says otherwise."""
    if uid == 0:
        return "/var/lib/governor"
    # su and sudo can leave another user's HOME behind.
    home = variables.get("HOME", "")
    if is_theirs(home):
        base = variables.get("XDG_STATE_HOME", "")
        return os.path.join(base if os.path.isabs(base) else os.path.join(home, ".local/state"), "governor")
    home = _home_of(uid)
    return os.path.join(home, ".local/state/governor") if is_theirs(home) else f"/var/tmp/governor-{uid}"


def subfolder(name: str, create: bool = False) -> str:
    """Return the path of a part of the state folder. Raises OSError if it can't be made, or is another user's.

    Even root is refused another user's folder: the files there are marshal data, and name processes to kill and units
    to stop.
    """
    root = state_dir()
    path = os.path.join(root, name)
    if create:
        os.makedirs(root, mode=0o700, exist_ok=True)
    for folder in (root, path):
        if create and folder is path:
            os.makedirs(path, mode=0o700, exist_ok=True)
        if os.path.exists(folder) and not _is_ours(folder):
            raise PermissionError(13, "The state folder is another user's. Set GOVERNOR_STATE_DIR to your own", folder)
    return path


def other_owner() -> int | None:
    """The uid of the state folder's owner, if that is another user."""
    try:
        path = state_dir()
        return None if _is_ours(path) else os.stat(path).st_uid
    except OSError:
        return None


def _home_of(uid: int) -> str:
    if sys.platform == "win32":
        return ""
    import pwd

    try:
        return pwd.getpwuid(uid).pw_dir
    except KeyError:
        return ""


def _is_ours(path: str) -> bool:
    try:
        return sys.platform == "win32" or os.stat(path).st_uid == os.geteuid()
    except OSError:
        return False


def store_bytes() -> int:
    return size_setting("GOVERNOR_STORE_BYTES", "100G")


def base_bytes() -> int:
    return size_setting("GOVERNOR_BASE_BYTES", "20G")


def size_setting(variable: str, default: str) -> int:
    try:
        return parse_size(os.environ.get(variable) or default)
    except SandboxPolicyError as error:
        raise SandboxPolicyError(f"{variable}: {error}") from None
