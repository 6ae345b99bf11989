"""The paths that a Python interpreter needs in order to run."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys

from governor.errors import SandboxPolicyError

_QUESTION = (
    "import json, sys; print('\\n' + json.dumps("
    "[sys.executable, [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix], sys.path]))"
)


def paths_needed_by(executable: str) -> list[str]:
    if getattr(sys, "frozen", False) and executable == sys.executable:
        raise SandboxPolicyError("with_python: this program is frozen, so it is no interpreter. Pass the path of one.")
    program = shutil.which(executable)
    if program is None:
        raise SandboxPolicyError(f"with_python: {executable!r} is not a program. Pass the path of an interpreter.")
    try:
        # -E and the folder keep PYTHONPATH and the caller's own files out of the answer.
        answer = subprocess.run(
            [os.path.abspath(program), "-E", "-c", _QUESTION],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=120,
        )
        interpreter, prefixes, search_path = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        raise SandboxPolicyError(
            f"with_python: {executable!r} did not answer as Python 3 does. Pass the path of an interpreter."
        ) from error

    home = os.path.realpath(os.path.expanduser("~"))
    folders: list[str] = []
    for path in (*prefixes, *search_path):
        # An interpreter installed straight into HOME or ~/.local must not bring all else there with it.
        if _holds(os.path.realpath(path), home) or os.path.realpath(path) == os.path.join(home, ".local"):
            path = os.path.join(path, "lib") if path in prefixes else ""
        if os.path.isabs(path) and os.path.exists(path) and not any(_holds(folder, path) for folder in folders):
            folders.append(path)
    return [*folders, interpreter]  # binding the interpreter by name brings its whole chain of symlinks


def _holds(folder: str, path: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")
