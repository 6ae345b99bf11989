"""What the blocking and the asyncio handle have in common."""

from __future__ import annotations

import math
import os
import signal
from collections.abc import Awaitable, Callable

from governor._client.events import Event, OnEvent
from governor._client.interrupts import calling_back
from governor._client.pump import checked_input
from governor._client.session import Session
from governor._client.steps import Steps
from governor._policy.limits import NO_LIMIT, checked_number
from governor._policy.quantities import parse_time
from governor.errors import SandboxGone, SandboxNotAvailable, SandboxPolicyError
from governor.result import SandboxResult

_LONGEST_WAIT_S = 10**9


class Handle:
    def _adopt(self, session: Session, on_event: OnEvent | None) -> None:
        if os.name == "nt":
            raise SandboxNotAvailable("Live handles need Linux or macOS. On Windows, use run_sandboxed.")
        check_callable("on_event", on_event, "one event")
        self._session = session
        self._argv = list(map(os.fsdecode, session.argv))
        self._on_event = on_event
        self._has_ended = False
        self._has_fed = False
        self._result: SandboxResult | None = None

    @property
    def run_id(self) -> str:
        return self._session.run_id

    @property
    def pid(self) -> int:
        """The agent's main process, as the caller sees it, also under bubblewrap."""
        return self._session.started and self._session.started.pid  # type: ignore[return-value]

    @property
    def unit(self) -> str | None:
        return self._session.started.unit if self._session.started else None

    @property
    def cgroup(self) -> str | None:
        """The folder of the cgroup that carries the limits."""
        return self._session.started.cgroup if self._session.started else None

    def poll(self) -> SandboxResult | None:
        """The result, or None while the run lives."""
        if self._result is None and self._has_ended:
            self._result = self._session.result()
        return self._result

    def send_signal(self, number: int) -> None:
        """Signal the main process. Like the next two, it does nothing once the run has ended."""
        if not isinstance(number, int) or number not in signal.valid_signals():
            raise SandboxPolicyError(f"{number!r} is not a signal. Pass one such as signal.SIGINT.")
        self._session.send_signal(int(number))

    def terminate(self) -> None:
        """SIGTERM to the whole tree, and SIGKILL after the grace."""
        self._session.stop(has_grace=True)

    def kill(self) -> None:
        """SIGKILL to the whole tree, at once."""
        self._session.stop(has_grace=False)

    def _input_for(self, given: bytes | str | None, is_stdin_open: bool) -> Steps[memoryview]:
        data = checked_input(given, "input")
        try:
            data = yield from self._session.masker.data(data, "input")
        except SandboxGone:
            data = memoryview(b"")  # The command has ended with its sandbox, and its result is still to be had.
        if data and (self._has_fed or not is_stdin_open):
            raise SandboxPolicyError(
                "input needs an open stdin=PIPE, and can be given only to the first communicate()."
            )
        self._has_fed = True
        return data

    def _ended_result(self) -> SandboxResult:
        result = self.poll()
        assert result is not None
        return result

    def _result_with_output(self) -> SandboxResult:
        self._result = None
        result = self._ended_result()
        if self._session.output.limit_bytes is not None:
            # The limit counts as enforced only here, since output that a caller reads for itself is not bounded.
            result.enforced["output_bytes"] = "watchdog"
        return result


def seconds_to_wait(timeout: float | str | None) -> float | None:
    """A number is taken as `subprocess` takes it, so 0 only looks. Text is a time such as `90s`."""
    if isinstance(timeout, str):
        try:
            return None if timeout.strip().lower() in NO_LIMIT else parse_time(timeout)
        except SandboxPolicyError as error:
            raise SandboxPolicyError(f"timeout: {error}") from None
    if timeout is None or timeout == math.inf:
        return None
    return max(checked_number("timeout", timeout, -math.inf, _LONGEST_WAIT_S, whole=False), 0)


def check_callable(name: str, function: object, of_what: str) -> None:
    if function is not None and not callable(function):
        raise SandboxPolicyError(f"{name} must be a function of {of_what}, not {function!r}.")


def guarded(on_event: OnEvent) -> OnEvent:
    """A callback that fails is logged, and does no harm to the run."""

    def call(event: Event) -> object:
        try:
            return calling_back(on_event, event)
        except Exception:
            _log_failed_callback()
            return None

    return call


async def dispatch_async(next_event: Callable[[], Awaitable[Event | None]], on_event: OnEvent) -> None:
    """Hand each event to the callback, which may be a coroutine function, until the next event is None."""
    while True:
        event = await next_event()
        if event is None:
            return
        try:
            outcome = on_event(event)
            if isinstance(outcome, Awaitable):
                await outcome
        except Exception:
            _log_failed_callback()


def _log_failed_callback() -> None:
    import logging

    logging.getLogger("governor").exception("on_event failed. The run goes on.")
