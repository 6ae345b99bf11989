"""Noticing that `python3` in the sandbox won't be the caller's, which a shell would pass over in silence."""

from __future__ import annotations

import os
from collections.abc import Callable


def venv_warning(search_path: str, is_in_view: Callable[[str], bool]) -> str | None:
    """A warning if the first `python3` on PATH belongs to a venv or a conda environment, and is out of view."""
    for folder in search_path.split(":"):
        if folder.startswith("/") and os.path.exists(python := f"{folder}/python3"):
            prefix = os.path.dirname(folder.rstrip("/"))
            is_environment = os.path.exists(f"{prefix}/pyvenv.cfg") or os.path.isdir(f"{prefix}/conda-meta")
            if not is_environment or is_in_view(python):
                return None
            return (
                f"The active environment {prefix}, or its interpreter, is outside the sandbox's view, so `python3` "
                f"in there is another Python. Bind both with policy.with_python({python!r}), or --python {python}."
            )
    return None


def may_start_python(argv: list[bytes]) -> bool:
    """Whether a command line names Python or one of its usual tools, so that the warning is worth giving."""
    # A program that is given by its path is not looked up on PATH.
    bare = [word for word in b" ".join(argv).replace(b";", b" ").split() if b"/" not in word]
    words = b" ".join(bare).translate(_ONLY_LETTERS).split()
    return not {b"python", b"pip", b"pytest"}.isdisjoint(words)


_ONLY_LETTERS = bytes(byte if bytes([byte]).isalpha() else ord(" ") for byte in range(256))
