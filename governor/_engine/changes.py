"""The Dockerfile instructions that `docker commit --change` and `docker import --change` apply to an image's config."""

from __future__ import annotations

import json
import os
import shlex
import string
from typing import Any

from governor._engine.errors import BadRequest
from governor._text.names import quoted

_INSTRUCTIONS = "CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME and WORKDIR"


def with_changes(settings: dict[str, Any], changes: list[str]) -> dict[str, Any]:
    settings = dict(settings)
    for line in "\n".join(changes).splitlines():
        if line.strip():
            try:
                settings |= _changed_by(line, settings)
            except ValueError as error:
                raise BadRequest(f"The change {quoted(line)} can't be read: {error}.") from None
    return settings


def _changed_by(line: str, settings: dict[str, Any]) -> dict[str, Any]:
    instruction, rest = line.split(maxsplit=1)
    instruction = instruction.upper()
    rest = rest.strip()
    if instruction in ("CMD", "ENTRYPOINT"):
        words = _json_list(rest)
        return {instruction.title(): ["/bin/sh", "-c", rest] if words is None else words}
    env = dict(pair.partition("=")[::2] for pair in settings.get("Env") or [])
    rest = string.Template(rest).safe_substitute(env)
    if instruction == "ENV":
        return {"Env": [f"{name}={value}" for name, value in (env | _pairs(rest)).items()]}
    if instruction == "LABEL":
        return {"Labels": (settings.get("Labels") or {}) | _pairs(rest)}
    if instruction == "EXPOSE":
        ports = [port if "/" in port else f"{port}/tcp" for port in rest.split()]
        return {"ExposedPorts": (settings.get("ExposedPorts") or {}) | {port: {} for port in ports}}
    if instruction == "VOLUME":
        return {"Volumes": (settings.get("Volumes") or {}) | {path: {} for path in _json_list(rest) or rest.split()}}
    if instruction == "WORKDIR":
        return {"WorkingDir": os.path.join(settings.get("WorkingDir") or "/", rest)}
    if instruction == "USER":
        return {"User": rest}
    if instruction == "STOPSIGNAL":
        return {"StopSignal": rest}
    raise ValueError(f"the instructions that can change an image here are {_INSTRUCTIONS}")


def _json_list(text: str) -> list[str] | None:
    try:
        words = json.loads(text)
    except ValueError:
        return None
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None


def _pairs(text: str) -> dict[str, str]:
    words = shlex.split(text)
    if "=" not in words[0]:  # This is the older form, `ENV NAME the value`.
        return {words[0]: " ".join(words[1:])}
    return dict(word.partition("=")[::2] for word in words)
