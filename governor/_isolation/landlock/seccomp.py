"""A seccomp filter that refuses the calls which this kernel's Landlock can't judge.

A filter sees a call's number and its arguments, but not what they point at. So it can't tell a socket or a file in the
view from one outside, and refuses both.
"""

from __future__ import annotations

import errno
import sys
from typing import NamedTuple

from governor._isolation.landlock import abi

Instruction = tuple[int, int, int, int]  # code, how many to skip if true, how many if false, operand

# Both are little-endian, so the low half of an argument comes first. The kernel ignores the high half of an int.
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_SKIP = 0x05
_ALLOW: Instruction = (_RETURN, 0, 0, 0x7FFF0000)
_FAIL_WITH = 0x00050000
_FIRST_X32_CALL = 0x40000000
_PIDFD_SEND_SIGNAL, _IO_URING_SETUP, _OPENAT2 = 424, 425, 437
_AF_UNIX, _AF_NETLINK = 1, 16
_O_ACCMODE, _O_TRUNC = 3, 0o1000
_EVERY_PROCESS = -1
_F_SETOWN, _F_SETOWN_EX = 8, 15
_SIGNALLING_IOCTLS = (0x8901, 0x8902, 0x5412)  # FIOSETOWN, SIOCSPGRP, and TIOCSTI, which can type a Ctrl-C.


class Machine(NamedTuple):
    """One architecture's numbers for the calls that the filter looks at."""

    audit: int
    seccomp: int
    socket: int
    truncate: int
    fcntl: int
    ioctl: int
    opens: dict[int, int]  # Each call's number, and which of its arguments holds the flags.
    kills: tuple[int, ...]  # kill, tkill, tgkill, rt_sigqueueinfo and rt_tgsigqueueinfo. The target comes first.
    prlimit: int
    keyrings: tuple[int, ...]  # add_key, request_key and keyctl.


MACHINES = {
    "x86_64": Machine(
        0xC000003E,
        seccomp=317,
        socket=41,
        truncate=76,
        fcntl=72,
        ioctl=16,
        opens={2: 1, 257: 2},
        kills=(62, 200, 234, 129, 297),
        prlimit=302,
        keyrings=(248, 249, 250),
    ),
    "aarch64": Machine(
        0xC00000B7,
        seccomp=277,
        socket=198,
        truncate=45,
        fcntl=25,
        ioctl=29,
        opens={56: 2},
        kills=(129, 130, 131, 138, 240),
        prlimit=261,
        keyrings=(217, 218, 219),
    ),
}


def build(machine: Machine, version: int, deny_network: bool, spared_pids: tuple[int, ...]) -> bytes:
    """The filter for this Landlock ABI. No signal can be sent to `spared_pids`, or to every process at once.

    They are targets as `kill` takes them, so a negative one is a process group, and 0 is the sender's own group.
    """
    missing, denied = _fail(errno.ENOSYS), _fail(errno.EACCES)
    # A 32-bit program has other numbers for the same calls, and io_uring makes calls that no filter sees.
    program = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, machine.audit), missing]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), missing]
    program += _on((_IO_URING_SETUP,), [missing])
    # The user's keyrings hold secrets, such as Kerberos tickets, that no rule on files covers.
    program += _on(machine.keyrings, [missing])

    # Landlock's own network rules go by port, and cover only some protocols.
    if deny_network:
        local = (_AF_NETLINK, _AF_UNIX) if version >= abi.SOCKET_PATHS else (_AF_NETLINK,)
        program += _on((machine.socket,), [_argument(0), *_on(local, [_ALLOW]), denied])
    elif version < abi.SOCKET_PATHS:
        program += _on((machine.socket,), [_argument(0), *_on((_AF_UNIX,), [denied]), _ALLOW])

    if version < abi.TRUNCATION:
        program += _on((machine.truncate,), [denied])
        # The flags of openat2 are behind a pointer. Programs fall back to openat, as on an older kernel.
        program += _on((_OPENAT2,), [missing])
        # O_TRUNC empties a file even when it is opened for reading, or for neither reading nor writing.
        unchecked = _on((_O_TRUNC, _O_TRUNC | _O_ACCMODE), [denied])
        for call, flags_at in machine.opens.items():
            program += _on((call,), [_argument(flags_at), (_AND, 0, 0, _O_TRUNC | _O_ACCMODE), *unchecked, _ALLOW])

    if spared_pids:
        program += _sparing(machine, version, spared_pids)
    return b"".join(map(_packed, [*program, _ALLOW]))


def _sparing(machine: Machine, version: int, targets: tuple[int, ...]) -> list[Instruction]:
    """The end of the filter, for every call that can signal a process."""
    refused = _fail(errno.EPERM)
    # A filter can't see which process a pidfd stands for. Programs fall back to kill, as on an older kernel.
    program = _on((_PIDFD_SEND_SIGNAL,), [_fail(errno.ENOSYS)])
    # The owner of a descriptor is sent SIGIO. All but F_SETOWN name that owner behind a pointer.
    by_pointer: list[Instruction] = []
    if version < abi.SCOPES:
        program += _on((machine.ioctl,), [_argument(1), *_on(_SIGNALLING_IOCTLS, [refused]), _ALLOW])
        by_pointer = _on((_F_SETOWN_EX,), [refused])
    # Each of these loads its target and goes on to the list. To F_SETOWN and prlimit, 0 is no process group.
    # prlimit is here since a lowered limit on CPU time has the kernel send SIGKILL.
    unless_zero = _on((0,), [_ALLOW])
    branches = [
        (
            (machine.fcntl,),
            [_argument(1), *by_pointer, (_IF_EQUAL, 1, 0, _F_SETOWN), _ALLOW, _argument(2), *unless_zero],
        ),
        ((machine.prlimit,), [_argument(0), *unless_zero]),
        (machine.kills, [_argument(0)]),
    ]
    loading = [_ALLOW]
    for numbers, load in branches:
        loading = _on(numbers, [*load, (_SKIP, 0, 0, len(loading))]) + loading
    # A condition can skip only 255 instructions, so each target has a refusal of its own.
    listed = [step for target in (_EVERY_PROCESS, *targets) for step in _on((target & 0xFFFFFFFF,), [refused])]
    return program + loading + listed


def _on(values: tuple[int, ...], then: list[Instruction]) -> list[Instruction]:
    """Go into `then` if what was loaded is one of the values, and otherwise past it."""
    last = len(values) - 1
    return [(_IF_EQUAL, last - at, len(then) if at == last else 0, value) for at, value in enumerate(values)] + then


def _argument(index: int) -> Instruction:
    return _LOAD, 0, 0, _ARGUMENTS_AT + 8 * index


def _fail(number: int) -> Instruction:
    return _RETURN, 0, 0, _FAIL_WITH | number


def _packed(instruction: Instruction) -> bytes:
    code, if_true, if_false, operand = instruction
    return code.to_bytes(2, sys.byteorder) + bytes((if_true, if_false)) + operand.to_bytes(4, sys.byteorder)
