"""Named profiles and pools, from TOML files. docs/config.md gives the format."""

from __future__ import annotations

import functools
import io
import json
import os
import re
import sys
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from typing import Any

import governor  # Its names load on first use, so a file with no pools does not import what runs them.
from governor._agents import keys as agent_keys
from governor._agents.keys import AgentKeys
from governor._policy.binds import ProfilePattern, home_within, refuse_home
from governor._policy.limits import NO_LIMIT, RANGES, SIZES, TIMES
from governor._policy.paths import whole_path, whole_pattern
from governor._policy.secrets import checked_secrets, checked_variables
from governor._text.names import printable, quoted, syntax_fault
from governor.errors import SandboxPolicyError
from governor.policy import PROFILES, SANDBOX_OFF, SandboxPolicy

VERSION = 1
_MOST_BYTES = 1 << 20
_MOST_DEPTH = 32
_MOST_TABLES = 10_000
_MOST_NAMES_SHOWN = 40
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
# The time and the memory that tomllib needs for a key grow with the square of its parts.
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{_MOST_DEPTH + 1}}}")
_POLICY_KEYS = tuple(vars(SANDBOX_OFF))
_POOL_KEYS = ("memory_bytes", "nproc", "cpu_cores", "max_running", "overcommit", "shared_queue", "max_hold_seconds")
_NUMBER_KEYS = frozenset((*RANGES, *_POOL_KEYS)) - {"shared_queue"}
# The command's flags, which people try as keys and which spelling alone would match badly.
_MEANT = {
    "memory": "memory_bytes",
    "memory_reserved": "memory_reserved_bytes",
    "read_rate": "read_bytes_per_s",
    "write_rate": "write_bytes_per_s",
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
    "cow": "bind_cow",
    "landlock": "use_landlock",
    "network": "deny_network",
    "stack": "stack_bytes",
    "swap": "swap_bytes",
    "tmp": "tmp_bytes",
    "grace": "grace_seconds",
}
_BINDS = ("bind_ro", "bind_rw", "bind_cow")

_NOT_ADJUSTABLE = ("default", "strict", "off", "coding-agent")

_RelativeBinds = dict[str, list[tuple[str, str]]]  # For each profile, the field and the whole path of each.


@dataclass(frozen=True)
class Config:
    """Profiles and pools by name, and the files that they came from. The pools are not open."""

    profiles: dict[str, SandboxPolicy]
    pools: dict[str, governor.Pool]
    files: tuple[str, ...] = ()
    # `profiles` lacks each one whose relative bind is or holds the home folder. Here it is, with that field and path.
    _at_home: dict[str, tuple[SandboxPolicy, str, str]] = field(default_factory=dict, repr=False)
    # It also lacks each one for a coding agent, which is finished only when it is asked for. Here are its two halves.
    _unfitted: dict[str, SandboxPolicy] = field(default_factory=dict, repr=False)
    _agent_keys: dict[str, AgentKeys] = field(default_factory=dict, repr=False)

    def profile(self, name: str, *, with_home: bool = False) -> SandboxPolicy:
        if name in self._at_home:
            policy, key, path = self._at_home[name]
            if not with_home:
                refuse_home(f"profile {quoted(name)}: {key}", path, "--with-home (with_home=True)")
        elif name in self._unfitted:
            policy = self._unfitted[name]
        elif name in self.profiles:
            policy = self.profiles[name]
        elif name in _agent_tables():
            return _config_of({}, with_agents=True).profile(name, with_home=with_home)
        else:
            raise self._missing("profile", name, {**self.profiles, **self._unfitted, **_agent_tables()})
        if name not in self._agent_keys:
            return policy
        from governor._agents.fitting import fitted

        with _within(f"profile {quoted(name)}"):
            return fitted(policy, self._agent_keys[name], name)

    def pool(self, name: str) -> governor.Pool:
        if name not in self.pools:
            raise self._missing("pool", name, self.pools)
        return self.pools[name]

    def _missing(self, kind: str, name: str, known: Collection[str]) -> SandboxPolicyError:
        where = f"in {' or '.join(self.files)}" if self.files else f"and no config file, such as {_usual_paths()[0]}"
        hint = _hint(name, known) if known else f"Add a [{kind}s.NAME] table."
        return SandboxPolicyError(f"There is no {kind} {quoted(name)} {printable(where)}. {hint}")


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read this file, or the one that GOVERNOR_CONFIG names, or else those in the usual places.

    Of the usual files, the user's wins over the system's, name by name. The built-in profiles are always there.
    """
    if path is None:
        path = os.environ.get("GOVERNOR_CONFIG") or None
    files = [os.fsdecode(path)] if path is not None else [found for found in _usual_paths() if os.path.lexists(found)]
    documents = {}
    for file in files:
        with _within(printable(file)):
            documents[file] = _read(file)
    return _config_of(documents, with_agents=any(map(_names_an_agent, documents.values())))


def _config_of(documents: dict[str, dict[str, Any]], with_agents: bool) -> Config:
    """The first document wins. The agents' profiles take time and need a current folder, so most configs go without."""
    config = Config(dict(PROFILES), {}, tuple(documents))
    relative: _RelativeBinds = {}
    if with_agents:
        _add_profiles(config, _agent_tables(), relative)
    for file, document in reversed(documents.items()):
        with _within(printable(file)):
            _add(config, document, relative)
    at_home = set(filter(home_within, {path for binds in relative.values() for _, path in binds}))
    for name, binds in relative.items():
        if found := next((bind for bind in binds if bind[1] in at_home), None):
            config._at_home[name] = (config.profiles.pop(name), *found)
    for name in config._agent_keys.keys() & config.profiles.keys():
        config._unfitted[name] = config.profiles.pop(name)
    return config


