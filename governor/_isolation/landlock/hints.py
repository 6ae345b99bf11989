"""Saying that Landlock is why a command failed. Whatever it refuses, a program sees only "Permission denied"."""

from __future__ import annotations

import os

from governor._isolation.landlock import abi
from governor._isolation.landlock.view import LandlockView
from governor._text.names import printable

_REFUSED = ("permission denied", "eacces", "accessdenied")
_ABOUT_SOCKETS = ("socket", "listen", "connect", "dial ", "/dev/tcp/")
_UNREACHED = (
    *("failed to connect", "couldn't connect", "could not resolve host", "unable to resolve host"),
    *("temporary failure in name resolution", "temporary failure resolving", "eai_again", "unknownhostexception"),
)
_SEPARATORS = str.maketrans(dict.fromkeys("'\"`\u2018\u2019\u201c\u201d:;,()[]<>=\t\0", " "))
_MOST_LINES = 20
_MOST_WORDS = 24


def hints_for(error_output: bytes, view: LandlockView, folder: str, version: int, deny_network: bool) -> list[str]:
    """Whole sentences. The output is the agent's, so a path that it names is checked against the view."""
    text = os.fsdecode(error_output)
    lower = text.lower()
    refusals = [line for line in text.splitlines()[::-1] if any(map(line.lower().__contains__, _REFUSED))]
    socket_was_refused = bool(refusals) and any(map(lower.__contains__, _ABOUT_SOCKETS))
    is_unreached = any(map(lower.__contains__, _UNREACHED))
    if (refusals or is_unreached) and (sockets := view.bound_sockets()):
        fix = "this kernel needs bubblewrap for that" if version < abi.SOCKET_PATHS else "put it in bind_rw"
        names_a_file = any("/" in line for line in refusals)
        if socket_was_refused or not names_a_file or any(path in text for path in sockets):
            return [printable(f"Landlock refuses connections to the socket {sockets[0]}, which is in bind_ro: {fix}.")]
    for line in refusals[:_MOST_LINES]:
        program, colon, rest = line.partition(": ")
        for word in (rest if colon and " " not in program else line).translate(_SEPARATORS).split()[:_MOST_WORDS]:
            if "/" in word and (hint := _about_path(os.path.normpath(os.path.join(folder, word)), view)):
                return [printable(hint)]
    hints = []
    if deny_network and (socket_was_refused or is_unreached):
        hints.append(
            "Under Landlock, deny_network refuses IP sockets, loopback included: "
            "even a local server needs deny_network=False."
        )
    if socket_was_refused and version < abi.SOCKET_PATHS and (not deny_network or "unix" in lower):
        hints.append("On this kernel, Landlock isolation refuses every Unix socket but a socketpair.")
    if version < abi.MOVES and "cross-device link" in lower:
        hints.append("On this kernel, Landlock can't rename or link a file into another folder: copy it.")
    return hints


def _about_path(path: str, view: LandlockView) -> str | None:
    parent = os.path.dirname(path)
    if view.is_writable(path) or path.startswith("/proc/") or not os.path.isdir(parent):
        return None
    if not view.hidden_part(path):
        may_write = os.access(path if os.path.exists(path) else parent, os.W_OK)
        return f"{path} is read-only in the sandbox: to write there, put it in bind_rw." if may_write else None
    if {path, parent} & {"/tmp", "/var/tmp"}:
        return "Under Landlock, /tmp and /var/tmp are refused: use $TMPDIR, which is private."
    return f"{path} is outside the sandbox's view, so Landlock refused it: bind it with bind_ro or bind_rw."
