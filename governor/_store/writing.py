"""Writing a sandbox's changes to the host's folder, so that each file is whole at every moment."""

from __future__ import annotations

import contextlib
import errno
import os

from governor._files.trees import Entry, Tree, give_owner
from governor._store.comparison import Step, mode_of
from governor._store.copying import copy_content, make_like
from governor.errors import ApplyConflict

_DRAFT = ".governor-apply"  # Always the same, so that a second try clears away what a first one has left.


def write_steps(host: Tree, steps: list[Step]) -> None:
    """`steps` are in the order of their paths."""
    for step in reversed(steps):
        if step.on_host and (not step.node or step.node.is_folder != step.on_host.is_folder):
            _delete(host, step, step.on_host)
    for step in steps:
        if not (step.node and step.node.tree and (entry := step.node.entry)):
            continue
        was = step.on_host if step.on_host and step.on_host.is_folder == entry.is_folder else None
        if was:
            entry = entry._replace(uid=was.uid, gid=was.gid)
        if entry.is_folder:
            host.make_folder(step.path)
            host.set_folder(step.path, entry, with_time=False)
        else:
            put_file(step.node.tree, step.path, entry, host, was)


def put_file(source: Tree, path: str, entry: Entry, host: Tree, was: Entry | None) -> None:
    """Its time is now, or `make` would take what was built from the old file for up to date."""
    fd, name = host.place(path, to_write=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_DRAFT, dir_fd=fd)
    try:
        if not (entry.is_file and _draft_unseen(source, path, entry, fd)):
            make_like(source, path, entry, fd, _DRAFT)
            os.utime(_DRAFT, dir_fd=fd, follow_symlinks=False)
        _check_unchanged(host, path, was)
        os.rename(_DRAFT, name, src_dir_fd=fd, dst_dir_fd=fd)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(_DRAFT, dir_fd=fd)
        raise


def _draft_unseen(source: Tree, path: str, entry: Entry, folder_fd: int) -> bool:
    """The draft gets its name only when it is whole. False on a file system that can't do that, such as NFS."""
    try:
        fd = os.open(".", getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o600, dir_fd=folder_fd)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return False
    try:
        with source.open(path) as file:
            copy_content(file, fd)
        give_owner(f"/proc/self/fd/{fd}", entry)
        os.fchmod(fd, mode_of(entry))
        os.link(f"/proc/self/fd/{fd}", _DRAFT, dst_dir_fd=folder_fd)
    finally:
        os.close(fd)
    return True


def _delete(host: Tree, step: Step, was: Entry) -> None:
    if not was.is_folder:
        _check_unchanged(host, step.path, was)
    try:
        host.remove_one(step.path, was.is_folder)
    except OSError as error:
        if step.node or error.errno not in (errno.ENOTEMPTY, errno.EBUSY):
            raise


def _check_unchanged(host: Tree, path: str, was: Entry | None) -> None:
    """The user may have saved the file since the conflicts were looked for. Our own links and chmods move its ctime."""
    now = host.entry(path)
    if (now and now.stamp[:3]) != (was and was.stamp[:3]):
        raise ApplyConflict([f"{host.root}/{path}"], was_under_way=True)
