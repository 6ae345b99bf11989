"""Holding another process's namespaces by descriptor, and joining them. They last as long as the descriptors do."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Mapping

from governor._linux import calls

Namespaces = Mapping[str, int]  # This has a descriptor for each kind of namespace.

_KINDS = ("mnt", "net", "ipc", "uts")
_NS_GET_USERNS = 0xB701


def open_namespaces(pid: int, fds: dict[str, int]) -> None:
    """Add to `fds` those of the process's namespaces that differ from ours. `owner` is their user namespace."""
    for kind in _KINDS:
        fds[kind] = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
    fds["owner"] = fcntl.ioctl(fds["mnt"], _NS_GET_USERNS)
    for kind in (*_KINDS, "owner"):
        if os.path.samestat(os.fstat(fds[kind]), os.stat(f"/proc/self/ns/{'user' if kind == 'owner' else kind}")):
            os.close(fds.pop(kind))


def open_nested_user_namespace(pid: int, fds: dict[str, int]) -> None:
    """Add the process's user namespace to `fds` as `user`, if bwrap has moved it on to a second, nested one.

    Only in the first, `owner`, can a process mount or listen on a low port.
    """
    if "owner" in fds and not os.path.samestat(os.fstat(fds["owner"]), os.stat(f"/proc/{pid}/ns/user")):
        fds["user"] = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)


def join(fds: Namespaces, kinds: tuple[str, ...] = _KINDS) -> None:
    """Enter the namespaces, with every capability over them. The caller must have one thread.

    After joining a mount namespace it can import nothing, since Python's own files are out of view.
    """
    for kind in ("owner", *kinds):
        if kind in fds:
            calls.setns(fds[kind])
