"""The disks behind folders, as `io.max` names them: `MAJOR:MINOR`."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from governor._kernel.files import read
from governor._kernel.mountinfo import MountEntry, mounts

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


class Disks(NamedTuple):
    devices: tuple[str, ...] = ()
    diskless: str | None = None  # A folder that gets its storage from elsewhere, as an overlay or NFS does.


def disks_behind(written: Iterable[str], others: Iterable[str]) -> Disks:
    """Those of all the folders, and of the mounts below them. Only a folder in `written` can be `diskless`."""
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
    """btrfs gives its files a device number of its own making, so there only the mount's source tells."""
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
    """`io.max` takes no partition. A device-mapper or RAID device comes with the disks that it is made of."""
    folder = os.path.realpath(folder)
    if os.path.exists(folder + "/partition"):
        folder = os.path.dirname(folder)
    if not (number := read(folder + "/dev")):
        return []
    parts = os.listdir(folder + "/slaves") if os.path.isdir(folder + "/slaves") else []
    return [number.decode().strip(), *(disk for part in parts for disk in _whole_disks(f"{folder}/slaves/{part}"))]
