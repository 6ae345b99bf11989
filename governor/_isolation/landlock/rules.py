"""More rules for the seccomp filter, which refuse the calls that this kernel's Landlock can't judge.

A filter can't tell a socket or a file in the view from one outside, so it refuses both.
"""

from __future__ import annotations

import errno

from governor._isolation import seccomp
from governor._isolation.landlock import abi
from governor._isolation.seccomp import ALLOW, AND, IF_EQUAL, SKIP, Instruction, argument, fail, on
from governor._isolation.syscalls import MACHINES

_AF_UNIX, _AF_NETLINK = 1, 16
_O_ACCMODE, _O_TRUNC = 3, 0o1000
_EVERY_PROCESS = -1
_F_SETOWN, _F_SETOWN_EX = 8, 15
_SIGNALLING_IOCTLS = (0x8901, 0x8902)  # FIOSETOWN and SIOCSPGRP.
_KILLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")  # The target comes first in each.
_FLAGS_AT = {"open": 1, "openat": 2}


def build(machine: str, version: int, deny_network: bool, groups: tuple[str, ...], spared: tuple[int, ...]) -> bytes:
    """The whole filter for this Landlock ABI. No signal can be sent to `spared`, or to every process at once.

    They are targets as `kill` takes them, so a negative one is a process group, and 0 is the sender's own group.
    """
    numbers, denied = MACHINES[machine][0].numbers, fail(errno.EACCES)
    rules: list[Instruction] = []
    # Landlock's own network rules go by port, and cover only some protocols.
    if deny_network:
        local = (_AF_NETLINK, _AF_UNIX) if version >= abi.SOCKET_PATHS else (_AF_NETLINK,)
        rules += on((numbers["socket"],), [argument(0), *on(local, [ALLOW]), denied])
    elif version < abi.SOCKET_PATHS:
        rules += on((numbers["socket"],), [argument(0), *on((_AF_UNIX,), [denied]), ALLOW])

    if version < abi.TRUNCATION:
        rules += on((numbers["truncate"],), [denied])
        # The flags of openat2 are behind a pointer. Programs fall back to openat, as on an older kernel.
        rules += on((numbers["openat2"],), [fail(errno.ENOSYS)])
        # O_TRUNC empties a file even when it is opened for reading, or for neither reading nor writing.
        unchecked = on((_O_TRUNC, _O_TRUNC | _O_ACCMODE), [denied])
        for name in filter(numbers.__contains__, _FLAGS_AT):
            flags = [argument(_FLAGS_AT[name]), (AND, 0, 0, _O_TRUNC | _O_ACCMODE)]
            rules += on((numbers[name],), [*flags, *unchecked, ALLOW])

    if spared:
        rules += _sparing(numbers, version, spared)
    # io_uring makes calls that no filter sees.
    return seccomp.filter_for(machine, tuple(dict.fromkeys((*groups, "io_uring"))), tuple(rules))


def _sparing(numbers: dict[str, int], version: int, targets: tuple[int, ...]) -> list[Instruction]:
    """The end of the filter, for every call that can signal a process."""
    refused = fail(errno.EPERM)
    # A filter can't see which process a pidfd stands for. Programs fall back to kill, as on an older kernel.
    rules = on((numbers["pidfd_send_signal"],), [fail(errno.ENOSYS)])
    # The owner of a descriptor is sent SIGIO. All but F_SETOWN name that owner behind a pointer.
    by_pointer: list[Instruction] = []
    if version < abi.SCOPES:
        rules += on((numbers["ioctl"],), [argument(1), *on(_SIGNALLING_IOCTLS, [refused]), ALLOW])
        by_pointer = on((_F_SETOWN_EX,), [refused])
    # Each of these loads its target and goes on to the list. To F_SETOWN and prlimit, 0 is no process group.
    # prlimit is here since a lowered limit on CPU time has the kernel send SIGKILL.
    unless_zero = on((0,), [ALLOW])
    branches = {
        ("fcntl",): [argument(1), *by_pointer, (IF_EQUAL, 1, 0, _F_SETOWN), ALLOW, argument(2), *unless_zero],
        ("prlimit64",): [argument(0), *unless_zero],
        _KILLS: [argument(0)],
    }
    loading = [ALLOW]
    for names, load in branches.items():
        loading = on((numbers[name] for name in names), [*load, (SKIP, 0, 0, len(loading))]) + loading
    # A condition can skip only 255 instructions, so each target has a refusal of its own.
    listed = [step for target in (_EVERY_PROCESS, *targets) for step in on((target & 0xFFFFFFFF,), [refused])]
    return rules + loading + listed
