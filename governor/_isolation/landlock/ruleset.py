"""A Landlock ruleset: which rights hold below which paths. A rule can only add rights."""

from __future__ import annotations

import os
import stat
import struct

from governor._isolation.landlock import abi
from governor._linux.calls import syscall
from governor._linux.constants import O_PATH

_ADD_RULE, _RESTRICT_SELF = 445, 446  # The same on every architecture that the filter knows.
_PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_MAKE_DEVICES = 1 << 6 | 1 << 11
_REFER, _TRUNCATE, _IOCTL, _CONNECT = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_FIRST_RIGHTS = _REFER - 1
_LATER_RIGHTS = {abi.MOVES: _REFER, abi.TRUNCATION: _TRUNCATE, abi.DEVICE_CONTROL: _IOCTL, abi.SOCKET_PATHS: _CONNECT}
_FOR_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL | _CONNECT
_ABSTRACT_SOCKETS_AND_SIGNALS = 3

READ = _EXECUTE | _READ_FILE | _READ_FOLDER
WRITE = _FIRST_RIGHTS & ~_MAKE_DEVICES | _REFER | _TRUNCATE | _IOCTL
# A socket that the sandbox made itself can always be reached. This is for those of the host.
CONNECT = _CONNECT
USE_DEVICE = _READ_FILE | _WRITE_FILE | _READ_FOLDER | _TRUNCATE | _IOCTL


class Ruleset:
    """It refuses all that this ABI can, until `allow` gives it back."""

    def __init__(self, version: int) -> None:
        self._handled = _FIRST_RIGHTS | sum(right for since, right in _LATER_RIGHTS.items() if version >= since)
        # An older kernel takes a longer structure than it knows, provided that the rest is zero.
        scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= abi.SCOPES else 0
        self.fd = syscall(
            abi.CREATE_RULESET, attributes := struct.pack("3Q", self._handled, 0, scopes), len(attributes), 0
        )

    def apply(self) -> None:
        """Confine this process for good. It must have given up new privileges."""
        syscall(_RESTRICT_SELF, self.fd, 0)

    def allow(self, path: str, rights: int) -> None:
        """The rule is for what the path leads to now, whatever it is called later."""
        fd = os.open(path, O_PATH)
        try:
            self._add(fd, rights if stat.S_ISDIR(os.fstat(fd).st_mode) else rights & _FOR_A_FILE)
        finally:
            os.close(fd)

    def allow_if_present(self, path: str, rights: int) -> None:
        try:
            self.allow(path, rights)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass

    def allow_reopening(self, fd: int, flags: int) -> None:
        """Let a file that the agent is handed be opened again as /dev/stdout, for no more than it was opened for."""
        writes = _WRITE_FILE | _TRUNCATE
        rights = {os.O_RDONLY: _READ_FILE, os.O_WRONLY: writes, os.O_RDWR: _READ_FILE | writes}.get(flags & 3)
        if rights and not flags & O_PATH and stat.S_ISREG(os.fstat(fd).st_mode):
            try:
                self._add(fd, rights)
            except OSError:
                pass  # Landlock takes no rule for a memfd, and needs none.

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1

    def _add(self, fd: int, rights: int) -> None:
        syscall(_ADD_RULE, self.fd, _PATH_BENEATH, struct.pack("=Qi", rights & self._handled, fd), 0)
