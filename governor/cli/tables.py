"""How the operator's commands print. Every cell is plain text: no name is ever read as markup or an escape code."""

from __future__ import annotations

import io
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from governor._operator.state_folders.readings import Reading, Status
from governor._policy.quantities import format_size, format_time
from governor._text.names import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

Cell = str | tuple[str, str]  # A cell is text, or text and its style.
Row = dict[str, Cell]  # The key is the column's title.

UNKNOWN = "-"
TITLES = {"memory": "MEMORY", "pids": "TASKS", "cpu_time": "CPU TIME", "wall_time": "TIME", "disk": "WRITTEN"}
_FORMATS: dict[str, Callable[[float], str]] = {
    "memory": format_size,
    "pids": "{:.0f}".format,
    "cpu_time": format_time,
    "wall_time": format_time,
    "disk": format_size,
}
# These columns may be cut down to this width, and share any room that is left in this order. Ids may be cut because a
# prefix still names the run.
_MAY_BE_CUT = {"AGENT": 10, "USER": 8, "POOL": 8, "MESSAGE": 24, "COMMAND": 14, "RUN": 8, "SANDBOX": 8}
_IDS = ("RUN", "SANDBOX")
_GAP = 2
_UNBOUNDED = 1_000_000


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_line(text: str) -> None:
    _tolerate_any_character()
    print(printable(text))


def console() -> Console:
    """Return a console for standard output. On a pipe nothing is cut or wrapped, so that grep finds it."""
    from rich.console import Console

    _tolerate_any_character()
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _UNBOUNDED)


def table(rows: Sequence[Row], titles: Sequence[str], width: int, spare: Sequence[str] = ()) -> Table:
    """Build a table with one line for each row, and only the columns that some row has.

    To fit the width, names are cut and the `spare` columns are dropped, first to last. An entry such as `TIME /` drops
    only the limits from that column. A column with nothing in it is dropped first, and one with a coloured cell last.
    """
    from rich.table import Table
    from rich.text import Text

    def text(cell: Cell) -> Text:
        return Text(printable(cell)) if isinstance(cell, str) else Text(printable(cell[0]), cell[1])

    columns = {
        title: [text(row.get(title, "")) for row in rows]
        for title in titles
        if not rows or any(title in row for row in rows)
    }

    def full(title: str) -> int:
        return max([len(title), *(cell.cell_len for cell in columns[title])])

    def worth(step: str) -> int:
        cells = columns.get(step, ())
        return 2 if any(cell.style for cell in cells) else int(not cells or any(c.plain.strip("- ") for c in cells))

    least = {title: min(full(title), _MAY_BE_CUT.get(title, _UNBOUNDED)) for title in columns}

    def room() -> int:
        return width + _GAP - sum(column + _GAP for column in least.values())

    for step in sorted(spare, key=worth):
        if room() >= 0 or (title := step.removesuffix(" /")) not in least:
            continue
        if title == step:
            del least[title]
        else:
            columns[title] = [cell if cell.style else Text(cell.plain.partition(" / ")[0]) for cell in columns[title]]
            least[title] = full(title)
    for title in _MAY_BE_CUT:
        if title in least:
            least[title] = min(full(title), least[title] + max(0, room()))
    built = Table(box=None, pad_edge=False, header_style="bold")
    for title, column in least.items():
        built.add_column(title, no_wrap=True, overflow="crop" if title in _IDS else "ellipsis", max_width=column)
    for cells in zip(*(columns[title] for title in least), strict=True):
        built.add_row(*cells)
    return built


def print_rows(rows: Sequence[Row], titles: Sequence[str], spare: Sequence[str] = ()) -> None:
    terminal = console()
    with terminal.capture() as captured:
        terminal.print(table(rows, titles, terminal.width, spare))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_table(titles: Sequence[str], rows: Sequence[Sequence[Cell]], spare: Sequence[str] = ()) -> None:
    """Print rows that are given as a cell for every column."""
    print_rows([dict(zip(titles, row, strict=True)) for row in rows], titles, spare)


def user_cell(status: Status) -> Row:
    """Return the USER cell. It is absent without --all-users."""
    return {"USER": status["user"]} if status.get("user") is not None else {}


def figure(limit: str, value: float | None) -> str:
    return UNKNOWN if value is None else _FORMATS[limit](value)


def limit_text(field: str, value: float | None) -> str:
    if value is None:
        return "no limit"
    if field.endswith("_bytes_per_s"):
        return f"{format_size(value)}/s"
    if field.endswith(("_bytes", "_size")):
        return format_size(value)
    return format_time(value) if field.endswith("_seconds") else f"{value:.10g}"


def use_cell(limit: str, reading: Reading) -> Cell:
    """Return a cell such as `41 MiB / 64 MiB`, in colour when the use is near the limit."""
    text = figure(limit, reading.used) + ("" if reading.limit is None else f" / {figure(limit, reading.limit)}")
    ratio = reading.ratio or 0
    return text, "red" if ratio >= 0.95 else "yellow" if ratio >= 0.8 else ""


def held_cell(count: int, longest_s: float | None) -> Cell:
    return f"{count:,} for up to {age(longest_s or 0)}", "yellow"


def age(seconds: float) -> str:
    """Format a duration as a whole number of one unit, to keep the column narrow."""
    unit, unit_s = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{max(0, seconds) // unit_s:.0f} {unit}"


def local_time(epoch_s: float, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(layout, time.localtime(epoch_s))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _tolerate_any_character() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
