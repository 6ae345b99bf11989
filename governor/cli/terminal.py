"""Relaying our terminal to a new one, since an agent in a session of its own can't use ours."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Callable

from governor._client.output import TAIL_BYTES
from governor._client.pump import waiting_in
from governor._client.streams import Stream, Streams
from governor._linux import files


class TerminalRelay:
    def __init__(self) -> None:
        self._master, self._slave = os.openpty()
        self._modes = termios.tcgetattr(0)
        termios.tcsetattr(self._slave, termios.TCSANOW, self._modes)
        self.resize()
        os.set_blocking(self._master, False)
        self._typed = self.tail = b""
        self._has_input = self._has_output = True
        self._is_raw = False
        self._main_pid = 0

    def streams(self, pass_fds: list[int], redirected_stderr: Stream) -> Streams:
        streams = Streams(self._slave, self._slave, self._slave if os.isatty(2) else redirected_stderr, pass_fds)
        streams.terminal_fd = 0
        streams.has_job_control = sys.platform == "linux"
        return streams

    def begin(self, main_pid: int) -> None:
        self._main_pid = main_pid
        self.take()

    def take(self) -> None:
        tty.setraw(0, termios.TCSADRAIN)
        self._is_raw = True
        self.resize()

    def give_back(self) -> None:
        """Show what the agent has printed so far, and put our terminal back as it was."""
        self._show(waiting_in(self._master))
        try:
            if self._is_raw:
                termios.tcsetattr(0, termios.TCSADRAIN, self._modes)
        except termios.error:
            pass  # it has hung up
        self._is_raw = False

    def resize(self) -> None:
        try:
            termios.tcsetwinsize(self._master, termios.tcgetwinsize(0))
        except termios.error:
            pass

    def wishes(self) -> tuple[list[int], list[int]]:
        return [self._master] + [0] * (self._has_input and not self._typed), [self._master] * bool(self._typed)

    def step(self, readable: list[int], writable: list[int]) -> None:
        if self._master in readable:
            with contextlib.suppress(OSError):
                self._show(os.read(self._master, 65536))
        try:
            if 0 in readable:
                self._typed = os.read(0, 4096)
                self._has_input = bool(self._typed)
                self._catch_suspend()
            elif self._master in writable:
                self._typed = self._typed[os.write(self._master, self._typed) :]
        except BlockingIOError:
            pass
        except OSError:
            self._has_input, self._typed = False, b""

    def close(self, hand_over: Callable[[list[int]], None] | None = None) -> None:
        """Show what was printed until now. Background processes may print on, so `hand_over` finds it a reader."""
        os.close(self._slave)
        self.give_back()
        if hand_over:
            hand_over([self._master])
        os.close(self._master)

    def _show(self, rest: bytes) -> None:
        self.tail = (self.tail + rest)[-TAIL_BYTES:]
        while rest and self._has_output:
            try:
                rest = rest[os.write(1, rest) :]
            except BlockingIOError:
                select.select([], [1], [])
            except OSError:
                self._has_output = False

    def _catch_suspend(self) -> None:
        """The kernel won't stop an agent that leads its own session, as one does that could not be given job control.

        Then we take its Ctrl-Z, unless it is a shell itself or wants the key.
        """
        modes = termios.tcgetattr(self._master)
        key = modes[tty.CC][termios.VSUSP]
        if key == b"\0" or key not in self._typed or not modes[tty.LFLAG] & termios.ISIG:
            return
        if os.getsid(self._main_pid) != self._main_pid:
            return
        status = files.read(f"/proc/{self._main_pid}/status") or b""
        ignored = int(status.partition(b"\nSigIgn:")[2][:17] or b"0", 16)
        if os.tcgetpgrp(self._master) == os.getpgid(self._main_pid) and not ignored >> (signal.SIGTSTP - 1) & 1:
            self._typed = self._typed.replace(key, b"")
            signal.raise_signal(signal.SIGTSTP)
