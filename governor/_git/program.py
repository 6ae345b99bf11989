"""Running the host's git so that it runs no other program, reaches no network, and reads no setting unasked."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

# The caller's PATH is not searched, since it often holds a folder that the agent can write, such as a venv's.
_SEARCH_PATH = "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin"
NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "HOME": os.devnull}
NO_PROGRAMS = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=")
_ALWAYS = {"LC_ALL": "C", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_ALLOW_PROTOCOL": ""}


class GitError(OSError):
    """git ran, and failed."""

    @classmethod
    def of(cls, words: Sequence[str], complaints: bytes) -> GitError:
        command = next(word for word in words if word[0] != "-" and "=" not in word)
        return cls(f"git {command} failed: {os.fsdecode(complaints).strip()[:300]}")


def command_for(words: Sequence[str], git_folder: str, env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The argv and all the variables."""
    program = shutil.which("git", path=_SEARCH_PATH)
    if not program:
        raise FileNotFoundError(f"git is not installed in {_SEARCH_PATH}")
    return [program, *words], {**_ALWAYS, **env, "GIT_DIR": git_folder, "PATH": _SEARCH_PATH}


def git(
    *words: str,
    git_folder: str = os.devnull,
    given: bytes = b"",
    env: dict[str, str] = NO_SETTINGS,
    timeout_s: float = 600,
    good_statuses: tuple[int, ...] = (0,),
    folder: str = "/",
) -> bytes:
    """git's output. Except to list settings, `git_folder` must be one whose config no agent wrote."""
    argv, env = command_for(words, git_folder, env)
    try:
        done = subprocess.run(argv, input=given, capture_output=True, env=env, cwd=folder, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"git {words[0]} took over {timeout_s:g} s") from None
    if done.returncode not in good_statuses:
        raise GitError.of(words, done.stderr)
    return done.stdout
