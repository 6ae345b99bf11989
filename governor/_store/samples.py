"""Noticing that a store was copied without something that its layers need.

A layer marks a replaced folder by an extended attribute, and a deleted file by a device. `rsync -a` and `tar` drop
attributes, and only root's rsync copies devices, so in such a copy deleted files would come back without a word. The
store therefore keeps a sample of each at its top, where one look shows whether the copy has kept them.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys

from governor._text.names import printable
from governor.errors import SandboxNotAvailable

_ATTRIBUTE = "user.governor.sample"
_HAS_ATTRIBUTES = "has-attributes"  # A file with that attribute.
_HAS_DEVICES = "has-devices"  # A plain file, which says that the store has the next one.
_DEVICE = "device"
NAMES = (_HAS_ATTRIBUTES, _HAS_DEVICES, _DEVICE)


def add_attribute(store_path: str, draft: str) -> None:
    """It adds none on a file system that has no attributes. `draft` is a free path in the store."""
    sample = f"{store_path}/{_HAS_ATTRIBUTES}"
    if sys.platform == "linux" and not os.path.exists(sample):
        with contextlib.suppress(OSError):
            _make_empty(draft)
            try:
                os.setxattr(draft, _ATTRIBUTE, b"y")
                os.link(draft, sample)
            finally:
                os.unlink(draft)


def has_device(store_path: str) -> bool:
    return os.path.exists(f"{store_path}/{_HAS_DEVICES}")


def add_device(store_path: str) -> None:
    """For a store in which a layer has a whiteout. Any other store can be copied without devices."""
    with contextlib.suppress(FileExistsError):
        os.mknod(f"{store_path}/{_DEVICE}", stat.S_IFCHR | 0o600, 0)
    _make_empty(f"{store_path}/{_HAS_DEVICES}")


def check(store_path: str) -> None:
    if _has_lost_attribute(f"{store_path}/{_HAS_ATTRIBUTES}"):
        lost = "extended attributes"
    elif has_device(store_path) and not os.path.exists(f"{store_path}/{_DEVICE}"):
        lost = "device files"
    else:
        return
    raise SandboxNotAvailable(
        f"The store {printable(store_path)} was copied without its {lost}, which mark what has been deleted in its "
        "snapshots and images. Copy it again with `cp -a`, with `tar --xattrs` at both ends or with `sudo rsync -aHX`. "
        "To start afresh instead, set GOVERNOR_STORE_DIR to a new folder."
    )


def _has_lost_attribute(sample: str) -> bool:
    if sys.platform == "linux":
        try:
            os.getxattr(sample, _ATTRIBUTE)
        except OSError as error:
            return error.errno in (errno.ENODATA, errno.EOPNOTSUPP)
    return False


def _make_empty(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
