"""The caller's own proxy, as its environment names it."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from governor._policy.hosts import address_of, join_port
from governor.errors import SandboxNotAvailable


@dataclass(frozen=True)
class Upstream:
    host: str
    port: int
    credentials: list[tuple[bytes, bytes]] = field(repr=False)


class Upstreams:
    """Which proxy, if any, leads to a place. Raises SandboxNotAvailable for one that can't be used."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._for_http = _named_by(variables, "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
        self._for_tunnels = _named_by(variables, "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")
        exceptions = variables.get("no_proxy") or variables.get("NO_PROXY", "")
        self._exceptions = exceptions.lower().replace(",", " ").split()

    def choose(self, host: str, port: int) -> Upstream | None:
        upstream = self._for_http if port == 80 else self._for_tunnels
        return None if upstream is None or any(_covers(entry, host, port) for entry in self._exceptions) else upstream


def _named_by(variables: Mapping[str, str], *names: str) -> Upstream | None:
    name = next((name for name in names if variables.get(name, "").strip()), None)
    if name is None:
        return None
    text = variables[name].strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname:
            secret = b":".join(unquote_to_bytes(part or "") for part in (url.username, url.password))
            credentials = [(b"Proxy-Authorization", b"Basic " + b64encode(secret))] if url.username else []
            return Upstream(url.hostname, url.port or 80, credentials)
    except ValueError:
        pass
    # The value is left out, since it may hold a password and this text goes into the history.
    raise SandboxNotAvailable(
        f"Allowed connections, and a build's, go through the caller's proxy, but {name} is not of the form "
        f"http://[USER:PASSWORD@]HOST:PORT. SOCKS and https:// proxies can't be used. Change {name}, or unset it."
    )


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of no_proxy, which is a domain, an address or a range, holds this place."""
    if address := address_of(host):
        try:
            return address in ip_network(entry, strict=False)
        except ValueError:
            pass
    domain = "." + entry.lstrip("*.")
    return entry == "*" or f".{host}".endswith(domain) or f".{join_port(host, port)}".endswith(domain)
