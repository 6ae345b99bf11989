"""The template's side of the proxy.

The *door* is a socket pair. A keeper that needs the proxy sends a `Knock` through it, and the template forks the proxy
if none is running. The proxy ends with the template. If the template has died, a keeper forks a proxy of its own.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import sys

from governor._linux import calls, children, files
from governor._linux.waiting import wait_until
from governor._protocol.connection import Connection
from governor._protocol.messages import Error
from governor._protocol.proxying import Knock
from governor._text.names import PROXY_NAME
from governor.errors import SandboxNotAvailable, traceback_of

_EXIT_WAIT_S = 3


class Door:
    def __init__(self, poller: select.poll) -> None:
        self.outside, inside_fd = Connection.pair()  # Keepers send their knocks on `outside`.
        self.inside = Connection.adopt(inside_fd)
        self.proxy_pid = 0
        self._poller = poller
        poller.register(self.inside.fd, select.POLLIN)

    def start_proxy(self) -> None:
        """Fork the proxy. Call this when a keeper has knocked and no proxy is running."""
        try:
            self.proxy_pid = os.fork()
        except OSError as error:
            _turn_away(self.inside, f"{error.strerror}. Raise this user's or service's limit on processes")
            return
        if not self.proxy_pid:
            try:
                _become_proxy(self.inside)
            finally:
                os._exit(0)
        self._poller.unregister(self.inside.fd)

    def note_end(self, pid: int) -> None:
        if pid == self.proxy_pid:
            self.proxy_pid = 0
            self._poller.register(self.inside.fd, select.POLLIN)

    def close(self) -> None:
        """Close the door once the last keeper has ended. The proxy then reads end of file, and exits."""
        self.outside.close()
        if self.proxy_pid and not wait_until(lambda: os.waitpid(self.proxy_pid, os.WNOHANG)[0], _EXIT_WAIT_S):
            children.kill(self.proxy_pid, signal.SIGKILL)


def door_of_own_proxy() -> Connection:
    """For a keeper whose template has died: fork a proxy, which lasts until that door and its boxes have closed."""
    outside, inside_fd = Connection.pair()
    try:
        pid = os.fork()
        if not pid:
            try:
                gc.freeze()  # The keeper's garbage would close descriptors whose numbers the proxy has used again.
                _become_proxy(Connection.adopt(inside_fd))
            finally:
                os._exit(0)
    except OSError:
        outside.close()
        raise
    finally:
        os.close(inside_fd)
    children.helpers.add(pid)
    return outside


def _become_proxy(inside: Connection) -> None:
    signal.set_wakeup_fd(-1)
    files.close_all_above(2, keep=[inside.fd])
    calls.become_subreaper(PROXY_NAME)
    try:
        if sys.platform == "linux":
            from governor._network.proxy.main import main

            main(inside)
    except Exception as error:
        # The knock must be answered. Left unread, it would start one failing proxy after another.
        _turn_away(inside, f"{traceback_of(error)}\nIf a module is missing, install Governor again")


def _turn_away(inside: Connection, why: str) -> None:
    answer = Error.of(SandboxNotAvailable(f"Governor's proxy could not be started: {why}."))
    for knock in inside.hear():
        if isinstance(knock, Knock):
            control = Connection.adopt(inside.take_fds(1)[0])
            try:
                control.tell(answer)
            except OSError:
                pass
            control.close()
