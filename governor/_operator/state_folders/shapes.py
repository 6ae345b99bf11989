"""Checks on a delegate's answers, so that one user's malformed file can't break a table or a scrape for everyone.

Each function gives the value in its proper type, or raises ValueError or TypeError.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from governor._operator.state_folders.base import Lost, Page, StateSurvey
from governor._operator.state_folders.readings import POOL_READINGS, Reading, Status
from governor._state.history import HistoryCursor, Record, parse_record
from governor._verdict.evidence import UNKNOWN_USAGE

_Check = Callable[[Any], bool]


def _is_figure(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1 << 64


def _is_time(value: Any) -> bool:
    return _is_figure(value) and value < 1e11


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _or_none(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _list_of(check: _Check) -> _Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _values(check: _Check) -> _Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _fields(needed: dict[str, _Check], optional: dict[str, _Check] | None = None) -> _Check:
    checks = needed | (optional or {})
    return lambda value: (
        isinstance(value, dict)
        and value.keys() >= needed.keys()
        and all(checks[key](value[key]) for key in value.keys() & checks.keys())
    )


_TEXT_OR_NONE, _FIGURE_OR_NONE = _or_none(_is_text), _or_none(_is_figure)
_is_status: _Check = _fields(
    {
        **dict.fromkeys(("run_id", "agent", "backend", "state"), _is_text),
        **dict.fromkeys(("pool", "command"), _TEXT_OR_NONE),
        "started_at": _is_time,
        "limits": _values(_is_figure),
    },
    {
        **dict.fromkeys(("sandbox", "unit"), _TEXT_OR_NONE),
        **dict.fromkeys(("duration_s", "memory_bytes", "tasks", "idle_s", "waited_s"), _FIGURE_OR_NONE),
        **dict.fromkeys(("held_for_s", "memory_reserved_bytes", "memory_lent_bytes"), _FIGURE_OR_NONE),
        "enforced": _values(_is_text),
        "usage": _fields(dict.fromkeys(UNKNOWN_USAGE, _FIGURE_OR_NONE)),
        "hits": _list_of(_fields({"limit": _is_text, "owner": _is_text, "count": _is_figure, "at_s": _is_figure})),
        "denied": _list_of(_fields({"host": _is_text, "port": _is_figure, "count": _is_figure})),
        "allow_hosts": _list_of(_is_text),
        "host_ports": _list_of(_is_figure),
        "commands": _list_of(lambda command: _is_status(command) and "commands" not in command),
        "background": _list_of(
            _fields({"run_id": _is_text, "pid": _is_figure, "name": _is_text, "memory_bytes": _FIGURE_OR_NONE})
        ),
    },
)
_is_waiter = _fields(
    {
        **dict.fromkeys(("run_id", "agent", "command"), _TEXT_OR_NONE),
        "pool": _is_text,
        "state": lambda state: state == "waiting",
        "pid": _is_figure,
        "waiting_since": _is_time,
        "limits": _values(_FIGURE_OR_NONE),
    },
    dict.fromkeys(("commands", "background", "usage", "hits", "memory_bytes", "tasks", "duration_s"), lambda _: False),
)


def _checked(value: Any, check: _Check, what: str) -> Any:
    if not check(value):
        raise ValueError(f"not {what}")
    return value


def status(value: Any) -> Status:
    checked: Status = _checked(value, _is_status, "a run's status")
    return checked


def survey(value: Any) -> StateSurvey:
    entries, waiters, pools, drained = value
    _checked(pools, _values(_fields(dict.fromkeys(POOL_READINGS, _list_of(_FIGURE_OR_NONE)))), "pools")
    return StateSurvey(
        list(map(status, entries)),
        _checked(waiters, _list_of(_is_waiter), "a queue"),
        {name: {limit: Reading(*use[limit]) for limit in POOL_READINGS} for name, use in pools.items()},
        _checked(drained, _list_of(_is_text), "names"),
    )


def lost(value: Any) -> list[Lost]:
    return [Lost(status(run), list(map(_record, records))) for run, records in value]


def cursor(value: Any) -> HistoryCursor:
    return HistoryCursor(*_checked(value, _list_of(lambda part: type(part) is int), "a place in the history"))


def page(value: Any) -> Page:
    records, end, *counts, is_last = value
    missed, damaged = _checked(counts, _list_of(_is_figure), "counts")
    return Page(list(map(_record, records)), cursor(end), missed, damaged, bool(is_last))


def _record(value: Any) -> Record:
    record: Record = _checked(parse_record(json.dumps(value).encode()), bool, "a record")
    return record
