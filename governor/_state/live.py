"""Live runs. Each keeper holds a locked file that describes its run, and listens on a socket beside it.

A description also lists the commands that callers are running in its box.

The file and the socket last as long as the keeper, so that a launch costs one write. A file that nobody has locked
belongs to a dead keeper: see `sweep`.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from governor._linux.constants import O_PATH
from governor._protocol import wire
from governor._protocol.connection import Connection, other_version
from governor._protocol.messages import VERSION, Action, Control, Error, Value
from governor._state import shelves
from governor._state.location import state_dir
from governor.errors import SandboxNotAvailable

# A description has the keys run_id, agent, pool, backend, started_at, command, limits, unit, cgroup, keeper_pid,
# sandbox, isolation and folder.
Description = dict[str, Any]

_NO_RUN = wire.encode(())
_ASKED_AT_ONCE = 100


class LiveEntry:
    """A keeper's file and socket. While it is open, deleting a part of the state folder sends the keeper SIGIO."""

    def __init__(self, keeper_name: str, on_listener: Callable[[int, bool], None]) -> None:
        """`on_listener` is told the socket's descriptor, and whether it has been opened or is about to be closed."""
        self._keeper_name = keeper_name
        self._on_listener = on_listener
        self.listener: _socket.socket | None = None
        self._fd = self._folder_fd = -1
        self._stem = ""

    def publish(self, description: Description) -> None:
        """Write the description to the keeper's file.

        This never raises. If neither the state folder nor its spare takes the file, the run goes on unseen by
        operators.
        """
        data = wire.encode(description | {"version": VERSION})
        for shelf in (shelves.main_shelf, shelves.spare_shelf):
            try:
                # This is a loop because a sweep may delete the new file before it is locked.
                while self._fd < 0 or not os.fstat(self._fd).st_nlink:
                    self._open(shelf("live", create=True) + self._keeper_name)
                if os.pwrite(self._fd, data, 0) == len(data):
                    return
            except OSError:
                pass
            self.close()

    def touch(self) -> None:
        """Update the file's time, which tells a sweep when the run was last known to be alive."""
        try:
            if self._fd >= 0:
                os.utime(self._fd)
        except OSError:
            pass

    def clear(self) -> None:
        try:
            if self._fd >= 0:
                os.pwrite(self._fd, _NO_RUN, 0)
        except OSError:
            self.close()

    def close(self) -> None:
        if self.listener is not None:
            self._on_listener(self.listener.fileno(), False)
            self.listener.close()
        if self._folder_fd >= 0:
            os.close(self._folder_fd)
        if self._fd >= 0:
            remove(self._stem)
            os.close(self._fd)
        self.listener, self._fd, self._folder_fd = None, -1, -1

    def accept(self) -> Connection | None:
        try:
            return Connection.adopt(self.listener._accept()[0])  # type: ignore[union-attr]
        except OSError:
            return None

    def _open(self, stem: str) -> None:
        self.close()
        self._stem = stem
        self._fd = os.open(stem + ".run", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # A sweep took the file for a dead keeper's, so `publish` starts again with a new one.
            self.close()
            return
        self.listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self.listener.setblocking(False)
        self._on_listener(self.listener.fileno(), True)
        _at_socket(self._stem, self.listener.bind)
        self.listener.listen(1024)
        if sys.platform == "linux":
            try:  # dnotify is used because, unlike inotify, it has no limit for each user.
                self._folder_fd = os.open(state_dir(), os.O_RDONLY | os.O_DIRECTORY)
                fcntl.fcntl(self._folder_fd, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)
            except OSError:
                pass


def remove(stem: str) -> None:
    for suffix in (".sock", ".run"):
        try:
            os.unlink(stem + suffix)
        except OSError:
            pass


def stems() -> list[str]:
    """The path, less its suffix, of each keeper's file."""
    return [path.removesuffix(".run") for path in shelves.files("live", ".run")]


def keeper_name(stem: str) -> str:
    return os.path.basename(stem).rpartition("-")[2]


def read_description(stem: str) -> Description | None:
    """Return the description in a keeper's file, with the time of its last sign of life added as `seen_at`.

    Return None for an idle keeper, and for a file that is gone or damaged.
    """
    try:
        with open(stem + ".run", "rb") as file:
            description = wire.decode(file.read())[0]
            if isinstance(description, dict):
                shared = {"seen_at": os.fstat(file.fileno()).st_mtime, "stopped_by": description.get("stopped_by")}
                for run in (description, *description.get("commands", ())):
                    run |= shared
    except (OSError, ValueError, EOFError, TypeError):
        return None
    return description if isinstance(description, dict) and "run_id" in description else None


def runs_in(description: Description) -> list[Description]:
    """Return the descriptions of a box's runs. A sandbox is no run itself, so only its commands count."""
    itself = [] if description.get("sandbox") else [description]
    return [*itself, *description.get("commands", ())]


def attachable_id(description: Description | None) -> str | None:
    """Return the box's id if callers can attach to it, as they can to a sandbox and to an isolated run."""
    if description and (description.get("sandbox") or description.get("isolation", "none") != "none"):
        return str(description["run_id"])
    return None


def is_of_another_version(description: Description | None) -> bool:
    return description is not None and description.get("version") != VERSION


class LiveRun:
    """A run as an operator reaches it.

    `status` is the description with `state` (running, paused, ending, or unknown while the keeper doesn't answer) and,
    when it does answer, `pid`, `duration_s`, `enforced`, `usage`, `hits`, `memory_bytes` and `tasks`.
    """

    def __init__(self, stem: str, description: Description) -> None:
        self._stem = stem
        self.status: dict[str, Any] = description | {"state": "unknown"}
        self._is_of_another_version = is_of_another_version(description)

    def ask(self, verb: Action, argument: object = None, timeout_s: float = 60) -> Any:
        """Send `status`, `pause`, `resume`, `update` (limits), `terminate` or `kill` (who asks), and await the answer.

        The last two are answered when the run is gone. Raises ProcessLookupError if it had ended already.
        """
        channel = self._send(verb, argument)
        try:
            if channel is not None and verb != "status":
                _let_go_on(channel)
            if channel is not None and not _answered([channel], timeout_s):
                raise TimeoutError(f"The keeper of run {self.status['run_id']} does not answer. Is it stopped?")
            return answer_on(channel, self.status["run_id"])
        finally:
            if channel is not None:
                channel.close()

    def _send(self, verb: Action, argument: object) -> Connection | None:
        if (channel := connect(self._stem)) and self._is_of_another_version:
            channel.close()
            raise other_version()
        try:
            if channel is not None:
                channel.tell_whole(Control(verb, self.status["run_id"], argument))
        except BaseException as error:
            assert channel
            channel.close()
            if isinstance(error, ConnectionError):
                return None
            raise
        return channel


def _let_go_on(channel: Connection) -> None:
    """Send SIGCONT to the keeper at the other end, in case a command has stopped it.

    The pid comes from the socket, because the one in the keeper's file may be from another PID namespace.
    """
    from governor._linux.children import kill  # It is slow to import, and `governor exec` has no use for it.

    if sys.platform == "linux":
        credentials = channel.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        if pid := int.from_bytes(credentials[:4], sys.byteorder):
            kill(pid, signal.SIGCONT)


def connect(stem: str) -> Connection | None:
    """Connect to a keeper, or return None if it has gone. Raises BlockingIOError if its backlog is full."""
    sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        _at_socket(stem, sock.connect)
        sock.setblocking(True)
    except BaseException as error:
        sock.close()
        if isinstance(error, (ConnectionError, FileNotFoundError)):
            return None
        raise
    return Connection(sock)


def answer_on(channel: Connection | None, run_id: str) -> Any:
    """Wait for a keeper's answer to a control request, and return or raise it."""
    while channel is not None and channel.is_open:
        for answer in channel.hear(wait=True):
            if isinstance(answer, Error):
                raise answer.exception()
            if isinstance(answer, Value):
                return answer.value
    raise ProcessLookupError(f"Run {run_id} has ended.")


def live_runs(timeout_s: float = 2) -> list[LiveRun]:
    """This user's live runs, oldest first, each with a fresh status."""
    described = [LiveRun(stem, description) for stem in stems() if (description := read_description(stem))]
    alive = []
    for start in range(0, len(described), _ASKED_AT_ONCE):
        asked = {}
        try:
            for run in described[start : start + _ASKED_AT_ONCE]:
                try:
                    if channel := run._send("status", None):
                        asked[channel] = run
                except (BlockingIOError, SandboxNotAvailable):
                    # The keeper is alive, but it is stopped or of another version.
                    alive.append(run)
            answered = _answered(list(asked), timeout_s)
            for channel, run in asked.items():
                try:
                    if channel.fd in answered:
                        run.status = answer_on(channel, run.status["run_id"])
                    alive.append(run)
                except ProcessLookupError:
                    pass
        finally:
            for channel in asked:
                channel.close()
    return sorted(alive, key=lambda run: run.status["started_at"])


def _answered(channels: list[Connection], timeout_s: float) -> set[int]:
    poller = select.poll()
    for channel in channels:
        poller.register(channel.fd, select.POLLIN)
    ready: set[int] = set()
    deadline = time.monotonic() + timeout_s
    while len(ready) < len(channels) and (left_s := deadline - time.monotonic()) > 0:
        for fd, _ in poller.poll(min(left_s, 3600) * 1000):
            poller.unregister(fd)
            ready.add(fd)
    return ready


def _at_socket(stem: str, use: Callable[[str], None]) -> None:
    """Call `use`, which binds or connects, with the socket's path.

    A socket's path can't be much longer than 100 bytes, so a long one is reached through a descriptor of its folder.
    """
    if sys.platform == "linux" and len(os.fsencode(stem)) > 95:
        folder, name = os.path.split(stem)
        fd = os.open(folder, O_PATH)
        try:
            use(f"/proc/self/fd/{fd}/{name}.sock")
        finally:
            os.close(fd)
    else:
        use(stem + ".sock")
