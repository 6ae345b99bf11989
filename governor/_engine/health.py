"""A container's health check, which runs as a command in its sandbox."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from typing import TYPE_CHECKING

from governor._client.streams import STDOUT
from governor._engine.fields import Json
from governor._engine.program import exit_code_of
from governor._engine.times import NS_PER_S, rfc3339
from governor.errors import EXPECTED, SandboxGone
from governor.sandbox_async import AsyncSandbox

if TYPE_CHECKING:
    from governor._engine.container import Container

_USUAL = {"Interval": 30 * NS_PER_S, "Timeout": 30 * NS_PER_S, "StartPeriod": 0, "StartInterval": 5 * NS_PER_S}
_USUAL_RETRIES = 3
_MOST_OUTPUT_BYTES = 4096
_KEPT_CHECKS = 5


def has_health_check(config: Json) -> bool:
    test = config.get("Healthcheck", {}).get("Test")
    return bool(test) and test[0] != "NONE"


class Health:
    def __init__(self, container: Container) -> None:
        self.status = "starting"
        self._container = container
        self._settings = _USUAL | {"Retries": _USUAL_RETRIES}
        self._settings |= {name: value for name, value in container.record.config["Healthcheck"].items() if value}
        self._failures = 0
        self._checks: deque[Json] = deque(maxlen=_KEPT_CHECKS)

    def shown(self) -> Json:
        return {"Status": self.status, "FailingStreak": self._failures, "Log": list(self._checks)}

    async def watch(self, sandbox: AsyncSandbox) -> None:
        while True:
            interval_ns = self._settings["StartInterval" if self._is_starting_up() else "Interval"]
            await asyncio.sleep(interval_ns / NS_PER_S)
            is_excused = self._is_starting_up()
            began_ns = time.time_ns()
            try:
                exit_code, output = await self._check(sandbox)
            except SandboxGone:
                return
            except EXPECTED as error:
                exit_code, output = -1, str(error)
            times = {"Start": rfc3339(began_ns), "End": rfc3339(time.time_ns())}
            self._checks.append(times | {"ExitCode": exit_code, "Output": output})
            if exit_code == 0:
                self._failures = 0
                self._become("healthy")
            elif not is_excused:
                self._failures += 1
                if self._failures >= self._settings["Retries"]:
                    self._become("unhealthy")

    def _is_starting_up(self) -> bool:
        age_ns = time.time_ns() - self._container.record.started_ns
        return self.status == "starting" and age_ns < self._settings["StartPeriod"]

    async def _check(self, sandbox: AsyncSandbox) -> tuple[int, str]:
        kind, *argv = self._container.record.config["Healthcheck"]["Test"]
        result = await sandbox.run(
            ["/bin/sh", "-c", *argv] if kind == "CMD-SHELL" else argv,
            user=self._container.user,
            stderr=STDOUT,
            timeout=self._settings["Timeout"] / NS_PER_S,
            output_bytes=_MOST_OUTPUT_BYTES,
            grace_seconds=0,
        )
        if result.timed_out:
            return -1, f"Health check exceeded timeout ({self._settings['Timeout'] / NS_PER_S:g}s)"
        self._container.note_result(result)
        return exit_code_of(result), result.stdout.decode(errors="replace")

    def _become(self, status: str) -> None:
        if status != self.status:
            self.status = status
            self._container.announce(f"health_status: {status}")
