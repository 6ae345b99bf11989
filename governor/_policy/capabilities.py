"""The capabilities that an image's root has. They count only for the image's own users and files."""

from __future__ import annotations

from collections.abc import Iterable

from governor._text.names import quoted
from governor.errors import SandboxPolicyError

# Each one's place in this list is its number.
_NAMES = (
    *("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP"),
    *("LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW", "IPC_LOCK", "IPC_OWNER"),
    *("SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT", "SYS_ADMIN", "SYS_BOOT", "SYS_NICE"),
    *("SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD", "LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP"),
    *("MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG", "WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF"),
    "CHECKPOINT_RESTORE",
)


def _mask_of(names: Iterable[str]) -> int:
    mask = 0
    for name in names:
        short = name.upper().removeprefix("CAP_")
        if short == "ALL":
            continue
        if short not in _NAMES:
            raise SandboxPolicyError(f"{quoted(name)} is an unknown capability. capabilities(7) lists them.")
        mask |= 1 << _NAMES.index(short)
    return mask


# These are the ones that Docker gives.
USUAL = _mask_of(
    (
        *("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP", "NET_BIND_SERVICE"),
        *("NET_RAW", "SYS_CHROOT", "MKNOD", "AUDIT_WRITE", "SETFCAP"),
    )
)
NET_ADMIN = _mask_of(["NET_ADMIN"])
SYS_RESOURCE = _mask_of(["SYS_RESOURCE"])


def mask_for(added: Iterable[str], dropped: Iterable[str]) -> int:
    """Return the usual capabilities with these changes. Either list may hold `ALL`."""
    added = [name.upper() for name in added]
    dropped = [name.upper() for name in dropped]
    added_mask = _mask_of(added)
    dropped_mask = _mask_of(dropped)
    if "ALL" in added:
        return _mask_of(_NAMES) & ~dropped_mask
    if "ALL" in dropped:
        return added_mask
    return USUAL & ~dropped_mask | added_mask
