"""The Landlock ABI with which each ability arrived, and what a kernel that is older leaves open or breaks."""

from __future__ import annotations

MOVES = 2  # Linux 5.19
TRUNCATION = 3  # Linux 6.2
DEVICE_CONTROL = 5  # Linux 6.10
SCOPES = 6  # Linux 6.12: signals and abstract Unix sockets
SOCKET_PATHS = 9  # Linux 7.1


def left_open(abi: int) -> list[str]:
    """What an agent can still do outside its view."""
    gaps = [
        "see which paths exist",
        "list processes, and use /dev/shm, System V IPC and its user's terminals",
    ]
    if abi < SCOPES:
        gaps.append("signal its user's other processes")
    if abi < SOCKET_PATHS:
        gaps.append("send datagrams to Unix sockets, such as the journal's")
    return gaps


def broken(abi: int) -> list[str]:
    """What fails inside the view."""
    losses = ["/tmp by that name", "io_uring", "loopback under deny_network"]
    if abi < MOVES:
        losses.append("renaming or linking a file into another folder")
    if abi < TRUNCATION:
        losses.append("truncate(2) by path")
    if abi < SOCKET_PATHS:
        losses.append("Unix sockets other than socketpair")
    return losses
