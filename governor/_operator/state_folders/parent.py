"""Root's handle on the process from which delegates are forked. The module `delegate` describes the steps."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import threading
import time

import governor
from governor._operator.state_folders.location import StateLocation

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from governor._operator.state_folders.delegate import main; main()"
_PATIENCE_S = 120
_USUAL_START_S = 0.75
_MOST_SLOWNESS = 10


class Parent:
    """The delegates' parent process, which starts when it is first needed and again if it has died.

    It is safe to call from several threads.
    """

    def __init__(self) -> None:
        # Timeouts are multiplied by this factor, which says how much longer than usual a delegate took to start. An
        # overloaded host is just where an operator most needs every folder to be read.
        self.slowness = 1.0
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.Lock()

    def fork(self, site: StateLocation, control: socket.socket) -> int:
        with self._lock:
            began = time.monotonic()
            if self._running is None or self._running[0].poll() is not None:
                self._stop()
                self._running = _spawn()
            pid = self._ask(json.dumps([site.path, site.uid, site.groups, site.view and site.view.pid]), control)
            self.slowness = max(self.slowness, min((time.monotonic() - began) / _USUAL_START_S, _MOST_SLOWNESS))
            return pid

    def end(self, pid: int) -> bool:
        """End a delegate, and return False if it has yet to die.

        A delegate whose parent has gone counts as ended, because it exits when its control socket closes.
        """
        with self._lock:
            try:
                return self._running is None or bool(self._ask(str(pid)))
            except OSError:
                return True

    def close(self) -> None:
        """End the parent process, and with it every delegate."""
        with self._lock:
            self._stop()

    def _ask(self, request: str, *sockets: socket.socket) -> int:
        assert self._running is not None
        channel, data = self._running[1], request.encode() + b"\n"
        try:
            sent = socket.send_fds(channel, [data], [one.fileno() for one in sockets]) if sockets else 0
            channel.sendall(data[sent:])
            if len(answer := channel.recv(4)) < 4:
                raise ConnectionError(f"{sys.executable} did not start the process that reads it")
        except BaseException:
            self._stop()
            raise
        return int.from_bytes(answer)

    def _stop(self) -> None:
        if self._running is not None:
            (process, channel), self._running = self._running, None
            channel.close()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _spawn() -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start the parent process, without root's terminal and with only the variables that Python needs."""
    search_path = [*filter(os.path.isabs, sys.path), os.path.dirname(governor.__path__[0])]
    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
    ours, theirs = socket.socketpair()
    ours.settimeout(_PATIENCE_S)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-S", "-P", "-X", "utf8", "-c", _BOOT, *search_path],
            env=env | {"PATH": os.defpath},
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return process, ours
