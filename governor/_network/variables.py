"""The environment variables that name the caller's own proxy. They are for Governor's proxy, and not for the agent."""

from __future__ import annotations

from collections.abc import Mapping

_READ = (b"http_proxy", b"https_proxy", b"all_proxy", b"no_proxy")


def callers_proxies(env: Mapping[bytes, bytes]) -> dict[str, str]:
    names = [spelling for name in _READ for spelling in (name, name.upper())]
    return {name.decode(): env[name].decode(errors="replace") for name in names if env.get(name)}


def without_proxies(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """In a closed network an inherited proxy is out of reach, and its setting may hold a password."""
    return {name: value for name, value in env.items() if not name.lower().endswith(b"_proxy")}
