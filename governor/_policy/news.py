"""Whether a result's message is worth showing beside its exit code."""

from __future__ import annotations

from governor._policy.quantities import format_time


def has_news(message: str, exit_code: int, duration_s: float) -> bool:
    """Whether the message says more than the exit code does."""
    return message not in ("", f"Exited with code {exit_code} after {format_time(duration_s)}.")
