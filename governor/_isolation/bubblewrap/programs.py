"""Checking that a program, its symlinks and its interpreter are all in a view, before anything starts."""

from __future__ import annotations

import errno
import os

from governor._isolation.bubblewrap.view import View
from governor._linux.program import candidates, interpreter_of, missing_interpreter
from governor.errors import OutsideViewError

_MOST_INTERPRETERS = 5


def check_program(view: View, name: str, search_path: str, folder: str, depth: int = 0) -> None:
    paths = _candidates(view, name, search_path, folder)
    # PATH's folders outside the view don't exist in there. A broken link in one that does is an error to report.
    path = next((path for path in paths if not view.hidden_part(os.path.dirname(path))), None)
    path = path or next((path for path in paths if not view.hidden_part(path)), paths[0])
    hint = ", or use policy.with_python()" if os.path.basename(path).startswith("python") else ""
    view.require(path, "The interpreter" if depth else "The program", hint)
    words = interpreter_of(view.on_host(path)) if depth < _MOST_INTERPRETERS else []
    if words:
        if not os.path.exists(view.on_host(os.path.join(folder, words[0]))):
            raise missing_interpreter(words[0], name)
        check_program(view, os.path.join(folder, words[0]), search_path, folder, depth + 1)
    if len(words) == 2 and os.path.basename(words[0]) == "env":
        try:
            check_program(view, words[1], search_path, folder, depth + 1)
        except OutsideViewError:
            raise
        except OSError:
            pass  # It is nowhere, and env will say so just as it does outside.


def _candidates(view: View, name: str, search_path: str, start: str) -> list[str]:
    """As `candidates`, by the paths of the sandbox."""
    paths, refusal = [], errno.ENOENT
    for path in (os.path.join(start, folder, name) for folder in ([""] if "/" in name else search_path.split(":"))):
        try:
            next(candidates(os.fsencode(view.on_host(path)), {}))
            paths.append(path)
        except OSError as error:
            if "/" in name or os.path.exists(view.on_host(path)):
                refusal = error.errno or refusal
    if not paths:
        raise OSError(refusal, os.strerror(refusal), name)
    return paths
