"""The system calls that confine a process. Each raises OSError."""

from __future__ import annotations

import ctypes
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These three have the same numbers on every architecture that the filter knows.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = _SET_MODE_FILTER = 1
_PR_SET_NO_NEW_PRIVS = 38
# Without this flag, a kernel before 5.16 slows every filtered process with mitigations of speculation.
_SPEC_ALLOW = 4
_CAPABILITY_VERSION = 0x20080522

_word = ctypes.c_long
if sys.platform == "linux":
    _libc = ctypes.PyDLL(None, use_errno=True)
    _syscall, _prctl, _capset = _libc.syscall, _libc.prctl, _libc.capset


def abi_version() -> int:
    return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)


def create_ruleset(file_rights: int, scopes: int) -> int:
    """A descriptor for a ruleset that refuses these rights wherever no rule gives them."""
    # An older kernel takes a longer structure than it knows, provided that the rest is zero.
    attributes = (ctypes.c_uint64 * 3)(file_rights, 0, scopes)
    return _call(_CREATE_RULESET, attributes, ctypes.sizeof(attributes), 0)


def add_rule(ruleset_fd: int, path_fd: int, rights: int) -> None:
    """It is called some fifty times for each launch, so it converts no argument that the kernel takes as an int."""
    if sys.platform == "linux":
        rule = (path_fd << 64 | rights).to_bytes(12, "little")
        _checked(_syscall(_ADD_RULE, ruleset_fd, _PATH_BENEATH, rule, 0))


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Restriction:
    """The calls that confine a process for good, worked out before a fork, where each page touched must be copied."""

    def __init__(self, seccomp_call: int, program: bytes) -> None:
        self._no_new_privileges = (_PR_SET_NO_NEW_PRIVS, _word(1), _word(0), _word(0), _word(0))
        self._no_capabilities = ((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())
        pointer = ctypes.pointer(_FilterProgram(len(program) // 8, program))
        self._filter = (_word(seccomp_call), _word(_SET_MODE_FILTER), _word(_SPEC_ALLOW), pointer)

    def apply(self, ruleset_fd: int) -> None:
        if sys.platform == "linux":
            # With no_new_privs an exec gives no capability that the process lacked, so root does not get them back.
            _checked(_prctl(*self._no_new_privileges))
            _checked(_capset(*self._no_capabilities))
            _checked(_syscall(_RESTRICT_SELF, ruleset_fd, 0))
            _checked(_syscall(*self._filter))


def _call(*arguments: Any) -> int:
    result = 0
    if sys.platform == "linux":
        result = _syscall(*[_word(value) if isinstance(value, int) else value for value in arguments])
    return _checked(result)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