@functools.cache
def _agent_tables() -> dict[str, dict[str, Any]]:
    """The built-in profiles for coding agents, which lie below every config file."""
    return _tables(_read(os.path.join(os.path.dirname(agent_keys.__file__), "profiles.toml")), "profiles")


def _names_an_agent(document: dict[str, Any]) -> bool:
    """It is asked before the document has been checked."""
    tables = document.get("profiles")
    if not isinstance(tables, dict):
        return False
    bases = [str(table.get("extends")) for table in tables.values() if isinstance(table, dict)]
    return not _agent_tables().keys().isdisjoint([*tables, *bases])


def policy_with(policy: SandboxPolicy, fields: Mapping[str, Any]) -> SandboxPolicy:
    """The policy with these fields changed. A size or time may be text with a unit; `none` or None lifts a limit."""
    return _laid_over(policy, _values(fields, _POLICY_KEYS))


def _laid_over(base: SandboxPolicy, fields: dict[str, Any]) -> SandboxPolicy:
    """A list replaces the base's, but what the base hides stays hidden. Variables and secrets add up by name."""
    for key, check in (("env", checked_variables), ("secrets", checked_secrets)):
        if fields.get(key):
            fields = fields | {key: dict(getattr(base, key)) | dict(check(fields[key]))}
    policy = base.replace(**fields)
    return policy.replace(hide=tuple(dict.fromkeys((*base.hide, *policy.hide)))) if base.hide else policy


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
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if _LONG_KEY.search(text):
            raise SandboxPolicyError(f"A key has over {_MOST_DEPTH} dots, where a config file needs 3. Check the path.")
        return tomllib.loads(text)
    except ValueError as error:
        if place := re.fullmatch(r"(.{,500}) \(at line (\d+), column (\d+)\)", str(error)):
            fault = syntax_fault(place[1], text.split("\n")[int(place[2]) - 1], int(place[3]))
            raise SandboxPolicyError(printable(f"line {place[2]}: {fault}")) from None
        raise SandboxPolicyError(printable(f"{error!s:.500}")) from None
    except RecursionError:
        raise SandboxPolicyError(
            f"Values are nested over {_MOST_DEPTH} deep, where a config file needs 2. Check the path."
        ) from None


def _add(config: Config, document: dict[str, Any], relative: _RelativeBinds) -> None:
    version = document.get("version", VERSION)
    if version not in (VERSION, str(VERSION)):
        raise SandboxPolicyError(
            f"This Governor reads version = {VERSION}, not {quoted(version)}. Change it, or upgrade."
        )
    for key in document:
        if key in _POLICY_KEYS:
            raise SandboxPolicyError(f"{key} belongs in a table. Put a line such as [profiles.NAME] above it.")
    _check_keys(document, ("profiles", "pools", "version"))
    _add_profiles(config, _tables(document, "profiles"), relative)
    for name, table in _tables(document, "pools").items():
        from governor.pool import Pool

        with _within(f"pool {quoted(name)}"):
            config.pools[name] = Pool(name, **_values(table, _POOL_KEYS))


