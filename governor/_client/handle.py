"""What the blocking and the asyncio handle have in common."""

from __future__ import annotations

import os
import signal

from governor._client.session import Session
from governor.errors import SandboxNotAvailable, SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeAlias

    from governor._client.arguments import Arguments
    from governor._client.streams import Streams
    from governor.pool import Pool
    from governor.result import BudgetWarning, LimitHit, SandboxResult

    Event: TypeAlias = LimitHit | BudgetWarning
    OnEvent: TypeAlias = Callable[[Event], object]


class Handle:
    def __init__(self, arguments: Arguments, streams: Streams, pool: Pool | None, on_event: OnEvent | None):
        if os.name == "nt":
            raise SandboxNotAvailable("Live handles need Linux or macOS. On Windows, use run_sandboxed.")
        if on_event is not None and not callable(on_event):
            raise SandboxPolicyError(f"on_event must be a function of one event, not {on_event!r}.")
        self._session = Session(arguments, streams, pool)
        self._argv = list(map(os.fsdecode, arguments.argv))
        self._on_event = on_event
        self._is_output_bounded = arguments.policy.output_bytes is not None
        self._has_ended = False
        self._result: SandboxResult | None = None

    @property
    def run_id(self) -> str:
        return self._session.run_id

    @property
    def pid(self) -> int:
        """The agent's main process, as the caller sees it, also under bubblewrap."""
        return self._session.facts["pid"]  # type: ignore[no-any-return]

    @property
    def unit(self) -> str | None:
        return self._session.facts["unit"]  # type: ignore[no-any-return]

    @property
    def cgroup(self) -> str | None:
        """The folder of the cgroup that carries the limits."""
        return self._session.facts["cgroup"]  # type: ignore[no-any-return]

    def poll(self) -> SandboxResult | None:
        """The result, or None while the run lives."""
        if self._result is None and self._has_ended:
            self._result = self._session.result()
        return self._result

    def send_signal(self, number: int) -> None:
        """Signal the main process. Like the next two, it does nothing once the run has ended."""
        if not isinstance(number, int) or number not in signal.valid_signals():
            raise SandboxPolicyError(f"{number!r} is not a signal. Pass one such as signal.SIGINT.")
        self._session.tell("signal", int(number))

    def terminate(self) -> None:
        """SIGTERM to the whole tree, and SIGKILL after the grace."""
        self._session.tell("terminate")

    def kill(self) -> None:
        """SIGKILL to the whole tree, at once."""
        self._session.tell("kill")

    def _ended_result(self) -> SandboxResult:
        result = self.poll()
        assert result is not None
        return result

    def _result_with_output(self) -> SandboxResult:
        self._result = None
        result = self._ended_result()
        if self._is_output_bounded:
            result.enforced["output_bytes"] = "watchdog"  # only now: what a caller reads for itself is not bounded
        return result


def log_failed_callback() -> None:
    import logging

    logging.getLogger("governor").exception("on_event failed. The run goes on.")
