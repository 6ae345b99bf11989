"""Named profiles and pools, from TOML files. docs/config.md gives the format."""

from __future__ import annotations

import codecs
import os
import re
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from governor._values.limits import RANGES
from governor._values.quantities import parse_size, parse_time
from governor.errors import SandboxPolicyError
from governor.policy import PROFILES, SANDBOX_OFF, SandboxPolicy

if TYPE_CHECKING:
    from governor.pool import Pool

VERSION = 1
_MOST_BYTES = 1 << 20
_POLICY_KEYS = tuple(vars(SANDBOX_OFF))
_POOL_KEYS = ("memory_bytes", "nproc", "cpu_cores", "max_running", "overcommit")
_NUMBER_KEYS = frozenset((*RANGES, *_POOL_KEYS))
_NONE = ("none", "unlimited")
# The command's flags, which people try as keys and which spelling alone would match badly.
_MEANT = {
    "memory": "memory_bytes",
    "tasks": "nproc",
    "pids": "nproc",
    "cpus": "cpu_cores",
    "cpu_time": "cpu_seconds",
    "timeout": "wall_seconds",
    "wall_time": "wall_seconds",
    "file_size": "fsize_bytes",
    "open_files": "nofile",
    "isolate": "use_bubblewrap",
    "no_network": "deny_network",
    "ro": "bind_ro",
    "rw": "bind_rw",
}