def _tables(document: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    tables = document.get(section, {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise SandboxPolicyError(f"Each of the {section} needs a name. Start it with a line such as [{section}.NAME].")
    if len(tables) > _MOST_TABLES:
        raise SandboxPolicyError(f"There are over {_MOST_TABLES:,} {section}. Keep fewer, and vary them in code.")
    return tables


def _add_profiles(config: Config, tables: dict[str, dict[str, Any]], relative: _RelativeBinds) -> None:
    """Each is built after the one that it extends, wherever in the file that stands."""
    profiles = config.profiles
    waiting = dict(tables)
    chain: dict[str, None] = {}  # It is a stack that can be searched quickly.
    while waiting:
        chain = chain or {next(iter(waiting)): None}
        name = next(reversed(chain))
        with _within(f"profile {quoted(name)}"):
            if name in _NOT_ADJUSTABLE and name in profiles:
                raise SandboxPolicyError(f'That one is built in. Choose another name, and write extends = "{name}".')
            is_built_in = name in PROFILES or name in _agent_tables()
            base = waiting[name].get("extends", name if is_built_in else "default")
            if not isinstance(base, str):
                raise SandboxPolicyError(f"extends takes the name of one profile, not {quoted(base)}.")
            if base in waiting and not (base == name and name in profiles):  # its own name: the system's profile
                if base in chain:
                    circle = " -> ".join(map(quoted, [*chain, base][-_MOST_NAMES_SHOWN:]))
                    raise SandboxPolicyError(f"extends goes in a circle: {circle}.")
                chain[base] = None
                continue
            if base not in profiles:
                hint = _hint(base, {**profiles, **tables, **_agent_tables()})
                raise SandboxPolicyError(f"There is no profile {quoted(base)} to extend. {hint}")
            fields = _values(waiting.pop(chain.popitem()[0]), (*_POLICY_KEYS, "extends", *agent_keys.NAMES))
            _add_agent_keys(config, name, base, fields)
            fields = {key: value for key, value in fields.items() if key in _POLICY_KEYS}
            relative[name] = [bind for bind in relative.get(base, ()) if bind[0] not in fields] + [
                (key, whole_path(key, path))
                for key in _BINDS
                for path in (fields[key] if isinstance(fields.get(key), list) else ())
                if _is_path(path) and not os.path.isabs(os.path.expanduser(path))
            ]
            for key in fields.keys() & {*_BINDS, "workdir", "hide", "bind_at"}:
                fields[key] = _with_whole_paths(key, fields[key])
            policy = _laid_over(profiles[base], fields)
            profiles[name] = policy.replace(hide=tuple(map(ProfilePattern, policy.hide))) if policy.hide else policy


def _add_agent_keys(config: Config, name: str, base: str, table: dict[str, Any]) -> None:
    keys = config._agent_keys.get(base, AgentKeys()).with_table(table)
    if keys == AgentKeys():
        config._agent_keys.pop(name, None)
    else:
        config._agent_keys[name] = keys


def _with_whole_paths(key: str, value: object) -> object:
    def whole(path: Any) -> object:
        return (whole_pattern if key == "hide" else whole_path)(key, path) if _is_path(path) else path

    if isinstance(value, dict):  # In bind_at, only the keys are paths of the host.
        return {whole(host): inside for host, inside in value.items()}
    return list(map(whole, value)) if isinstance(value, list) else whole(value)


def _is_path(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _values(fields: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise SandboxPolicyError(
            f'Expected fields and their values, such as {{"memory_bytes": "1G"}}, not {quoted(fields)}.'
        )
    _check_keys(fields, keys)
    return {key: _from_text(key, value) if isinstance(value, str) else value for key, value in fields.items()}


def _from_text(key: str, text: str) -> object:
    if key in ("keep_env", "deny_syscalls") and text.strip().lower() == "none":
        return ()
    if text.strip().lower() in NO_LIMIT and key in (*_NUMBER_KEYS, "workdir", "keep_env", "image", "home", "hostname"):
        return ("*",) if key == "keep_env" else None
    if key not in _NUMBER_KEYS or key in (*SIZES, *TIMES, "max_hold_seconds"):
        return text
    with _within(key):
        try:
            return int(text) if text.strip().isdigit() else float(text)
        except ValueError:
            raise SandboxPolicyError(f"{quoted(text)} is not a number.") from None


def _check_keys(fields: Mapping[str, Any], keys: Collection[str]) -> None:
    for key in fields:
        if key not in keys:
            meant = _MEANT.get(str(key).lower().replace("-", "_"))
            hint = f"Did you mean {meant!r}?" if meant in keys else _hint(str(key), keys)
            raise SandboxPolicyError(f"Unknown key {quoted(key)}. {hint}")


def _hint(name: str, known: Collection[str]) -> str:
    start = str(name)[:100]  # Matching is quadratic in the length.
    near = get_close_matches(start.lower(), known, n=1) or get_close_matches(start, known, n=1)
    if near:
        return f"Did you mean {quoted(near[0])}?"
    more = " and more" * (len(known) > _MOST_NAMES_SHOWN)
    return f"Choose from {', '.join(map(quoted, islice(known, _MOST_NAMES_SHOWN)))}{more}."
