"""How `run` and `exec` end: the message, the file of `--result`, and the exit status."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from governor._policy.hosts import entry_for, forbidden_kind
from governor._policy.news import has_news
from governor._state.named_files import Grants, destination_of, open_destination
from governor._text.warnings import say
from governor.cli import OWN_FAILURE, complain
from governor.errors import EXPECTED, OutsideViewError, SandboxPolicyError

# A result as `SandboxResult.to_dict` gives it. Importing that class would take a fifth of a short command's time.
Report: TypeAlias = dict[str, Any]

EXIT_STATUSES = (
    "It exits with the command's code, 128+N for signal N, 124 for a timeout, 125 for a failure of its own, "
    "126 for a command that can't be run and 127 for one that isn't found."
)
_TIMED_OUT, _CANNOT_RUN, _NOT_FOUND = 124, 126, 127
_SIGINT, _SIGPIPE = 2, 13
_MOST_NAMED = 10


def conclude(
    attend: Callable[[], tuple[Report, int | None]],
    program: str,
    result_path: str | None,
    find_policy: Callable[[], Grants],
) -> int:
    """`attend` runs the program, and gives its report and the signal that told us to stop, if one did."""
    if result_path is not None:
        _check_writable(result_path)
    try:
        policy = find_policy()
    except Exception:
        # Nothing tells which links an agent could have made, so none is followed.
        if result_path is not None:
            with suppress(OSError):
                _empty(result_path, os.path.abspath(result_path))
        raise
    destination = None
    if result_path is not None:
        destination = destination_of(result_path, policy)
        _empty(result_path, destination)
    try:
        report, stop_signal = attend()
    except OSError as error:
        if error.filename != program and not isinstance(error, OutsideViewError):
            raise
        complain(error)
        if error.strerror == os.strerror(errno.ENOENT) and "/" not in program:
            complain("No such program is on the PATH. Install it, or give its whole path.")
        return _NOT_FOUND if error.errno in (None, errno.ENOENT) else _CANNOT_RUN
    if _is_worth_telling(report):
        complain(report["message"])
    if report["denied"]:
        say(_how_to_allow(report["denied"]))
    if report["snapshot"]:
        from governor.cli.changes import tell_of_changes

        with suppress(*EXPECTED):  # The status must stay the command's.
            tell_of_changes(report["snapshot"], policy.bind_rw)
    if result_path is not None:
        _write_result(result_path, destination, report)
    return _exit_status(report, stop_signal)


def _how_to_allow(denied: list[dict[str, Any]]) -> str:
    import shlex

    entries = list(dict.fromkeys(entry_for(denial["host"], denial["port"]) for denial in denied))
    more = f", and {len(entries) - _MOST_NAMED} more" if len(entries) > _MOST_NAMED else ""
    text = f"It was refused {', '.join(entries[:_MOST_NAMED])}{more}."
    for denial in denied:
        if not forbidden_kind(denial["host"]):
            entry = shlex.quote(entry_for(denial["host"], denial["port"]))
            return f"{text} To allow a host, pass --allow-host {entry}, or add it to a profile's allow_hosts."
    return text


def _is_worth_telling(report: Report) -> bool:
    if report["outcome"] not in ("exited", "signaled") or (report["denied"] and not report["ok"]):
        return True
    if report["message"].endswith(f"lists them as {report['run_id']}."):  # Its changes are not yet a snapshot.
        return True
    if any(hit["limit"] == "memory" for hit in report["hits"]):  # The program may not say why its child was killed.
        return True
    # Shells are silent on these two signals, so only a further sentence is worth printing.
    if -report["exit_code"] in (_SIGINT, _SIGPIPE) and ". " not in report["message"]:
        return False
    # A sandbox gives its news, as of a server that a limit killed, only once.
    may_have_news = report["sandbox"] is not None or report["isolation"] != "none"
    return may_have_news and has_news(report["message"], report["exit_code"], report["duration_s"])


def _exit_status(report: Report, stop_signal: int | None) -> int:
    if report["outcome"] == "wall_time":
        return _TIMED_OUT
    if report["outcome"] == "lost":
        return OWN_FAILURE
    if report["outcome"] == "cancelled" and stop_signal:
        return 128 + stop_signal
    exit_code: int = report["exit_code"]
    return exit_code if exit_code >= 0 else 128 - exit_code


def _check_writable(path: str) -> None:
    if os.path.exists(path):
        is_writable = os.access(path, os.W_OK) and not os.path.isdir(path)
    else:
        folder = os.path.dirname(path) or "."
        is_writable = bool(path) and os.path.isdir(folder) and os.access(folder, os.W_OK)
    if not is_writable:
        raise SandboxPolicyError(
            f"--result: {path!r} can't be written. Name a file in a folder that exists and is yours."
        )


def _empty(path: str, destination: str | None) -> None:
    """Otherwise an earlier run's verdict would pass for that of one that has none."""
    if os.path.isfile(path):
        flags = os.O_WRONLY | os.O_TRUNC
        os.close(os.open(path, flags) if destination is None else open_destination(destination, flags))


def _write_result(path: str, destination: str | None, report: Report) -> None:
    import json

    from governor.result import result_from

    def opener(path: str, flags: int) -> int:
        return (
            os.open(path, flags, 0o666) if destination is None else open_destination(destination, flags, replaces=True)
        )

    try:
        with open(path, "w", opener=opener) as file:
            file.write(json.dumps(result_from(report, b"", b"").to_dict()) + "\n")
    except OSError as error:
        error.filename = path
        raise
