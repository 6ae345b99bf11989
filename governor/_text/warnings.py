"""Saying, once for each process, what this host won't enforce."""

from __future__ import annotations

from collections.abc import Callable

_said: dict[str, object] = {}
_sinks: list[Callable[[str], None]] = []


def warn_of(unenforced: dict[str, str], fallback_reason: str | None = None) -> None:
    """`unenforced` gives a sentence for each limit."""
    news = {name: why for name, why in unenforced.items() if _is_new(why)}
    if fallback_reason is not None and _is_new("fallback"):
        gaps = {
            "cpu_cores": ", and cpu_cores is not enforced",
            "pool": ", and a pool's tasks and cores are not limited",
        }
        also = "".join(gap for name, gap in gaps.items() if news.pop(name, None))
        cause = fallback_reason.partition(". ")[0].rstrip(".")
        say(
            f"Using the portable backend, so a watchdog and not the kernel holds memory and tasks{also}. "
            f"{cause}. Run `governor doctor` for the fix."
        )
    for why in news.values():
        say(why)


def redirect(sink: Callable[[str], None]) -> None:
    """For the command, which prints them itself and so need not import `logging`."""
    _sinks[:] = [sink]


def _is_new(key: str) -> bool:
    token = object()
    return _said.setdefault(key, token) is token


def say(text: str) -> None:
    if _sinks:
        _sinks[0](text)
    else:
        import logging

        logging.getLogger("governor").warning("%s", text)
