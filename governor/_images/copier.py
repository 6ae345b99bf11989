"""The program that moves a tar archive into or out of a live sandbox on an image.

It enters the sandbox's view and takes the rights of the image's root before it touches a path. So the kernel resolves
each link as it would for a command, and none can lead out. From then on it imports nothing and looks up no user's name,
since either would load code from the sandbox's files.

Its one argument is a `CopyOrder` as JSON. It prints a line of JSON, which describes the path or has an `error`.
For `pack` and `export` the archive follows that line. For `unpack` the archive is its standard input.
"""

from __future__ import annotations

import contextlib
import errno
import importlib
import json
import os
import shutil
import stat
import sys
import tarfile
from typing import Any, Literal, NamedTuple

from governor._images.users import MOST_TABLE_BYTES, user_named
from governor._linux import calls
from governor._linux.namespaces import join
from governor._policy import capabilities
from governor.errors import NoSuchUser

_CHUNK_BYTES = 1 << 20


class CopyOrder(NamedTuple):
    action: Literal["describe", "pack", "export", "unpack"]
    path: str
    namespaces: dict[str, int] = {}  # The program inherits these descriptors.  # noqa: RUF012 - it is never changed
    owner: str | None = None  # The user who gets the unpacked files. Otherwise they keep the archive's ids.
    may_change_kinds: bool = True  # Whether a folder may take a file's place, or a file a folder's.


def main() -> None:
    order = CopyOrder(*json.loads(sys.argv[1]))
    _enter(order.namespaces)
    try:
        if order.action == "unpack":
            os.chdir(order.path)
            _unpack(order)
        _say(_description(order.path))
    except OSError as error:
        _say({"error": error.strerror or str(error), "errno": error.errno, "path": error.filename})
        return
    except (tarfile.TarError, NoSuchUser, EOFError, ValueError, OverflowError) as error:
        _say({"error": str(error), "errno": errno.EINVAL, "path": None})
        return
    if order.action in ("pack", "export"):
        _pack(order.path, is_export=order.action == "export")


def _enter(namespaces: dict[str, int]) -> None:
    for name in ("zlib", "bz2", "lzma"):  # tarfile would import these when it meets them.
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    sys.meta_path.clear()
    vars(tarfile).update(pwd=None, grp=None)
    join(namespaces, ("mnt",))
    if "user" in namespaces:
        calls.setns(namespaces["user"])
    for fd in namespaces.values():
        os.close(fd)
    with contextlib.suppress(PermissionError):  # With only one id, there are no groups to leave.
        os.setgroups([])
    os.setgid(0)
    os.setuid(0)
    calls.keep_capabilities(for_programs=0, for_us=capabilities.USUAL)
    calls.hide_from_peers()
    calls.die_with_parent()
    os.umask(0o022)


def _say(fields: dict[str, Any]) -> None:
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")
    sys.stdout.buffer.flush()


def _description(path: str) -> dict[str, Any]:
    status = os.lstat(path)
    target = os.path.realpath(path) if stat.S_ISLNK(status.st_mode) else ""
    return {"size": status.st_size, "mode": status.st_mode, "mtime": status.st_mtime, "target": target}


def _pack(top: str, is_export: bool) -> None:
    """An export has only what is on the root's own file system, and no entry for the root itself."""
    top_device = os.lstat(top).st_dev
    pending = [(top, "" if is_export else os.path.basename(top.rstrip("/")) or ".")]
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as tar:
        while pending:
            path, name = pending.pop()
            try:
                member = tar.gettarinfo(path, name)
                is_entered = member and member.isdir() and not (is_export and os.lstat(path).st_dev != top_device)
                children = sorted(os.listdir(path), reverse=True) if is_entered else []
                file = open(path, "rb") if member and member.isfile() else None  # noqa: SIM115 - it is closed below
            except FileNotFoundError:  # A command has removed it meanwhile.
                continue
            with file or contextlib.nullcontext():
                if member and name:  # A socket has no entry.
                    member.mtime = int(member.mtime)
                    tar.addfile(member, file)
            vars(tar)["members"].clear()
            pending += [(os.path.join(path, child), os.path.join(name, child)) for child in children]


def _unpack(order: CopyOrder) -> None:
    user = None if order.owner is None else user_named(order.owner, _read_table)
    folders = []
    if not sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        return
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|*") as tar:
        for member in iter(tar.next, None):
            vars(tar)["members"].clear()
            path = _below(member.name)
            if path == "." or member.ischr() or member.isblk():
                continue
            if user:
                member.uid = user.uid
                member.gid = user.gid
            _clear_way(path, member, order.may_change_kinds)
            _make(path, member, tar)
            if member.isdir():
                folders.append((path, member))
            else:
                _set_status(path, member)
    for path, member in reversed(folders):
        _set_status(path, member)


def _below(name: str) -> str:
    path = os.path.normpath(name.lstrip("/"))
    if path.split("/")[0] == "..":
        raise ValueError(f"its entry {name!r:.200} lies outside the folder")
    return path


def _clear_way(path: str, member: tarfile.TarInfo, may_change_kinds: bool) -> None:
    if not os.path.lexists(path):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        return
    is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    if is_folder != member.isdir() and not may_change_kinds:
        kinds = "a folder with a file" if is_folder else "a file with a folder"
        raise ValueError(f"it would overwrite {kinds}, at {path!r:.200}")
    if not is_folder:
        os.unlink(path)
    elif not member.isdir():
        shutil.rmtree(path)


def _make(path: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
    if member.isdir():
        os.makedirs(path, exist_ok=True)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        os.link(_below(member.linkname), path, follow_symlinks=False)
    elif member.isfifo():
        os.mkfifo(path, 0o600)
    else:
        source = tar.extractfile(member)
        assert source
        with open(path, "xb") as file:
            shutil.copyfileobj(source, file, _CHUNK_BYTES)


def _set_status(path: str, member: tarfile.TarInfo) -> None:
    try:
        os.lchown(path, member.uid, member.gid)
    except OSError as error:
        if error.errno != errno.EINVAL:  # The sandbox has no such id, so the file stays root's.
            raise
    if not member.issym():
        os.chmod(path, member.mode)
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _read_table(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(MOST_TABLE_BYTES)
