"""Making the agent's variables and its private HOME agree with the view, under either kind of isolation."""

from __future__ import annotations

import os
import pwd
from collections.abc import Iterable
from typing import Protocol

from governor._protocol.specs import BoxSpec


class AnyView(Protocol):
    def hidden_part(self, path: str, /) -> str | None: ...
    def on_host(self, path: str, /) -> str: ...
    def is_writable(self, path: str, /) -> bool: ...
    def provide(self, folder: str, /) -> bool: ...


_TEMPORARY = (b"TMPDIR", b"TMP", b"TEMP", b"TEMPDIR")
# Folders that programs write to, and find below HOME when the variable is unset.
_WRITTEN = (b"XDG_CACHE_HOME", b"XDG_CONFIG_HOME", b"XDG_DATA_HOME", b"XDG_STATE_HOME", b"XDG_RUNTIME_DIR")
# Paths that programs read, and fail on if they are missing, though they have a default that works.
_READ = (
    *(b"SSL_CERT_FILE", b"SSL_CERT_DIR", b"REQUESTS_CA_BUNDLE", b"CURL_CA_BUNDLE", b"NODE_EXTRA_CA_CERTS"),
    *(b"GIT_SSL_CAINFO", b"PIP_CERT", b"JAVA_HOME", b"GOROOT", b"PYTHONHOME", b"VIRTUAL_ENV", b"CONDA_PREFIX"),
    *(b"SHELL", b"LOCPATH", b"TZDIR"),
)
_SOCKETS = (b"SSH_AUTH_SOCK", b"DBUS_SESSION_BUS_ADDRESS", b"DOCKER_HOST")
_UNDOTTED_SETTINGS = ("go", "nltk_data")


def mend_paths(env: dict[bytes, bytes], view: AnyView, temporary: bytes = b"/tmp") -> list[str]:
    """Give each well-known variable that names a path something to point at, or else take it away. Returns warnings."""
    warnings = []
    for name in (*_TEMPORARY, *_WRITTEN):
        path = os.fsdecode(env.get(name, b""))
        if not path.startswith("/") or _is_usable(path, view, must_be_writable=name != b"XDG_CONFIG_HOME"):
            continue
        if name in _TEMPORARY:
            env[name] = temporary
        else:
            del env[name]
    for name in _READ:
        path = os.fsdecode(env.get(name, b""))
        if path.startswith("/") and os.path.exists(path) and view.hidden_part(path):
            del env[name]
            if name not in (b"VIRTUAL_ENV", b"CONDA_PREFIX", b"SHELL"):  # The first two have a warning of their own.
                warnings.append(
                    f"{name.decode()} is not passed on, since {path} is outside the sandbox's view. "
                    "Bind it with bind_ro (--ro)."
                )
    for name in _SOCKETS:
        path = os.fsdecode(env.get(name, b"")).removeprefix("unix://").removeprefix("unix:path=").partition(",")[0]
        if path.startswith("/") and os.path.exists(path) and view.hidden_part(path):
            del env[name]
    return warnings


def settings_below(callers_home: str, binds: Iterable[str]) -> list[tuple[str, str]]:
    """The binds that are settings in the caller's home, each by its path below that and its whole path.

    They get symlinks in the private HOME, where tools look for them, so that `rm -rf ~` takes only the links.
    """
    prefix, found = os.path.normpath(callers_home) + "/", dict[str, str]()
    for path in sorted(set(map(os.path.normpath, binds))):
        parts = path.removeprefix(prefix).split("/")
        is_setting = path.startswith(prefix) and (parts[0].startswith(".") or parts[0] in _UNDOTTED_SETTINGS)
        if is_setting and not any("/".join(parts[:end]) in found for end in range(1, len(parts))):
            found["/".join(parts)] = path
    return list(found.items())


def callers_home(spec: BoxSpec) -> str:
    home = os.fsdecode(spec.env.get(b"HOME", b""))
    return home if home.startswith("/") and not spec.home_is_given else home_of_user()


def home_of_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return "/"


def _is_usable(folder: str, view: AnyView, must_be_writable: bool) -> bool:
    if not view.hidden_part(folder):
        return os.path.isdir(view.on_host(folder)) and (view.is_writable(folder) or not must_be_writable)
    # With a read-only root, a folder of its own would be one more place to write than the policy allows.
    return view.is_writable(folder) and view.provide(folder)
