"""The extended attributes that go with a file when it is copied. A file is given as a descriptor or as a path."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping

CAPABILITIES = "security.capability"
_OTHER_KEPT = ("system.posix_acl_access", "system.posix_acl_default", CAPABILITIES)


def is_kept(name: str) -> bool:
    """The overlay's own attributes describe one layer, and security labels are for the host to give."""
    if name.startswith("user."):
        return not name.startswith("user.overlay.")
    return name in _OTHER_KEPT


def names(file: int | str) -> list[str]:
    if sys.platform == "linux":
        try:
            return list(filter(is_kept, os.listxattr(file)))
        except OSError:
            pass
    return []


def read(file: int | str) -> dict[str, bytes]:
    values: dict[str, bytes] = {}
    if sys.platform == "linux":
        for name in names(file):
            with contextlib.suppress(OSError):
                values[name] = os.getxattr(file, name)
    return values


def write(file: int | str, values: Mapping[str, bytes]) -> None:
    """What the host doesn't allow is left out.

    Call it after chown, which clears capabilities, and before chmod, which may take away the right to write.
    """
    if sys.platform == "linux":
        # An ACL sets the mode as well, so the user's attributes go first.
        for name in sorted(filter(is_kept, values), reverse=True):
            with contextlib.suppress(OSError):
                os.setxattr(file, name, values[name])


def replace(file: int | str, values: Mapping[str, bytes]) -> None:
    """As `write`, and remove the others that it has."""
    if sys.platform == "linux":
        for name in set(names(file)).difference(values):
            with contextlib.suppress(OSError):
                os.removexattr(file, name)
    write(file, values)
