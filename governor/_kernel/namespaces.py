"""Joining the namespaces of another process, and giving up the rights that come with that."""

from __future__ import annotations

import fcntl
import os

from governor._kernel import calls

ALL_KINDS = ("mnt", "pid", "net", "ipc", "uts")
_NS_GET_USERNS = 0xB701


def join(pid: int, kinds: tuple[str, ...] = ALL_KINDS, stays_owner: bool = False) -> None:
    """Enter those of a process's namespaces that differ from ours. The caller must have one thread.

    Only the caller's children are born into the PID namespace. After joining a mount namespace it can import nothing.
    With `stays_owner` it keeps its rights over them, such as to listen on a low port, which the process itself lacks.
    """
    fds = {kind: os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in dict.fromkeys((*kinds, "mnt", "user"))}
    try:
        # bwrap makes the other namespaces in one user namespace, and may then move on to a second, nested one.
        fds["owner"] = fcntl.ioctl(fds["mnt"], _NS_GET_USERNS)
        order = [kind for kind in kinds if not _is_ours(fds[kind], kind)]
        if not _is_ours(fds["owner"], "user"):
            order.insert(0, "owner")
        if not stays_owner and not os.path.sameopenfile(fds["user"], fds["owner"]):
            order.append("user")
        for kind in order:
            calls.setns(fds[kind])
    finally:
        for fd in fds.values():
            os.close(fd)


def _is_ours(fd: int, kind: str) -> bool:
    return os.path.samestat(os.fstat(fd), os.stat(f"/proc/self/ns/{kind}"))
