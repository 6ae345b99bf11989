"""Showing a patch on a terminal: coloured, paged, and with the agent's control characters spelt out."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import IO

from governor._git.program import git
from governor._text.names import printable

_HEADER = "1"  # These are git's own colours.
_HUNK = "36"
_BY_SIGN = {"+": "32", "-": "31"}


def show(file: IO[bytes], is_patch: bool) -> None:
    if not sys.stdout.isatty():
        shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.flush()
        return
    lines: Iterable[str] = map(_harmless, iter(functools.partial(file.readline, 1 << 20), b""))
    if is_patch and not os.environ.get("NO_COLOR"):
        lines = _coloured(lines)
    pager = _pager()
    if not (os.fstat(file.fileno()).st_size and pager and shutil.which(pager.split()[0])):
        sys.stdout.writelines(line + "\n" for line in lines)
        sys.stdout.flush()
        return
    env = {"LESS": "FRX", **os.environ}
    # The user may leave the pager before the end.
    with (
        contextlib.suppress(BrokenPipeError),
        subprocess.Popen(pager, shell=True, stdin=subprocess.PIPE, env=env) as process,
    ):
        assert process.stdin
        process.stdin.writelines(f"{line}\n".encode() for line in lines)


def _harmless(line: bytes) -> str:
    return "\t".join(map(printable, line.removesuffix(b"\n").decode(errors="replace").split("\t")))


def _coloured(lines: Iterable[str]) -> Iterator[str]:
    is_header = False
    for line in lines:
        is_header = line.startswith("diff --git ") or (is_header and not line.startswith("@@"))
        if is_header:
            code: str | None = _HEADER
        else:
            code = _HUNK if line.startswith("@@") else _BY_SIGN.get(line[:1])
        yield f"\x1b[{code}m{line}\x1b[m" if code and line else line


def _pager() -> str:
    """The one that git would use. It is asked outside any repository, whose settings an agent may have written."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("GIT_") or name == "GIT_PAGER"
    }
    try:
        return git("var", "GIT_PAGER", env=variables).decode().strip()
    except OSError:
        return ""
