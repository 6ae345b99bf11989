"""Finding an agent's installation, and binding the parts of it that the agent needs.

The folders around an installation often hold logins, as `~/.claude` and `~/.codex` do, so none of those is bound whole.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Sequence

from governor._linux.program import interpreter_of
from governor._policy.binds import SYSTEM_BINDS, holds
from governor.policy import SandboxPolicy, writable_binds

_MODULES = "/node_modules/"


def bound_in(policy: SandboxPolicy, program: str, folders: Sequence[str], files: Sequence[str]) -> SandboxPolicy:
    """`folders` are searched if PATH lacks the program. `files` are relative to the folder of its real file.

    A program that isn't found is no error here, since the profile may be used to run another, such as a shell.
    """
    search_path = dict(policy.env).get("PATH") or os.environ.get("PATH", os.defpath)
    launcher = _on_path(program, search_path, policy)
    if not launcher:
        launcher = _on_path(program, os.pathsep.join(_expanded(folders)), policy)
        if not launcher:
            return policy
        search_path = os.path.dirname(launcher) + os.pathsep + search_path
        policy = policy.replace(env=dict(policy.env) | {"PATH": search_path})

    paths = _parts_of(launcher, files)
    # A launcher may be a script that starts the program of the npm project beside it.
    wrapped = f"{os.path.dirname(launcher)}{_MODULES}.bin/{program}"
    if os.path.exists(wrapped):
        paths += _parts_of(wrapped, files)
    interpreter = _interpreter_for(wrapped if os.path.exists(wrapped) else launcher, search_path, policy)
    if interpreter and os.path.basename(interpreter).startswith("python"):
        policy = policy.with_python(interpreter)
    elif interpreter:
        paths += _parts_of_interpreter(interpreter)
    paths = [path for path in paths if not _is_the_systems(path)]
    return policy.replace(bind_ro=tuple(dict.fromkeys((*policy.bind_ro, *paths))))


def _is_the_systems(path: str) -> bool:
    """Such a path is in view already. With an image, a bind of it would cover a file of the image's."""
    places = (os.path.realpath(os.path.dirname(path)), os.path.realpath(path))
    return all(any(holds(bind, place) for bind in SYSTEM_BINDS) for place in places)


def _on_path(program: str, search_path: str, policy: SandboxPolicy) -> str | None:
    for folder in filter(os.path.isabs, search_path.split(os.pathsep)):
        if not _is_writable(folder, policy):
            found = shutil.which(program, path=folder)
            if found:
                return os.path.normpath(found)
    return None


def _is_writable(path: str, policy: SandboxPolicy) -> bool:
    """An agent may have written to the writable binds, so nothing in them gets to say what else is bound."""
    writable = [os.path.realpath(bind) for bind in writable_binds(policy)]
    return any(holds(bind, place) for bind in writable for place in (path, os.path.realpath(path)))


def _expanded(patterns: Sequence[str]) -> list[str]:
    """Of the folders that fit one pattern, such as nvm's, the one with the highest version comes first."""
    folders = []
    for pattern in patterns:
        if pattern.startswith("~"):
            home, _, rest = pattern.partition("/")
            pattern = os.path.join(glob.escape(os.path.expanduser(home)), rest)
        folders += sorted(glob.glob(pattern), key=_numbers_in, reverse=True)
    return folders


def _numbers_in(path: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", path)]


def _parts_of(launcher: str, files: Sequence[str]) -> list[str]:
    """Binding the launcher brings the symlinks on the way to the real file, and that file."""
    real = os.path.realpath(launcher)
    if _MODULES in real:
        return [_npm_folder_of(real), launcher]
    beside = [os.path.normpath(os.path.join(os.path.dirname(real), name)) for name in files]
    return [launcher, *filter(os.path.exists, beside)]


def _npm_folder_of(file: str) -> str:
    """`npm install -g` puts all that a package needs inside it. Every other way puts that beside it."""
    parent, _, below = file.partition(_MODULES)
    if os.path.basename(parent) != "lib":
        return parent + _MODULES.rstrip("/")
    names = below.split("/")
    package = names[:2] if names[0].startswith("@") else names[:1]
    return parent + _MODULES + "/".join(package)


def _interpreter_for(program: str, search_path: str, policy: SandboxPolicy) -> str | None:
    words = interpreter_of(program)
    if not words or _is_writable(program, policy):
        return None
    if os.path.basename(words[0]) != "env":
        return words[0] if os.path.isabs(words[0]) and os.path.exists(words[0]) else None
    names = [name for word in words[1:] for name in word.split() if not name.startswith("-") and "=" not in name]
    return _on_path(names[0], search_path, policy) if names else None


def _parts_of_interpreter(interpreter: str) -> list[str]:
    """Most builds of Node.js are one file. conda's has shared libraries in the `lib` beside its `bin`."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(interpreter)))
    has_libraries = glob.glob(f"{glob.escape(prefix)}/lib/libnode.so*")
    return [interpreter, f"{prefix}/lib"] if has_libraries else [interpreter]
