"""What a terminal would show for a stream of text: an endless screen, on which a progress bar overwrites itself."""

from __future__ import annotations

import re

# Every repeat stops at the next ESC, so no output can make the search quadratic.
_IGNORED = re.compile(
    r"""
      \x1b \[ [0-?]* [ -/]* [@HIL-~]                    # colours, modes, and moves to a row of a real screen
    | \x1b [\]PX^_] [^\x07\x1b\n]* (?: \x07 | \x1b\\ )  # titles, links and images
    | \x1b (?! \[ \d{0,4} [A-GJK] ) [ -/]* [0-~]?       # the short ones, and one that was cut off
    | [\x07\x0e\x0f]                                    # the bell, and shifts of character set
    """,
    re.VERBOSE,
)
_MOVES = re.compile(r"(\r|\x08|\n|\x1b\[\d{0,4}[A-GJK])")
_MOST_ROWS_UP = 200  # A real terminal can't reach what has scrolled out of its window either.


def shown_on_terminal(text: str) -> str:
    text = _IGNORED.sub("", text).replace("\r\n", "\n")
    if not any(sign in text for sign in "\r\b\x1b"):
        return text
    screen = _Screen()
    for index, part in enumerate(_MOVES.split(text)):
        if index % 2:
            screen.move(part[-1], int(part[2:-1] or 0))
        elif part:
            screen.write(part)
    return screen.text()


class _Screen:
    def __init__(self) -> None:
        self._scrolled: list[str] = []
        self._rows: list[list[str]] = [[]]
        self._row = self._column = 0

    def text(self) -> str:
        return "\n".join([*self._scrolled, *map("".join, self._rows)])

    def write(self, text: str) -> None:
        row = self._rows[self._row]
        row += " " * (self._column - len(row))
        row[self._column : self._column + len(text)] = text
        self._column += len(text)

    def move(self, code: str, number: int) -> None:
        """`code` is a control character, or the last letter of an escape sequence."""
        steps, row = max(number, 1), self._rows[self._row]
        furthest = len(row) + 80  # It bounds the blanks that a few bytes of input can ask for.
        if code in "\r\nEF":
            self._column = 0
        if code == "\n":
            self._next_row()
        elif code in "AF":
            self._row = max(self._row - steps, 0)
        elif code in "BE":
            self._row = min(self._row + steps, len(self._rows) - 1)
        elif code in "\bD":
            self._column = max(self._column - steps, 0)
        elif code in "CG":
            self._column = min(self._column + steps if code == "C" else steps - 1, furthest)
        elif code == "K" and number == 1:
            row[: self._column + 1] = " " * min(self._column + 1, len(row))
        elif code == "K" or (code == "J" and number == 0):  # What `clear` wipes would be in the scrollback.
            del row[0 if number else self._column :]
            if code == "J":
                del self._rows[self._row + 1 :]

    def _next_row(self) -> None:
        if self._row + 1 == len(self._rows):
            self._rows.append([])
        if len(self._rows) > _MOST_ROWS_UP:
            self._scrolled.append("".join(self._rows.pop(0)))
        else:
            self._row += 1
