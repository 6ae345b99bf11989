"""Checking a command's words, paths and variables, before anything starts. `box_arguments` has the rest."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from governor._policy import limits
from governor._policy.binds import holds
from governor._policy.limits import Limits
from governor._protocol.messages import Opened
from governor._text.names import quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Argv: TypeAlias = Sequence[Path]
Command: TypeAlias = str | Argv
Env: TypeAlias = Mapping[str, str]
User: TypeAlias = str | int | None

_MOST_USER_CHARACTERS = 100
_NOT_PER_COMMAND = ("tmp_bytes", "swap_bytes", *limits.WHOLE_BOX)


class CommandArguments:
    """The arguments of a command in a lasting sandbox. The keeper also checks them against the sandbox's limits."""

    def __init__(
        self,
        command: Command,
        sandbox: Opened,
        cwd: Path | None,
        extra_env: Env | None,
        timeout: float | str | None,
        changes: Limits,
        user: User = None,
    ) -> None:
        self.user = checked_user(user, sandbox)
        if isinstance(command, (bytes, os.PathLike)) or not hasattr(command, "__iter__"):
            raise SandboxPolicyError(f"command must be a string for the shell, or a list, not {quoted(command)}.")
        self.text = command if isinstance(command, str) else None
        self.argv = checked_argv(command) if self.text is None else _for_shell(self.text, sandbox.shell)
        self.cwd = None if cwd is None else os.fsdecode(checked_path("cwd", cwd))
        self.extra_env = checked_env("extra_env", extra_env)
        if timeout is not None and "wall_seconds" in changes:
            raise SandboxPolicyError("timeout and wall_seconds are the same limit. Give only one of them.")
        self.limits: dict[str, Any] = {}
        if timeout is not None:
            changes = {**changes, "wall_seconds": timeout}
        for name, value in changes.items():
            if name not in limits.RANGES or name in _NOT_PER_COMMAND:
                known = ", ".join(known for known in limits.RANGES if known not in _NOT_PER_COMMAND)
                raise SandboxPolicyError(f"{quoted(name)} can't be given to one command. These can: {known}.")
            self.limits[name] = limits.checked(name, value)


def _for_shell(text: str, shell: str | None) -> list[bytes]:
    if shell is None:
        raise SandboxNotAvailable("A string needs bash or sh, and the sandbox has neither. Pass a list of words.")
    script = as_bytes("command", text)
    if script.startswith((b"-", b"+")):  # The shell would take the script for options.
        return [os.fsencode(shell), b"-c", b"--", script]
    return [os.fsencode(shell), b"-c", script]


def checked_path(name: str, path: Path) -> bytes:
    encoded = as_bytes(name, path)
    if not encoded:
        raise SandboxPolicyError(f"{name} is empty. For the sandbox's working folder, write '.'.")
    return encoded


def given_path(name: str, path: Path, bind_cow: Iterable[str]) -> str:
    """A relative path starts at the caller's folder if that is in `bind_cow`. Otherwise it is left relative."""
    text = os.fsdecode(checked_path(name, path))
    with contextlib.suppress(FileNotFoundError):
        if any(holds(os.path.realpath(bind), os.getcwd()) for bind in bind_cow):
            return os.path.abspath(text)
    return text


def checked_paths(paths: Iterable[Path] | None, bind_cow: Iterable[str]) -> list[str] | None:
    if paths is None:
        return None
    if isinstance(paths, (str, bytes, os.PathLike)) or not hasattr(paths, "__iter__"):
        raise SandboxPolicyError(f"paths must be a list, not {quoted(paths)}. For one path, write [{quoted(paths)}].")
    return [given_path("paths", path, bind_cow) for path in paths]


def checked_argv(argv: Any) -> list[bytes]:
    if isinstance(argv, (str, bytes, os.PathLike)):
        raise SandboxPolicyError(
            f"argv must be a list, not the string {argv!r}. Split it with shlex.split, or use ['sh', '-c', ...]."
        )
    if not hasattr(argv, "__iter__") or isinstance(argv, (dict, set)):
        raise SandboxPolicyError(f"argv must be a list of strings, not {argv!r}.")
    words = [as_bytes("argv", word) for word in argv]
    if not words or not words[0]:
        raise SandboxPolicyError("argv is empty, or its first item is. Start it with the program to run.")
    return words


def checked_user(user: object, sandbox: Opened) -> str | None:
    if user is None:
        return None
    if isinstance(user, bool) or not isinstance(user, (str, int)) or not 0 < len(str(user)) <= _MOST_USER_CHARACTERS:
        raise SandboxPolicyError(f"user takes a name or a number, not {quoted(user)}.")
    if not sandbox.policy.image:
        raise SandboxPolicyError(
            f"A sandbox with no image has one user, and can't act as {quoted(user)}. Give its policy an image."
        )
    return os.fsdecode(as_bytes("user", str(user)))


def as_bytes(name: str, value: Any) -> bytes:
    try:
        encoded: bytes = os.fsencode(value)
    except TypeError:
        raise SandboxPolicyError(f"{name} takes strings, not the {type(value).__name__} {value!r:.80}.") from None
    except UnicodeError:
        raise SandboxPolicyError(f"{name} holds text that is not valid in {sys.getfilesystemencoding()}.") from None
    if b"\0" in encoded:
        raise SandboxPolicyError(f"{name} holds a NUL byte, which no program can be given. Pass such data on stdin.")
    return encoded


def checked_env(name: str, variables: Any) -> dict[bytes, bytes]:
    if variables is None:
        return {}
    if not hasattr(variables, "items"):
        raise SandboxPolicyError(f"{name} must map names to values, not be of type {type(variables).__name__}.")
    checked = {}
    for key, value in variables.items():
        variable = as_bytes(name, key)
        if not variable or b"=" in variable:
            raise SandboxPolicyError(f"{name}: {key!r} is not a variable's name. It can't be empty or hold `=`.")
        checked[variable] = as_bytes(f"{name}[{key!r}]", value)
    return checked
