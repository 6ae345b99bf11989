"""Feeding stdin and reading the output without ever blocking, for any event loop to drive."""

from __future__ import annotations

import os
import sys

from governor.errors import SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._client.output import Output

READABLE, WRITABLE = 1, 4  # POLLIN and POLLOUT
_CHUNK_BYTES = 64 << 10
_FLOOD_BYTES = 1 << 20
_WIDE_PIPE_BYTES = 256 << 10
_END_OF_INPUT = b"\x04"


def checked_input(data: object, name: str) -> memoryview:
    try:
        return memoryview(b"" if data is None else data).cast("B")  # type: ignore[arg-type]
    except TypeError:
        fix = "Encode the text first." if isinstance(data, str) else "Read the data first, or use SandboxedProcess."
        raise SandboxPolicyError(f"{name} must be bytes or None, not {type(data).__name__}. {fix}") from None


def typed_in(data: memoryview) -> memoryview:
    """Input for a terminal, which has no end but Ctrl-D at the start of a line. The first ends a line left open."""
    return memoryview(bytes(data) + _END_OF_INPUT * 2)


class Pump:
    """The descriptors stay their owner's. `step` returns True when it is done with one."""

    def __init__(self, fds: dict[int, int], data: memoryview, output: Output) -> None:
        self.unsent = data
        self._output = output
        self._widened: set[int] = set()
        self.numbers = {fd: number for number, fd in fds.items()}  # those still to serve
        for fd in self.numbers:
            os.set_blocking(fd, False)

    def wish(self, fd: int) -> int:
        return READABLE if self.numbers[fd] else WRITABLE

    def step(self, fd: int) -> bool:
        number = self.numbers[fd]
        try:
            is_done = not self._read(fd, number) if number else self._write(fd)
        except BlockingIOError:
            return False
        except OSError:  # nobody reads the pipe any more, or holds the terminal
            is_done = True
        if is_done:
            del self.numbers[fd]
            if number and not any(self.numbers.values()):
                self._output.finish()
        return is_done

    def drain(self) -> None:
        """Take what is left once the tree has gone. Someone outside it may hold a pipe, so don't wait for the end."""
        for fd, number in self.numbers.items():
            try:
                for _ in range(4096):
                    if not number or not self._read(fd, number):
                        break
            except OSError:
                pass

    def _read(self, fd: int, number: int) -> bool:
        kept = self._output.streams[number]
        if fd not in self._widened and kept.seen_bytes > _FLOOD_BYTES:
            self._widened.add(fd)
            _widen(fd)
        if space := kept.ring_space():
            kept.filled(count := _read_into(fd, space))
            return count > 0
        if chunk := os.read(fd, _CHUNK_BYTES):
            self._output.add(number, chunk)
        return bool(chunk)

    def _write(self, fd: int) -> bool:
        if self.unsent:
            self.unsent = self.unsent[_write_without_sigpipe(fd, self.unsent[:_FLOOD_BYTES]) :]
        return not self.unsent


def _read_into(fd: int, space: memoryview) -> int:
    """A pipe is locked while it is read. Its pages move to a private one first, so the agent writes while we copy."""
    if sys.platform == "linux":
        relay: tuple[int, ...] = ()
        try:
            relay = os.pipe()
            _widen(relay[1])
            count, taken = os.splice(fd, relay[1], len(space), flags=os.SPLICE_F_NONBLOCK), 0
            while taken < count:  # a pipe in packet mode gives one write to each read
                taken += os.readv(relay[0], [space[taken:]])
            return count
        except BlockingIOError:
            raise
        except (OSError, AttributeError):
            pass  # no descriptor to spare, or no splice
        finally:
            for end in relay:
                os.close(end)
    return os.readv(fd, [space])


def _write_without_sigpipe(fd: int, data: memoryview) -> int:
    """The caller may have put SIGPIPE back to its default, and an agent that doesn't read must not kill it."""
    import signal

    if signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
        return os.write(fd, data)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        return os.write(fd, data)
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _widen(fd: int) -> None:
    """A wider pipe for a stream that floods: fewer wake-ups. Not for all, as a user may have only so many pages."""
    if sys.platform == "linux":
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)
        except OSError:
            pass
