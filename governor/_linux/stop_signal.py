"""Telling systemd's SIGTERM, which says that our unit is being stopped, from one that an agent sent to its parent.

Only the sender tells them apart, and a handler in Python never learns that. So the signal is blocked, and read from a
descriptor. A child would inherit the block, so it is in force only while a keeper starts no program.
"""

from __future__ import annotations

import os
import signal
import sys

from governor._linux import calls, procfs
from governor._linux.files import read

_CGROUPS = "/sys/fs/cgroup"
_SIGINFO_BYTES = 128
_SENDER = slice(12, 16)


class StopSignal:
    def __init__(self) -> None:
        self.unit_path = _own_unit_path()  # This is the path as /proc/PID/cgroup spells it.
        self.fd = calls.signal_fd(signal.SIGTERM) if self.unit_path else None

    def listen(self, is_on: bool) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK if is_on else signal.SIG_UNBLOCK, [signal.SIGTERM])

    def has_come(self) -> bool:
        """Whether systemd has sent a SIGTERM since the last call."""
        try:
            info = b"" if self.fd is None else os.read(self.fd, _SIGINFO_BYTES)
        except BlockingIOError:
            return False
        return bool(info) and procfs.name(int.from_bytes(info[_SENDER], sys.byteorder)) == b"systemd"


def is_manager_busy(cgroup: str) -> bool:
    """Whether the systemd that manages this cgroup is awake, as it is while it signals a unit's processes."""
    above, is_users, below = cgroup.removeprefix(_CGROUPS).partition("/user@")
    own_scope = f"{_CGROUPS}{above}/user@{below.partition('/')[0]}/init.scope"
    pids = read(own_scope + "/cgroup.procs") if is_users else b"1"
    states = (read(f"/proc/{int(pid)}/stat") or b"" for pid in (pids or b"").split())
    return any(b"(systemd) R " in state or b"(systemd) D " in state for state in states)


def _own_unit_path() -> str:
    """The innermost unit that this process is in, or "" if it is in none."""
    for line in os.fsdecode(read("/proc/self/cgroup") or b"").splitlines():
        if line.startswith("0::") or ":name=systemd:" in line:
            path = line.split(":", 2)[2]
            while path and not path.endswith((".service", ".scope")):
                path = path.rpartition("/")[0]
            if path:
                return path
    return ""
