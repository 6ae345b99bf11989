"""Changing another process's working folder. Linux has no call for that, so we have the process call `chdir` itself.

It works as a debugger does: the thread is stopped with ptrace, makes our calls, and then gets its own registers and
signal mask back. A call that it was waiting in is restarted, as after SIGSTOP. Only x86-64 programs are supported.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import signal
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from governor._linux import calls, files
from governor._linux.waiting import wait_until

IS_SUPPORTED = os.uname().machine == "x86_64"
_PTRACE, _MMAP, _MUNMAP, _CHDIR = 101, 9, 11, 80
_FORKS = (b"56", b"58", b"435")  # clone, vfork and clone3, each of which can wait for its child's exec.
_CONTINUE, _GET_REGISTERS, _SET_REGISTERS, _DETACH, _UNTIL_CALL = 7, 12, 13, 17, 24
_SET_OPTIONS, _SEIZE, _INTERRUPT, _GET_SIGNAL_MASK, _SET_SIGNAL_MASK = 0x4200, 0x4206, 0x4207, 0x420A, 0x420B
_MARK_CALL_STOPS, _KILL_AT_OUR_EXIT = 1, 1 << 20  # PTRACE_O_TRACESYSGOOD and PTRACE_O_EXITKILL.
_CALL_STOP = signal.SIGTRAP | 0x80
_THREADS_TOO = 0x40000000  # __WALL
# These are places in the kernel's user_regs_struct.
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
_NUMBER_AND_RESULT, _CALL_IN_PROGRESS, _INSTRUCTION, _CODE_SEGMENT = 10, 15, 16, 17
_SEGMENT_OF_64_BITS = 0x33
_SYSCALL_INSTRUCTION = b"\x0f\x05"
_STOP_WAIT_S = 0.5
_RESTORE_WAIT_S = 60

_Registers = ctypes.c_int64 * 27


class _Stop(NamedTuple):
    kind: Literal["event", "call", "signal"]  # An event is our interruption, or a stop of its whole process.
    signal: int


class Tracee:
    """A thread that stops as soon as it is out of any call that can't be interrupted. Each method raises OSError.

    The tracer's working folder must be /proc. The thread goes on at `release`, or when the tracer exits.
    After a TimeoutError, as while its cgroup is frozen, it is as it was, and the method can be called again.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._stop: _Stop | None = None  # None while it runs, as far as we have heard.
        self._instruction = 0
        self._request(_SEIZE, 0, _MARK_CALL_STOPS)
        self._request(_INTERRUPT)

    def await_stop(self, timeout_s: float = _STOP_WAIT_S) -> None:
        """Until it is stopped on its way out of the kernel, which is where an interrupted call gets restarted."""
        while self._next_stop(timeout_s).kind != "event":
            self._request(_INTERRUPT)
            self._resume(_CONTINUE)

    def is_still(self, others: Iterable[Tracee]) -> bool:
        """Whether it has stopped, or is in a wait that won't end while we hold it and those others. It never blocks.

        Until then it may yet finish the call that it is in, such as a fork or the lookup of a path.
        """
        with contextlib.suppress(TimeoutError):
            self.await_stop(0)
            return True
        if self._status(b"State") == b"S":  # Our interruption ends every such sleep but that of a frozen cgroup.
            return True
        call = (files.read(f"{self._pid}/syscall") or b"").partition(b" ")[0]
        process = self._status(b"Tgid")
        return call in _FORKS and any(other._status(b"PPid") == process for other in others)

    def change_folder(self, path: bytes) -> None:
        self.await_stop()
        size = len(path) + 1
        with self._borrowed():
            access, kind = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            address = self._call(_MMAP, 0, size, access, kind, -1, 0)
            try:
                with open(f"{self._pid}/mem", "r+b", buffering=0) as memory:
                    os.pwrite(memory.fileno(), path, address)
                self._call(_CHDIR, address)
            finally:
                self._call(_MUNMAP, address, size)

    def release(self) -> None:
        try:
            self._request(_DETACH)
        except ProcessLookupError:  # It has been killed, and its parent learns of that only after we have.
            os.waitpid(self._pid, os.WNOHANG | _THREADS_TOO)

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[None]:
        registers, mask = self._registers(), (ctypes.c_uint64 * 1)()
        if registers[_CODE_SEGMENT] != _SEGMENT_OF_64_BITS:
            raise OSError(errno.ENOEXEC, os.strerror(errno.ENOEXEC))
        self._instruction = self._find_instruction()
        # If we die before it has its registers back, it must not run on with ours.
        self._request(_SET_OPTIONS, 0, _MARK_CALL_STOPS | _KILL_AT_OUR_EXIT)
        self._request(_GET_SIGNAL_MASK, 8, mask)
        self._request(_SET_SIGNAL_MASK, 8, (ctypes.c_int64 * 1)(-1))
        try:
            yield
        finally:
            if not self._stop:
                self._request(_INTERRUPT)
            self.await_stop(_RESTORE_WAIT_S)
            self._request(_SET_REGISTERS, 0, registers)
            self._request(_SET_SIGNAL_MASK, 8, mask)
            self._request(_SET_OPTIONS, 0, _MARK_CALL_STOPS)

    def _call(self, number: int, *arguments: int) -> int:
        if not self._stop:  # The call before this one has not got anywhere.
            raise TimeoutError
        registers = self._registers()
        registers[_INSTRUCTION] = self._instruction
        registers[_NUMBER_AND_RESULT] = number
        registers[_CALL_IN_PROGRESS] = -1
        for position, value in zip(_ARGUMENTS, arguments, strict=False):
            registers[position] = value
        self._request(_SET_REGISTERS, 0, registers)
        stops_left = 2  # It stops as it enters the call, and as it leaves.
        while stops_left:
            self._resume(_UNTIL_CALL)
            if self._next_stop(_STOP_WAIT_S).kind == "call":
                stops_left -= 1
        result = int(self._registers()[_NUMBER_AND_RESULT])
        if result < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    def _find_instruction(self) -> int:
        """The kernel maps a library of its own into every program, and that makes system calls."""
        for line in (files.read(f"{self._pid}/maps") or b"").splitlines():
            if line.endswith(b" [vdso]"):
                start, end = (int(number, 16) for number in line.split()[0].split(b"-"))
                with open(f"{self._pid}/mem", "rb", buffering=0) as memory:
                    offset = os.pread(memory.fileno(), end - start, start).find(_SYSCALL_INSTRUCTION)
                if offset >= 0:
                    return start + offset
        raise OSError(errno.ENOEXEC, os.strerror(errno.ENOEXEC))

    def _resume(self, request: int) -> None:
        """A signal that it stopped for is delivered. If that is SIGSTOP, it takes effect at the release."""
        assert self._stop
        self._request(request, 0, self._stop.signal if self._stop.kind == "signal" else 0)
        self._stop = None

    def _next_stop(self, timeout_s: float) -> _Stop:
        """Return the stop that it is in, or wait for one."""
        if self._stop:
            return self._stop
        statuses = []

        def has_stopped() -> bool:
            pid, status = os.waitpid(self._pid, os.WNOHANG | _THREADS_TOO)
            statuses.append(status)
            return bool(pid)

        if not wait_until(has_stopped, timeout_s):
            raise TimeoutError
        if not os.WIFSTOPPED(statuses[-1]):
            raise ProcessLookupError
        number = os.WSTOPSIG(statuses[-1])
        if statuses[-1] >> 16:
            self._stop = _Stop("event", number)
        else:
            self._stop = _Stop("call" if number == _CALL_STOP else "signal", number)
        return self._stop

    def _status(self, name: bytes) -> bytes:
        """Return the first word of a line of its status file, or nothing if it has gone."""
        status = files.read(f"{self._pid}/status") or b""
        words = status.partition(b"\n" + name + b":")[2].split(maxsplit=1)
        return words[0] if words else b""

    def _registers(self) -> ctypes.Array[ctypes.c_int64]:
        registers = _Registers()
        self._request(_GET_REGISTERS, 0, registers)
        return registers

    def _request(self, request: int, address: int = 0, data: object = 0) -> None:
        calls.syscall(_PTRACE, request, self._pid, address, data)
