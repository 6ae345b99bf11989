"""Feeding stdin and reading the output without ever blocking, for any event loop to drive."""

from __future__ import annotations

import os
import signal
import sys

from governor._client.output import Output
from governor._linux import green
from governor._linux.constants import F_GETPIPE_SZ, F_SETPIPE_SZ
from governor._linux.green import READABLE, WRITABLE
from governor.errors import SandboxPolicyError

_CHUNK_BYTES = 64 << 10
FLOOD_BYTES = 1 << 20
_WIDE_PIPE_BYTES = 256 << 10
_END_OF_INPUT = b"\x04"


def checked_input(data: object, name: str) -> memoryview:
    if isinstance(data, str):
        try:
            data = data.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise SandboxPolicyError(f"{name} can't be sent as UTF-8: {error}. Pass bytes.") from None
    try:
        return memoryview(b"" if data is None else data).cast("B")  # type: ignore[arg-type]
    except TypeError:
        raise SandboxPolicyError(
            f"{name} must be bytes, text or None, not {type(data).__name__}. Read the data first, or use a handle."
        ) from None


def typed_in(data: memoryview) -> memoryview:
    """Input for a terminal, which has no end but Ctrl-D at the start of a line. The first ends a line left open."""
    return memoryview(bytes(data) + _END_OF_INPUT * 2)


class Pump:
    """The descriptors stay their owner's. `step` returns True when it is done with one."""

    def __init__(self, fds: dict[int, int], data: memoryview, output: Output) -> None:
        self.unsent = data
        self._output = output
        self._widened: set[int] = set()
        self.numbers = {fd: number for number, fd in fds.items()}  # These are the streams still to serve.
        for fd in self.numbers:
            os.set_blocking(fd, False)

    def wish(self, fd: int) -> int:
        return READABLE if self.numbers[fd] else WRITABLE

    def step(self, fd: int) -> bool:
        number = self.numbers[fd]
        moved_bytes = self._read(fd, number) if number else self._write(fd)
        is_done = moved_bytes == 0 or not (number or self.unsent)
        if is_done:
            del self.numbers[fd]
            if number and not any(self.numbers.values()):
                self._output.finish()
        return is_done

    def drain(self) -> None:
        """Take what was printed before the end. Others may hold a pipe and go on printing, so no more than that."""
        for fd, number in self.numbers.items():
            left_bytes = _capacity_bytes(fd) if number else 0
            while left_bytes > 0:
                count = self._read(fd, number)
                if not count:
                    break
                left_bytes -= count

    def _read(self, fd: int, number: int) -> int | None:
        """How many bytes it took: 0 at the end of the stream, and None if there are none yet."""
        kept = self._output.streams[number]
        if fd not in self._widened and kept.seen_bytes > FLOOD_BYTES:
            self._widened.add(fd)
            widen(fd)
        try:
            space = None if self._output.on_output else kept.ring_space()
            if space:
                count = _read_into(fd, space)
                kept.filled(count)
                return count
            chunk = green.read(fd, _CHUNK_BYTES)
        except BlockingIOError:
            return None
        except OSError:  # Nobody holds the terminal any more.
            return 0
        if chunk:
            self._output.add(number, chunk)
        return len(chunk)

    def _write(self, fd: int) -> int | None:
        try:
            count = write_without_sigpipe(fd, self.unsent[:FLOOD_BYTES]) if self.unsent else 0
        except BlockingIOError:
            return None
        except OSError:  # Nobody reads the pipe any more.
            return 0
        self.unsent = self.unsent[count:]
        return count


def waiting_in(fd: int) -> bytes:
    """What `Pump.drain` would take."""
    output = Output(None, lambda *_: None)
    Pump({1: fd}, memoryview(b""), output).drain()
    return output.streams[1].value()


def _capacity_bytes(fd: int) -> int:
    """The most that can be waiting in a pipe or a terminal."""
    if sys.platform == "linux":
        import fcntl

        try:
            return fcntl.fcntl(fd, F_GETPIPE_SZ)
        except OSError:
            pass
    return FLOOD_BYTES


def _read_into(fd: int, space: memoryview) -> int:
    """A pipe is locked while it is read. Its pages move to a private one first, so the agent writes while we copy."""
    if sys.platform == "linux":
        relay: tuple[int, ...] = ()
        try:
            relay = os.pipe()
            widen(relay[1])
            count = os.splice(fd, relay[1], len(space), flags=os.SPLICE_F_NONBLOCK)
            taken = 0
            while taken < count:  # A pipe in packet mode gives only one write's data to each read.
                taken += os.readv(relay[0], [space[taken:]])
            return count
        except BlockingIOError:
            raise
        except (OSError, AttributeError):
            pass  # There is no descriptor to spare, or this Python has no splice.
        finally:
            for end in relay:
                os.close(end)
    return os.readv(fd, [space])


def write_without_sigpipe(fd: int, data: memoryview) -> int:
    """The caller may have put SIGPIPE back to its default, and an agent that doesn't read must not kill it."""
    if signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
        return green.write(fd, data)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return green.write(fd, data)
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def widen(fd: int) -> None:
    """Widen the pipe of a stream that floods, to save wake-ups. A user has too few pages to widen every pipe."""
    if sys.platform == "linux":
        import fcntl

        try:
            fcntl.fcntl(fd, F_SETPIPE_SZ, _WIDE_PIPE_BYTES)
        except OSError:
            pass
