"""The tiny process that keeps a scope, and so its evidence, alive until the keeper has read it.

systemd removes a scope's cgroup with its last process. The anchor also passes on the SIGTERM of `systemctl stop`, and
kills the agent if the keeper dies. It is a shell, not Python, so that the OOM killer never prefers it.
"""

from __future__ import annotations

import os
import select
import socket

from governor._linux.files import read
from governor._linux.waiting import Steps, until

_SCRIPT = """
trap 'echo T; trapped=1' TERM
trap '' HUP INT QUIT USR1 USR2 PIPE
echo .
while trapped=; read -r word || [ "$trapped" ]; do
    [ "$word" ] && echo .
done
echo 1 >"$1/cgroup.kill" || for try in 1 2 3 4 5; do while read -r pid; do kill -9 "$pid"; done <"$1/cgroup.procs"; done
"""
_ANSWER_WAIT_S = 30


class Anchor:
    def __init__(self, agent_folder: str) -> None:
        self._socket, theirs = socket.socketpair()
        self.fd = self._socket.fileno()
        self.is_alive = True
        self._was_signalled = False
        self._answers_due = 1  # The first answer is the anchor's greeting, which shows that its trap is set.
        streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), (os.POSIX_SPAWN_DUP2, theirs.fileno(), 1)]
        try:
            # The script travels in the environment to keep `systemctl status` short.
            argv = ["governor-anchor", "-c", 'eval "$S"', "sh", agent_folder]
            self.pid = os.posix_spawn("/bin/sh", argv, {"S": _SCRIPT}, file_actions=streams, setpgroup=0)
        except BaseException:
            self._socket.close()
            raise
        finally:
            theirs.close()

    def await_greeting(self) -> None:
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        while self._answers_due and self.is_alive and poller.poll(_ANSWER_WAIT_S * 1000):
            self._listen()

    def took_sigterm(self, make_sure: bool) -> Steps[bool]:
        """Return whether the anchor has received a SIGTERM since the last call.

        With `make_sure`, this also finds a signal that the anchor has yet to report.
        """
        # A signal wakes the anchor at once, so a sleeping anchor has nothing more to report.
        if make_sure and b") S " not in (read(f"/proc/{self.pid}/stat") or b""):
            self._say(b"ping\n")
            self._answers_due += 1
            yield from until(self._has_answered, _ANSWER_WAIT_S)
        self._listen()
        signalled, self._was_signalled = self._was_signalled, False
        return signalled

    def close(self) -> None:
        self._socket.close()

    def _has_answered(self) -> bool:
        self._listen()
        return not self._answers_due or not self.is_alive

    def _say(self, line: bytes) -> None:
        try:
            self._socket.send(line)
        except OSError:
            self.is_alive = False

    def _listen(self) -> None:
        try:
            heard = self._socket.recv(4096, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            heard = b""
        self.is_alive &= bool(heard)
        self._was_signalled |= b"T" in heard
        self._answers_due -= heard.count(b".")
