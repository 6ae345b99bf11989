"""The keys of a profile that are no fields of a policy, because their effect depends on the host and the folder."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from governor._policy.hosts import checked_hosts
from governor._policy.secrets import Secrets, checked_secrets
from governor._text.names import quoted
from governor.errors import SandboxPolicyError


@dataclass(frozen=True)
class AgentKeys:
    program: str | None = None
    program_folders: tuple[str, ...] = ()
    program_files: tuple[str, ...] = ()
    program_settings: tuple[tuple[str, str], ...] = ()  # Each is a path in the sandbox, and the file to show there.
    provider_hosts: tuple[str, ...] = ()
    provider_keys: Secrets = ()
    hide_untracked: tuple[str, ...] = ()
    home_per_folder: bool = False

    def with_table(self, table: Mapping[str, Any]) -> AgentKeys:
        """Lay a profile's own keys over its base's. A list or a table goes before the base's, unless it is empty."""
        changes: dict[str, Any] = {}
        if "home" in table:
            changes["home_per_folder"] = False
        for key in NAMES:
            if key in table:
                value = _checked(key, table[key])
                inherited = getattr(self, key)
                changes[key] = (*value, *inherited) if value and isinstance(value, tuple) else value
        if "home" in table and changes["home_per_folder"]:
            raise SandboxPolicyError("home and home_per_folder each choose the HOME. Keep one.")
        return dataclasses.replace(self, **changes)


NAMES = tuple(field.name for field in dataclasses.fields(AgentKeys))


def _checked(key: str, value: object) -> object:
    try:
        if key == "provider_keys":
            return checked_secrets(value)
        if key == "provider_hosts":
            return checked_hosts(_texts(key, value))
    except SandboxPolicyError as error:
        raise SandboxPolicyError(str(error).replace("allow_hosts", key).replace("secrets ", f"{key} ")) from None
    if key == "program_settings":
        if not isinstance(value, dict) or not all(place.startswith("/") for place in value):
            raise SandboxPolicyError(f'{key} must map paths inside to files, as {{"/etc/x.toml" = "~/x.toml"}} does.')
        return tuple(zip(value, _texts(key, list(value.values())), strict=True))
    if key == "home_per_folder":
        if not isinstance(value, bool):
            raise SandboxPolicyError(f"{key} must be true or false, not {quoted(value)}.")
        return value
    if key == "program":
        if not isinstance(value, str) or not value or "\0" in value or "/" in value:
            raise SandboxPolicyError(
                f"program takes the name of a command, not {quoted(value)}. Its folder goes in program_folders."
            )
        return value
    texts = _texts(key, value)
    for text in texts:
        if key == "hide_untracked" and "/" in text:
            raise SandboxPolicyError(f"{key} takes the names of files, not {quoted(text)}. A path goes in hide.")
        if key == "program_folders" and not text.startswith(("/", "~")) and not os.path.isabs(text):
            raise SandboxPolicyError(f"{key} takes paths that start with / or ~, not {quoted(text)}.")
    return texts


def _texts(key: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise SandboxPolicyError(f"{key} must be a list, not {quoted(value)}. For one item, write [{quoted(value)}].")
    for item in value:
        if not isinstance(item, str) or not item or "\0" in item:
            raise SandboxPolicyError(f"{key} must hold text, not {quoted(item)}.")
    return tuple(value)
