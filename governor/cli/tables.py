"""How the operator's commands print. Every cell is plain text: no name is ever read as markup or an escape code."""

from __future__ import annotations

import io
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from governor._service.readings import Reading
from governor._values.names import printable
from governor._values.quantities import format_size, format_time

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

Cell = str | tuple[str, str]  # text, or text and its style

UNKNOWN = "-"
TITLES = {"memory": "MEMORY", "pids": "TASKS", "cpu_time": "CPU TIME", "wall_time": "TIME", "disk": "WRITTEN"}
_FORMATS: dict[str, Callable[[float], str]] = {
    "memory": format_size,
    "pids": "{:.0f}".format,
    "cpu_time": format_time,
    "wall_time": format_time,
    "disk": format_size,
}
# These may be cut, down to this width, and get what room is left in this order. An id's prefix still names its run.
_MAY_BE_CUT = {"AGENT": 12, "POOL": 8, "MESSAGE": 24, "COMMAND": 16, "RUN": 8}
_GAP = 2
_UNBOUNDED = 1_000_000


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_line(text: str) -> None:
    _tolerate_any_character()
    print(printable(text))


def console() -> Console:
    """On a pipe nothing is cut or wrapped, so that grep finds it."""
    from rich.console import Console

    _tolerate_any_character()
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _UNBOUNDED)


def table(titles: Sequence[str], rows: Sequence[Sequence[Cell]], width: int, spare: Sequence[str] = ()) -> Table:
    """One line a row. To fit the width, names are cut and the `spare` columns are left out, first to last."""
    from rich.table import Table
    from rich.text import Text

    texts = [[Text(printable(c)) if isinstance(c, str) else Text(printable(c[0]), c[1]) for c in row] for row in rows]
    widths = {title: max([len(title), *(row[i].cell_len for row in texts)]) for i, title in enumerate(titles)}
    least = {title: min(full, _MAY_BE_CUT.get(title, full)) for title, full in widths.items()}

    def room() -> int:
        return width + _GAP - sum(column + _GAP for column in least.values())

    for title in spare:
        if room() < 0:
            least.pop(title, None)
    for title in _MAY_BE_CUT:
        if title in least:
            least[title] = min(widths[title], least[title] + max(0, room()))
    built = Table(box=None, pad_edge=False, header_style="bold")
    for title, column in least.items():
        built.add_column(title, no_wrap=True, overflow="crop" if title == "RUN" else "ellipsis", max_width=column)
    for row in texts:
        built.add_row(*(text for title, text in zip(titles, row, strict=True) if title in least))
    return built


def print_table(titles: Sequence[str], rows: Sequence[Sequence[Cell]], spare: Sequence[str] = ()) -> None:
    terminal = console()
    with terminal.capture() as captured:
        terminal.print(table(titles, rows, terminal.width, spare))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def figure(limit: str, value: float | None) -> str:
    return UNKNOWN if value is None else _FORMATS[limit](value)


def limit_text(field: str, value: float | None) -> str:
    if value is None:
        return "no limit"
    if field.endswith(("_bytes", "_size")):
        return format_size(value)
    return format_time(value) if field.endswith("_seconds") else f"{value:.10g}"


def use_cell(limit: str, reading: Reading) -> Cell:
    """`41 MiB / 64 MiB`, in colour when that is near."""
    text = figure(limit, reading.used) + ("" if reading.limit is None else f" / {figure(limit, reading.limit)}")
    ratio = reading.ratio or 0
    return text, "red" if ratio >= 0.95 else "yellow" if ratio >= 0.8 else ""


def local_time(epoch_s: float, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(layout, time.localtime(epoch_s))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _tolerate_any_character() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
