"""One job: from the object that a user wrote to checked data that is ready to run."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any

from governor._policy.limits import RANGES
from governor._text.names import MOST_AGENT_CHARACTERS, quoted
from governor.config import policy_with
from governor.errors import SandboxPolicyError
from governor.policy import SANDBOX_OFF, SandboxPolicy

JobId = str | int | float

_KEYS = ("id", "argv", "stdin", "env", "agent", "policy", "cwd", "files")
_OTHER_WORDS = {"cmd": "argv", "command": "argv", "args": "argv", "input": "stdin", "limits": "policy", "name": "id"}
_MOST_NAME_BYTES = 255
_MOST_PATH_BYTES = 768  # Together with the path of the job's folder, a file's path must fit in macOS's 1,024 bytes.


@dataclass(frozen=True)
class Defaults:
    """What the batch gives each job, unless the job says otherwise."""

    policy: SandboxPolicy
    env: Mapping[str, str] = field(default_factory=dict)
    agent: str | None = None

    def __post_init__(self) -> None:
        _env(self.env)
        if self.agent is not None and not _agent(self.agent):
            raise SandboxPolicyError("agent is empty. Give a name, or leave it out.")


@dataclass(frozen=True)
class Job:
    id: JobId
    argv: list[str]
    stdin: bytes | None
    env: dict[str, str]
    agent: str | None
    policy: SandboxPolicy
    cwd: str | None  # None gives the job a fresh folder.
    files: dict[str, bytes]
    checksum: str


def job_from(written: object, defaults: Defaults) -> Job:
    """Check a job as the user wrote it. Raises SandboxPolicyError, to which the caller adds the job's position."""
    if not isinstance(written, Mapping):
        raise SandboxPolicyError(f'a job is an object such as {{"id": 1, "argv": ["true"]}}, not {quoted(written)}.')
    for key in written:
        if key not in _KEYS:
            word = str(key)[:100].strip().lower()
            near = [_OTHER_WORDS[word]] if word in _OTHER_WORDS else get_close_matches(word, _KEYS, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The keys are {', '.join(_KEYS)}."
            raise SandboxPolicyError(f"a job has no key {quoted(key)}. {hint}")
    # A table exported as JSON has a null wherever a job lacks a column.
    given = {key: value for key, value in written.items() if value is not None}
    for key in ("id", "argv"):
        if key not in given:
            raise SandboxPolicyError(f"the job has no {key}. Every job needs an id and an argv.")
    policy = _policy(given.get("policy", {}), defaults.policy)
    files = _files(given.get("files", {}))
    job_id, argv, env = checked_id(given["id"]), _argv(given["argv"]), _env(given.get("env", {}))
    stdin = _content("stdin", given["stdin"]) if "stdin" in given else None
    agent = _agent(given.get("agent", ""))
    cwd = _cwd(given["cwd"], files) if "cwd" in given else None if files else policy.workdir
    own = {"argv": argv, "stdin": stdin, "env": env, "agent": agent, "files": files, "cwd": given.get("cwd")}
    return Job(
        id=job_id,
        argv=argv,
        stdin=stdin,
        env={**defaults.env, **env},
        agent=agent or defaults.agent,
        policy=policy,
        cwd=cwd,
        files=files,
        checksum=_checksum(own | {"policy": _own_fields(given.get("policy", {}), policy)}),
    )


def _checksum(parts: Mapping[str, object]) -> str:
    """Return a job's checksum.

    Results store it, so it must not change between releases. Empty parts are left out so that a new key doesn't change
    it.
    """
    text = json.dumps({key: part for key, part in parts.items() if part}, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_json(value: Any) -> object:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return os.fspath(value) if isinstance(value, os.PathLike) else sorted(map(str, value))


def _own_fields(written: SandboxPolicy | Mapping[str, Any], policy: SandboxPolicy) -> dict[str, object]:
    """What the job itself says of its policy. The batch's values are left out, since they may change on a resume."""
    if isinstance(written, SandboxPolicy):
        return {name: value for name, value in vars(written).items() if value != getattr(SANDBOX_OFF, name)}
    checked = (*RANGES, "bind_at")  # These fields can be spelt in several ways, so their parsed values are used.
    return {
        name: getattr(policy, name) if name in checked else value
        for name, value in written.items()
        if value is not None
    }


def checked_id(value: object) -> JobId:
    if isinstance(value, str) and value.strip():
        return str.__str__(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if (whole := _whole_number(value)) is not None:
        return whole
    raise SandboxPolicyError(f"an id is a number or some text, not {quoted(value)}.")


def _whole_number(value: Any) -> int | None:
    try:
        return None if isinstance(value, bool) else int(value.__index__())
    except (AttributeError, TypeError):
        return None


def _word(what: str, value: object) -> str:
    """Text that the kernel can take as an argument, a variable or a path."""
    if type(value) is str and value.isascii() and "\0" not in value:
        return value
    if (whole := _whole_number(value)) is not None:
        return str(whole)
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise SandboxPolicyError(f"{what} must be text, not {quoted(value)}. Put it in quotes.")
    word = str.__str__(os.fsdecode(value))
    try:
        if b"\0" not in os.fsencode(word):
            return word
        fault = "a NUL"
    except UnicodeEncodeError as error:
        fault = ascii(word[error.start])
    raise SandboxPolicyError(f"{what} holds {fault}, which can't be passed there. Only stdin and a file's text can.")


def _agent(value: object) -> str:
    if len(name := _word("agent", value)) > MOST_AGENT_CHARACTERS:
        raise SandboxPolicyError(
            f"agent has {len(name):,} characters, and may have {MOST_AGENT_CHARACTERS}. Shorten it."
        )
    return name


def _mapping(what: str, value: object, example: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise SandboxPolicyError(f"{what} must be an object such as {example}, not {quoted(value)}.")
    return value


def _argv(value: object) -> list[str]:
    if not isinstance(value, (list, tuple)):
        raise SandboxPolicyError(
            f'argv must be a list such as ["python3", "main.py"], not {quoted(value)}. '
            'For a shell line, write ["sh", "-c", LINE].'
        )
    argv = [_word(f"argv[{index}]", word) for index, word in enumerate(value)]
    if not argv or not argv[0]:
        raise SandboxPolicyError("argv must start with a program.")
    return argv


def _env(value: object) -> dict[str, str]:
    env = {}
    for key, setting in _mapping("env", value, '{"SEED": "1"}').items():
        name = _word("a name in env", key)
        if not name or "=" in name:
            raise SandboxPolicyError(f'env: {quoted(name)} is not a name. Write {{"NAME": "VALUE"}}.')
        env[name] = _word(f"env[{quoted(name)}]", setting)
    return env


def _policy(value: object, batch_policy: SandboxPolicy) -> SandboxPolicy:
    if isinstance(value, SandboxPolicy):
        return value
    fields = _mapping("policy", value, '{"memory_bytes": "256M"}')
    # A null is an empty cell of a table, and keeps the batch's value. A misspelt key is still refused.
    fields = {
        name: setting for name, setting in fields.items() if setting is not None or name not in vars(batch_policy)
    }
    return policy_with(batch_policy, fields) if fields else batch_policy


def _cwd(value: object, files: Mapping[str, bytes]) -> str:
    if files:
        raise SandboxPolicyError("files go in a fresh folder, so a job can't have both files and cwd. Leave one out.")
    if not (path := _word("cwd", value)):
        raise SandboxPolicyError("cwd is empty. Name a folder, or leave it out for a fresh one.")
    return os.path.abspath(os.path.expanduser(path))


def _content(what: str, value: object) -> bytes:
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if not isinstance(value, str):
        raise SandboxPolicyError(f"{what} must be text, not {quoted(value)}. Put it in quotes.")
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:  # A lone surrogate appears when a model's output is cut in the middle of an emoji.
        return value.encode("utf-8", "surrogatepass")


def _files(value: object) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    folders: set[str] = set()
    for key, text in _mapping("files", value, '{"main.py": "print(1)"}').items():
        name = _word("a name in files", key)
        path = PurePath(name)
        if path.anchor or ".." in path.parts:
            raise SandboxPolicyError(
                f"files: {quoted(name)} leaves the job's folder. Use a relative name without '..'."
            )
        if not path.parts or name.endswith(("/", "/.")):
            raise SandboxPolicyError(f"files: {quoted(name)} is not the name of a file.")
        longest_bytes = max(len(os.fsencode(part)) for part in path.parts)
        if longest_bytes > _MOST_NAME_BYTES or len(os.fsencode(path)) > _MOST_PATH_BYTES:
            raise SandboxPolicyError(
                f"files: {quoted(name)} is too long. It may have {_MOST_PATH_BYTES} bytes, "
                f"and {_MOST_NAME_BYTES} between slashes."
            )
        parents = set(map(str, path.parents))
        if str(path) in files or str(path) in folders or any(parent in files for parent in parents):
            raise SandboxPolicyError(f"files: {quoted(name)} clashes with another file's name or folder. Rename one.")
        folders |= parents
        files[str(path)] = _content(f"files[{quoted(name)}]", text)
    return files