@dataclass(frozen=True)
class Config:
    """Profiles and pools by name, and the files that they came from. The pools are not open."""

    profiles: dict[str, SandboxPolicy]
    pools: dict[str, Pool]
    files: tuple[str, ...] = ()

    def profile(self, name: str) -> SandboxPolicy:
        if name not in self.profiles:
            raise self._missing("profile", name, self.profiles)
        return self.profiles[name]

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            raise self._missing("pool", name, self.pools)
        return self.pools[name]

    def _missing(self, kind: str, name: str, known: Collection[str]) -> SandboxPolicyError:
        where = f"in {' or '.join(self.files)}" if self.files else f"and no config file, such as {_usual_paths()[0]}"
        hint = _hint(name, known) if known else f"Add a [{kind}s.NAME] table."
        return SandboxPolicyError(f"There is no {kind} {name!r} {where}. {hint}")


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read this file, or the one that GOVERNOR_CONFIG names, or else those in the usual places.

    Of the usual files, the user's wins over the system's, name by name. The built-in profiles are always there.
    """
    if path is None:
        path = os.environ.get("GOVERNOR_CONFIG") or None
    files = [os.fsdecode(path)] if path is not None else [found for found in _usual_paths() if os.path.lexists(found)]
    config = Config(dict(PROFILES), {}, tuple(files))
    for file in reversed(files):
        with _within(file):
            _add(config, _read(file))
    return config


def policy_with(policy: SandboxPolicy, fields: Mapping[str, Any]) -> SandboxPolicy:
    """The policy with these fields changed. A size or time may be text with a unit; `none` or None lifts a limit."""
    return policy.replace(**_values(fields, _POLICY_KEYS))


def _usual_paths() -> list[str]:
    """The one that wins comes first."""
    own = os.environ.get("XDG_CONFIG_HOME", "")
    folders = [own if os.path.isabs(own) else os.path.expanduser("~/.config")]
    if sys.platform != "win32":
        folders += [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    return [
        os.path.join(folder, "governor", "config.toml") for folder in dict.fromkeys(folders) if os.path.isabs(folder)
    ]


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except SandboxPolicyError as error:
        as_in_a_file = str(error).replace("True or False", "true or false").replace("None means", '"none" means')
        raise SandboxPolicyError(f"{place}: {as_in_a_file}") from None


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SandboxPolicyError(f"The config file can't be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > _MOST_BYTES:
        raise SandboxPolicyError("This is over 1 MiB, too big for a config file. Check the path.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SandboxPolicyError(f"Line {line} is not UTF-8. Save the file as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SandboxPolicyError(f"This is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, complaint: str) -> str:
    place = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    if unseen := re.search(r"[^\S \t]|[\u200b-\u200f\ufeff\u2018-\u201d]", line):
        return f" That line holds U+{ord(unseen[0]):04X}. Retype it with plain spaces and quotes."
    bare = re.fullmatch(r"\s*(\w+)\s*=\s*([\w.]+(?: [A-Za-z]+)?)\s*(?:#.*)?", line)
    if not bare or "overwrite" in complaint:
        return ""
    key, value = bare.groups()
    return f" Write {key} = " + (
        f"{value.lower()}." if value.lower() in ("true", "false") else f'"{value}", in quotes.'
    )


def _add(config: Config, document: dict[str, Any]) -> None:
    version = document.get("version", VERSION)
    if str(version) != str(VERSION):
        raise SandboxPolicyError(f"This Governor reads version = {VERSION}, not {version!r}. Change it, or upgrade.")
    for key in document:
        if key in _POLICY_KEYS:
            raise SandboxPolicyError(f"{key} belongs in a table. Put a line such as [profiles.NAME] above it.")
    _check_keys(document, ("profiles", "pools", "version"))
    _add_profiles(config.profiles, _tables(document, "profiles"))
    for name, table in _tables(document, "pools").items():
        from governor.pool import Pool

        with _within(f"pool {name!r}"):
            config.pools[name] = Pool(name, **_values(table, _POOL_KEYS))


def _tables(document: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    tables = document.get(section, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SandboxPolicyError(f"Each of the {section} needs a name. Start it with a line such as [{section}.NAME].")
    return tables


def _add_profiles(profiles: dict[str, SandboxPolicy], tables: dict[str, dict[str, Any]]) -> None:
    """Each is built after the one that it extends, wherever in the file that stands."""
    waiting = dict(tables)
    chain: list[str] = []
    while waiting:
        chain = chain or [next(iter(waiting))]
        name = chain[-1]
        with _within(f"profile {name!r}"):
            if name in PROFILES and name != "workspace":  # Files of format 1 may use that name.
                raise SandboxPolicyError(f'That one is built in. Choose another name, and write extends = "{name}".')
            base = waiting[name].get("extends", "default")
            if not isinstance(base, str):
                raise SandboxPolicyError(f"extends takes the name of one profile, not {base!r}.")
            if base in waiting and not (base == name and name in profiles):  # its own name: the system's profile
                if base in chain:
                    raise SandboxPolicyError(f"extends goes in a circle: {' -> '.join(map(repr, [*chain, base]))}.")
                chain.append(base)
                continue
            if base not in profiles:
                raise SandboxPolicyError(f"There is no profile {base!r} to extend. {_hint(base, [*profiles, *tables])}")
            fields = _values(waiting.pop(chain.pop()), (*_POLICY_KEYS, "extends"))
            fields.pop("extends", None)
            for key in fields.keys() & {"bind_ro", "bind_rw", "workdir"}:
                fields[key] = _home_expanded(fields[key])
            profiles[name] = profiles[base].replace(**fields)


def _home_expanded(value: object) -> object:
    if isinstance(value, list):
        return [_home_expanded(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) and "\0" not in value else value


def _values(fields: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise SandboxPolicyError(f'Expected fields and their values, such as {{"memory_bytes": "1G"}}, not {fields!r}.')
    _check_keys(fields, keys)
    return {key: _from_text(key, value) if isinstance(value, str) else value for key, value in fields.items()}


def _from_text(key: str, text: str) -> object:
    if text.strip().lower() in _NONE and (key in _NUMBER_KEYS or key in ("workdir", "keep_env")):
        return None
    if key not in _NUMBER_KEYS:
        return text
    with _within(key):
        if key.endswith(("_bytes", "_size")):
            return parse_size(text)
        if key.endswith("_seconds"):
            return parse_time(text)
        try:
            return int(text) if text.strip().isdigit() else float(text)
        except ValueError:
            raise SandboxPolicyError(f"{text!r} is not a number.") from None


def _check_keys(fields: Mapping[str, Any], keys: Collection[str]) -> None:
    for key in fields:
        if key not in keys:
            meant = _MEANT.get(str(key).lower().replace("-", "_"))
            hint = f"Did you mean {meant!r}?" if meant in keys else _hint(str(key), keys)
            raise SandboxPolicyError(f"Unknown key {key!r}. {hint}")


def _hint(name: str, known: Collection[str]) -> str:
    near = get_close_matches(str(name).lower(), known, n=1) or get_close_matches(str(name), known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(map(repr, known))}."
