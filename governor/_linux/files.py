"""Small kernel files, read and written without Python's file objects."""

from __future__ import annotations

import os
from collections.abc import Container


def read(path: str, folder_fd: int | None = None) -> bytes | None:
    """The whole file, or None if it is absent, forbidden or gone with its process or cgroup."""
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=folder_fd)
    except OSError:
        return None
    try:
        data = chunk = os.read(fd, 4096)
        # The kernel returns a list a page at a time, and stops short where the next entry wouldn't fit. So a read of
        # less than a full page need not be the last.
        while len(chunk) > 2048:
            chunk = os.read(fd, 65536)
            data += chunk
    except OSError:
        return None
    finally:
        os.close(fd)
    return data


def write(path: str, data: bytes, folder_fd: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=folder_fd)
    try:
        os.write(fd, data)
    finally:
        os.close(fd)


def entries_of(folder: str) -> list[os.DirEntry[str]]:
    """List a folder. The list is empty if the folder is absent or forbidden."""
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def close_all_above(highest: int, keep: Container[int] = ()) -> None:
    for fd in map(int, os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd")):
        if fd > highest and fd not in keep:
            # Unlike close, closerange doesn't fail on the listing's own descriptor, which is closed by now.
            os.closerange(fd, fd + 1)


def field(data: bytes | None, key: bytes) -> int | None:
    """The number after `key` at the start of a line. The key includes its separator."""
    if data is None:
        return None
    _, found, rest = (b"\n" + data).partition(b"\n" + key)
    return int(rest.split(None, 1)[0]) if found else None


def open_fds() -> set[int]:
    """Return this process's open descriptors. Each is checked again, to leave out the one that the listing used."""
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}
