"""Working on files that belong to an image's users.

For a caller who isn't root, those have subordinate ids, and can be read or removed only from inside a user namespace.
A process with threads can't enter one, so the call is made in a new Python.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from governor import errors
from governor._linux import calls
from governor._linux.user_ids import become_root_of, callers_ids

T = TypeVar("T")


def lacks_some_ids() -> bool:
    return os.geteuid() != 0 and callers_ids().others > 0


def with_all_ids(function: Callable[..., T], *arguments: Any) -> T:
    """The function must be one that its module names, and all that passes must be able to be pickled."""
    if not lacks_some_ids():
        return function(*arguments)
    import pickle
    import subprocess

    from governor._store import cancelling

    pipe = subprocess.PIPE
    with subprocess.Popen(python_running(__name__), stdin=pipe, stdout=pipe, stderr=pipe) as helper:

        def interrupt() -> None:
            helper.send_signal(signal.SIGINT)  # The helper then cleans up after itself.

        with cancelling.stopped_by(interrupt):
            try:
                answer, complaints = helper.communicate(pickle.dumps((function, arguments)))
            except BaseException:
                interrupt()
                raise
    if helper.returncode:
        why = complaints.decode(errors="replace").strip().rpartition("\n")[2] or f"status {helper.returncode}"
        raise errors.SandboxNotAvailable(f"A helper process of Governor's died ({why}). Try it again.")
    value: T
    value, error = pickle.loads(answer)
    if error:
        raise errors.unpack(error)
    return value


def python_running(module: str) -> list[str]:
    """The argv of a Python that calls the `main` of one of our modules, whatever its variables and its folder."""
    home = os.path.abspath(f"{__file__}/../../..")
    return [
        sys.executable,
        "-I",
        "-S",
        "-c",
        f"import sys; sys.path.append({home!a}); import {module}; {module}.main()",
    ]


def main() -> None:
    import pickle

    try:
        become_root_of(callers_ids())
        calls.die_with_parent()
        function, arguments = pickle.load(sys.stdin.buffer)
        answer = pickle.dumps((function(*arguments), None))
    except Exception as error:
        answer = pickle.dumps((None, errors.pack(error)))
    sys.stdout.buffer.write(answer)
