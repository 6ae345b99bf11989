"""Following symlinks on the host, where an agent may have made those that lie in a writable bind."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable

from governor._policy.binds import holds

_MOST_LINKS = 40


def link_out_of(writable_binds: Iterable[str], path: str) -> str | None:
    """The symlink in a writable bind by which this absolute path leads out of that bind, if there is one.

    The path need not exist. A loop of symlinks raises OSError.
    """
    links, real = trace(path)
    if not links:
        return None
    left = [bind for bind in map(os.path.realpath, writable_binds) if not holds(bind, real)]
    return next((link for link in links for bind in left if holds(bind, link)), None)


def is_installed_python(path: str) -> bool:
    """Whether this real path is an interpreter with its standard library beside it, as a venv's `python` leads to."""
    folder, name = os.path.split(path)
    if not (name.startswith(("python", "pypy")) and os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    libraries = [f"{os.path.dirname(folder)}/{library}" for library in ("lib", "lib64")]
    return any(
        entry.startswith(("python", "pypy")) and os.path.isfile(f"{library}/{entry}/os.py")
        for library in filter(os.path.isdir, libraries)
        for entry in os.listdir(library)
    )


def trace(path: str, read_link: Callable[[str], str] = os.readlink) -> tuple[dict[str, str], str]:
    """Each symlink on the way to an absolute path, with its target, and where they lead."""
    links: dict[str, str] = {}
    real, pending, followed = "", path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            try:
                target = links[f"{real}/{part}"] = read_link(f"{real}/{part}")
            except OSError:
                real = f"{real}/{part}"
                continue
            if (followed := followed + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            real = "" if target.startswith("/") else real
            pending += target.split("/")[::-1]
    return links, real or "/"
