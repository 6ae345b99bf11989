"""Making a call that can block, such as one to systemd, in a short-lived fork. A keeper has no threads to spare."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
from collections.abc import Callable
from typing import Any

from governor import errors
from governor._linux import calls, children
from governor._linux.waiting import NEVER, Steps

_PART_BYTES = 4096


def aside(call: Callable[[], Any], is_wanted: Callable[[], bool] = lambda: True) -> Steps[Any]:
    """Give the call's plain result, or raise its error. What it changes in memory is lost with the fork.

    Once the result is no longer wanted, the fork is killed.
    """
    read_fd, write_fd = os.pipe()
    os.set_blocking(read_fd, False)
    answer = b""
    try:
        try:
            pid = os.fork()
            if not pid:
                try:
                    calls.die_with_parent()
                    _send(write_fd, _packed_outcome(call))
                finally:
                    os._exit(0)
        finally:
            os.close(write_fd)
        children.helpers.add(pid)
        while not children.has_helper_ended(pid):  # The fork's SIGCHLD wakes the keeper's loop.
            if not is_wanted():
                children.kill(pid, signal.SIGKILL)
            yield NEVER
            answer += _available(read_fd)
        answer += _available(read_fd)
    finally:
        os.close(read_fd)
    if not answer:  # The fork was killed, since it would have sent any error of its own.
        raise errors.SandboxNotAvailable("A helper process of Governor's died in the middle of that. Try it again.")
    value, error = marshal.loads(answer)
    if error:
        raise errors.unpack(error)
    return value


def _send(fd: int, data: bytes) -> None:
    """An answer may be larger than the pipe, so the keeper is woken to read each part but the last."""
    while True:
        sent_bytes = os.write(fd, data[:_PART_BYTES])
        data = data[sent_bytes:]
        if not data:
            return
        os.kill(os.getppid(), signal.SIGCHLD)


def _available(fd: int) -> bytes:
    data = b""
    with contextlib.suppress(BlockingIOError):
        for part in iter(lambda: os.read(fd, 65536), b""):
            data += part
    return data


def _packed_outcome(call: Callable[[], Any]) -> bytes:
    try:
        return marshal.dumps((call(), None))
    except Exception as error:
        return marshal.dumps((None, errors.pack(error)))
