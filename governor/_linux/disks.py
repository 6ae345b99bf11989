"""The disks behind folders, as `io.max` names them: `MAJOR:MINOR`."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from governor._linux.files import read
from governor._linux.mountinfo import MountEntry, mounts

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


class Disks(NamedTuple):
    devices: tuple[str, ...] = ()
    # This names a folder with no disk directly behind it, such as one on an overlay or NFS.
    diskless: str | None = None


def disks_behind(written: Iterable[str], others: Iterable[str]) -> Disks:
    """Return the disks behind all the folders and the mounts below them. Only one in `written` can be `diskless`."""
    table, written = mounts(), list(map(os.path.realpath, written))
    tops = {folder: _mount_of(folder, table) for folder in (*written, *map(os.path.realpath, others))}
    below = (one for one in table for folder in tops if one.point.startswith(folder.rstrip("/") + "/"))
    devices = {device for mount in {*filter(None, tops.values()), *below} for device in _disks_of(mount)}
    stored = [(folder, mount) for folder in written if (mount := tops[folder]) and mount.kind not in _IN_MEMORY]
    diskless = next((folder for folder, mount in stored if not _disks_of(mount)), None)
    return Disks(tuple(sorted(devices)), diskless or (None if stored or not written else written[0]))


def _mount_of(folder: str, table: list[MountEntry]) -> MountEntry | None:
    holders = (one for one in reversed(table) if (folder + "/").startswith(one.point.rstrip("/") + "/"))
    return max(holders, key=lambda one: len(one.point), default=None)


def _disks_of(mount: MountEntry) -> list[str]:
    """Return the disks behind a mount. btrfs makes up its device numbers, so there the mount's source is used."""
    if disks := _whole_disks(f"/sys/dev/block/{mount.device}"):
        return disks
    try:
        source = os.stat(mount.source) if mount.source.startswith("/dev/") else None
    except OSError:
        return []
    if not source or not stat.S_ISBLK(source.st_mode):
        return []
    return _whole_disks(f"/sys/dev/block/{os.major(source.st_rdev)}:{os.minor(source.st_rdev)}")


def _whole_disks(folder: str) -> list[str]:
    """Return the whole disk for a block device's folder in /sys, because `io.max` accepts no partition.

    For a device-mapper or RAID device, the disks that it is made of are included.
    """
    folder = os.path.realpath(folder)
    if os.path.exists(folder + "/partition"):
        folder = os.path.dirname(folder)
    if not (number := read(folder + "/dev")):
        return []
    parts = os.listdir(folder + "/slaves") if os.path.isdir(folder + "/slaves") else []
    return [number.decode().strip(), *(disk for part in parts for disk in _whole_disks(f"{folder}/slaves/{part}"))]
