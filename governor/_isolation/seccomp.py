"""The seccomp filter that both kinds of isolation put on their commands, and the pieces that filters are built from.

A filter sees a call's number and its arguments, but not what they point at.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import stat
import struct
from collections.abc import Iterable

from governor._isolation.syscalls import MACHINES, Architecture
from governor._linux import calls
from governor._protocol.specs import BoxSpec
from governor.errors import SandboxNotAvailable

Instruction = tuple[int, int, int, int]  # A code, how many to skip if true, how many if false, and an operand.

LOAD, AND, IF_EQUAL, _IF_AT_LEAST, RETURN, SKIP = 0x20, 0x54, 0x15, 0x35, 0x06, 0x05
ALLOW: Instruction = (RETURN, 0, 0, 0x7FFF0000)
LOAD_NUMBER: Instruction = (LOAD, 0, 0, 0)
LOAD_ARCHITECTURE: Instruction = (LOAD, 0, 0, 4)
_FIRST_X32_CALL = 0x40000000
_CLONE_NEWUSER = 0x10000000
_TYPING_IOCTLS = (0x5412, 0x541C)  # TIOCSTI and TIOCLINUX, which put input into a terminal.
_SET_MODE_FILTER = 1
_SPEC_ALLOW = 4  # Without this flag, a kernel before 5.16 slows every filtered process with mitigations of speculation.
_NEW_LISTENER = 8
_WAIT_KILLABLE = 32  # Since Linux 5.19: once a listener has taken a question, only a fatal signal ends the wait.
# These fail as on a kernel that was built without them, which programs know how to fall back from.
_MISSING = {
    "keyring": ("add_key", "request_key", "keyctl"),
    "bpf": ("bpf",),
    "userfaultfd": ("userfaultfd",),
    "io_uring": ("io_uring_setup", "io_uring_enter", "io_uring_register"),
    "perf": ("perf_event_open",),
    "user_namespaces": ("clone3",),  # Its flags are behind a pointer.
}
_OWN_GROUP = "own_group"  # Governor adds this one for a command in its caller's process group: it refuses `kill 0`.
_TRACING = ("ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd")
_NEED_IDS = (
    *("chown", "fchown", "lchown", "fchownat", "setgroups", "capset"),
    *("setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid", "setfsuid", "setfsgid"),
)


def groups_for(spec: BoxSpec) -> tuple[str, ...]:
    shares_group = not (spec.is_lasting or spec.policy.new_session)
    return (*spec.policy.deny_syscalls, *[_OWN_GROUP] * shares_group)


@functools.lru_cache(maxsize=16)
def filter_for(machine: str, groups: tuple[str, ...], then: tuple[Instruction, ...] | None = None) -> bytes:
    """A filter that denies these groups of `deny_syscalls`.

    `then` has more rules, which start with the call's number loaded. They know only the machine's own numbers, so
    with them no 32-bit program can run.
    """
    native, narrow = MACHINES[machine]
    program = [LOAD_ARCHITECTURE]
    if then is None:
        program += on((narrow.audit,), [LOAD_NUMBER, *_denying(narrow, groups), ALLOW])
    program += [(IF_EQUAL, 1, 0, native.audit), fail(errno.ENOSYS)]
    program += [LOAD_NUMBER, (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), fail(errno.ENOSYS)]
    return packed([*program, *_denying(native, groups), *(then or ()), ALLOW])


def filter_for_one_id(machine: str) -> bytes:
    """Where an image has only root, the calls that would need another id or a device succeed, and do nothing."""
    native, succeed = MACHINES[machine][0], [fail(0)]
    program = [LOAD_NUMBER, *on((native.numbers[name] for name in _NEED_IDS if name in native.numbers), succeed)]
    for name, mode_at in (("mknod", 1), ("mknodat", 2)):
        is_device = [argument(mode_at), (AND, 0, 0, 0o170000), *on((stat.S_IFCHR, stat.S_IFBLK), succeed), ALLOW]
        program += on([native.numbers[name]] if name in native.numbers else [], is_device)
    return packed([LOAD_ARCHITECTURE, *on((native.audit,), program), ALLOW])


def install(program: bytes, with_listener: bool = False) -> int:
    """For this process and all that it starts. Returns the listener's descriptor, if one is asked for."""
    header = struct.pack("HP", len(program) // 8, ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value)
    number = MACHINES[os.uname().machine][0].numbers["seccomp"]
    if with_listener:
        with contextlib.suppress(OSError):
            return calls.syscall(number, _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER | _WAIT_KILLABLE, header)
        return calls.syscall(number, _SET_MODE_FILTER, _SPEC_ALLOW | _NEW_LISTENER, header)
    try:
        return calls.syscall(number, _SET_MODE_FILTER, _SPEC_ALLOW, header)
    except OSError as error:
        raise SandboxNotAvailable(f"the kernel refused a seccomp filter: {error.strerror}") from None


def on(values: Iterable[int], then: list[Instruction]) -> list[Instruction]:
    """Go into `then` if what was loaded is one of the values, and otherwise past it."""
    listed = list(values)
    last = len(listed) - 1
    tests = [(IF_EQUAL, last - at, len(then) if at == last else 0, value) for at, value in enumerate(listed)]
    return tests + then if tests else []


def argument(index: int) -> Instruction:
    """Load its low half, which comes first on these machines. The kernel ignores the high half of an int."""
    return LOAD, 0, 0, 16 + 8 * index


def fail(number: int) -> Instruction:
    return RETURN, 0, 0, 0x00050000 | number


def packed(program: list[Instruction]) -> bytes:
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _denying(architecture: Architecture, groups: tuple[str, ...]) -> list[Instruction]:
    """Each rule ends the filter, or leaves the call's number loaded for the next."""
    numbers, refused = architecture.numbers, fail(errno.EPERM)
    program = on((numbers[name] for group in groups for name in _MISSING.get(group, ())), [fail(errno.ENOSYS)])
    if "ptrace" in groups:
        program += on((numbers[name] for name in _TRACING), [refused])
    if _OWN_GROUP in groups:
        program += on((numbers["kill"],), [argument(0), *on((0,), [refused]), LOAD_NUMBER])
    if "user_namespaces" in groups:
        asks_for_one = [argument(0), (AND, 0, 0, _CLONE_NEWUSER), *on((_CLONE_NEWUSER,), [refused]), LOAD_NUMBER]
        program += on((numbers["clone"], numbers["unshare"]), asks_for_one)
    return program + on((numbers["ioctl"],), [argument(1), *on(_TYPING_IOCTLS, [refused]), LOAD_NUMBER])
