"""Whether a container's program is started again after it has ended, and when."""

from __future__ import annotations

import os
import re

from governor._engine.fields import field
from governor._engine.record import Record
from governor._engine.times import NS_PER_S

_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 60
_STEADY_RUN_S = 10
_IDLE_END = re.compile(r"(?:^|[\s;&])((?:/\S*/)?(?:sleep (?:infinity|inf|[\d.]+[smhd]?)|tail -[fF] /dev/null))[\s;]*$")
_READERS_OF_INPUT = ("bash", "sh", "cat")


def is_to_restart(record: Record) -> bool:
    """Apply its restart policy."""
    policy = field(record.host_config, "RestartPolicy", dict)
    if policy.get("Name") == "on-failure":
        most = policy.get("MaximumRetryCount")
        return record.exit_code != 0 and (not most or record.restart_count < most)
    return policy.get("Name") in ("always", "unless-stopped")


def next_delay_s(record: Record, last_delay_s: float) -> float:
    """The delay doubles for as long as the program keeps ending soon after its start."""
    if not last_delay_s or record.finished_ns - record.started_ns > _STEADY_RUN_S * NS_PER_S:
        return _FIRST_DELAY_S
    return min(2 * last_delay_s, _LONGEST_DELAY_S)


def idle_program(record: Record) -> list[str] | None:
    """The program that does nothing but keep the container running, if its command ends in one.

    Under Docker that is PID 1, which an agent's `pkill sleep` or `kill -9 -1` can't end. Here it is an ordinary
    process, so the engine replaces it when a signal has ended it. What came before it in the command doesn't run again.
    """
    if record.host_config.get("Init"):  # Then it is an ordinary process under Docker too.
        return None
    match = _IDLE_END.search(" ".join(record.argv))
    if match:
        return match[1].split()
    last_word = record.argv[-1]
    waits_for_input = record.config["OpenStdin"] or record.config["Tty"]
    return [last_word] if waits_for_input and os.path.basename(last_word) in _READERS_OF_INPUT else None
