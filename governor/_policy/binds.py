"""Which folder holds which, the check for the home folder, and paths that remember where they came from."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from governor._text.names import printable
from governor.errors import SandboxPolicyError

_FIRST_PERSONS_UID = 1000  # The accounts of services have homes such as /usr/sbin.


def holds(folder: str, path: str) -> bool:
    """Whether the path is that folder or lies below it, going by their names alone."""
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def home_within(path: str) -> str | None:
    """The caller's home folder that this path is or holds, under whatever name."""
    for home in _homes():
        if holds(path, home) or holds(os.path.realpath(path), os.path.realpath(home)):
            return home
        if any(_is_same(path, folder) for folder in _up_from(os.path.realpath(home))):
            return home  # It is another mount of the same folder.
    return None


def folder_to_bind(path: str) -> str:
    """What to bind so that a folder or a program is in view. A Python also needs the `lib` beside its `bin`."""
    if os.path.isdir(path):
        return path
    prefix = os.path.dirname(folder := os.path.dirname(path))
    is_installation = os.path.isfile(f"{prefix}/lib/{os.path.basename(os.path.realpath(path))}/os.py")
    return prefix if is_installation and not home_within(prefix) else folder


def refuse_home(name: str, path: str, way_round: str) -> None:
    if home := home_within(path):
        raise SandboxPolicyError(
            f"{name}: {printable(path)} is or holds the home folder {printable(home)}, with its keys and all else "
            f"in it. Bind a project's folder instead, or add {way_round} if you mean it."
        )


def _homes() -> list[str]:
    """HOME may have been changed, as by sudo, so the accounts' own entries count too."""
    homes = [os.path.expanduser("~")]
    if sys.platform != "win32":
        import pwd

        before_sudo = os.environ.get("SUDO_UID", "")
        for uid in (os.getuid(), *([int(before_sudo)] if before_sudo.isdecimal() else [])):
            try:
                homes += [pwd.getpwuid(uid).pw_dir] if uid == 0 or uid >= _FIRST_PERSONS_UID else []
            except KeyError:
                continue
    return [os.path.normpath(home) for home in homes if os.path.isabs(home)]


def _is_same(path: str, other: str) -> bool:
    try:
        return os.path.samefile(path, other)
    except OSError:
        return False


def _up_from(folder: str) -> list[str]:
    parent = os.path.dirname(folder)
    return [folder] if parent == folder else [folder, *_up_from(parent)]


class ProfilePattern(str):
    """A `hide` pattern from a config file. A profile serves many projects, so it may lie outside a run's binds."""


SYSTEM_BINDS = ("/usr", "/lib", "/lib64", "/etc/resolv.conf")  # The isolating profiles have them. An image has its own.


class ImportPath(str):
    """A read-only bind that only a `.pth` file asked for. `sites` are the real paths of that file's folder.

    The policy drops it once a writable bind holds the folder, since an agent may then have written the file,
    or holds the path itself, which must stay writable. So `with_python` and the binds may come in any order.
    """

    sites: tuple[str, ...] = ()

    def gives_way_to(self, writable: tuple[str, ...]) -> bool:
        places = (os.path.realpath(self), *self.sites)
        return any(holds(folder, place) for folder in map(os.path.realpath, writable) for place in places)


def moved(path: str, folders: Mapping[str, str]) -> str:
    """Where the path is once each of these folders is at its new place. The nearest one above it decides."""
    old = max((folder for folder in folders if holds(folder, path)), key=len, default=None)
    return path if old is None else folders[old] + path[len(old) :]
