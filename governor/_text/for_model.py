"""A command's output as plain text of a bounded length, for a model to read."""

from __future__ import annotations

import re

from governor._text.screen import shown_on_terminal

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain_text(data: bytes) -> str:
    """Text with no control character but tabs and newlines. What can't be shown becomes U+FFFD."""
    return _CONTROLS.sub("\ufffd", shown_on_terminal(data.decode(errors="replace")))


def cut_in_middle(text: str, most_chars: int) -> str:
    """Its start and its end, and between them a note of how much is missing, if there is room for one."""
    if len(text) <= most_chars:
        return text
    kept = most_chars - len(_gap(len(text)))
    if kept < 0:
        return text[:most_chars]
    return text[: kept // 2] + _gap(len(text) - kept) + text[len(text) - (kept - kept // 2) :]


def _gap(chars: int) -> str:
    return f"\n[... {chars:,} characters cut ...]\n"


def tool_reply(stdout: bytes, stderr: bytes, ending: str, most_chars: int) -> str:
    """The ending is cut last, and a flood on one stream leaves the other half of the room."""
    out, err = plain_text(stdout), plain_text(stderr)
    label = "[stderr]\n" if err else ""
    whole = _as_lines(out, label + err, ending)
    if len(whole) <= most_chars:
        return whole
    room = most_chars - len(ending) - len(label) - len("\n\n")
    if room <= 0:
        return cut_in_middle(ending or whole, most_chars)
    out = cut_in_middle(out, max(room // 2, room - len(err)))
    return _as_lines(out, label + cut_in_middle(err, room - len(out)), ending)


def _as_lines(*parts: str) -> str:
    text = ""
    for part in filter(None, parts):
        text += "\n" + part if text and not text.endswith("\n") else part
    return text
