"""The heads of HTTP messages: what a client asks for, what is passed on, and the proxy's own replies."""

from __future__ import annotations

import re
from typing import NamedTuple

import h11

from governor._policy.hosts import join_port

Headers = list[tuple[bytes, bytes]]

MOST_HEAD_BYTES = 64 << 10
MOST_HEADERS = 200
_URLS_START = re.compile(rb"\A[A-Za-z]+://[^/?#]*")
_FOR_ONE_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate upgrade http2-settings".split()
)
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))


class Endpoint(NamedTuple):
    """Where a connection was meant to lead. `host` is a name or an address, as `canonical_host` spells it."""

    host: str
    port: int

    @property
    def authority(self) -> str:
        return join_port(self.host, self.port)


class Failure(Exception):
    """Why a connection or a request goes no further. A client that speaks HTTP is told, with this status."""

    is_for_client = True

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status

    def reply(self) -> bytes:
        """The status line holds the text too, since that is all that some clients show."""
        line = re.sub(r"[^ -~]", "?", str(self))[:700]
        body = f"Governor's proxy: {line}\n"
        headers = f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
        return f"HTTP/1.1 {self.status} {line}\r\n{headers}\r\n\r\n{body}".encode()


class Refusal(Failure):
    """A place that the policy doesn't allow."""

    def __init__(self, target: Endpoint, why: str) -> None:
        self.host = target.host
        self.port = target.port
        super().__init__(403, f"{target.authority} {why}.")


class HostDown(Failure):
    """An allowed host that can't be reached. A reply would make it seem to be up, so its client gets a reset."""

    is_for_client = False


def headers_to_pass_on(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """All but those that were meant for the proxy, and a length that chunking overrides."""
    headers = message.headers.raw_items()
    dropped = set(_FOR_ONE_HOP)
    for name, value in headers:
        if (name := name.lower()) == b"connection":
            dropped |= {word.strip() for word in value.lower().split(b",")} - _FRAMING
        elif name == b"transfer-encoding":
            dropped.add(b"content-length")
    return [(name, value) for name, value in headers if name.lower() not in dropped]


def upgrade_headers(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """An offer of HTTP/2 is valid only with its settings."""
    offers, settings = (
        [(name, value) for name, value in message.headers.raw_items() if name.lower() == wanted]
        for wanted in (b"upgrade", b"http2-settings")
    )
    return [(b"Connection", b"Upgrade" + b", HTTP2-Settings" * bool(settings)), *offers, *settings] if offers else []


def onward_request(request: h11.Request, target: Endpoint, credentials: Headers) -> h11.Request:
    """The request as the caller's own proxy gets it. Whatever site the client names, it is for `target`."""
    if request.method == b"CONNECT":
        raise Failure(400, f"{target.authority} is not a proxy.")
    host = target.authority.removesuffix(":80").encode()
    path = _URLS_START.sub(b"", request.target)
    headers = [(b"Host", host)]
    headers += [(name, value) for name, value in headers_to_pass_on(request) if name.lower() != b"host"]
    headers += upgrade_headers(request) or [(b"Connection", b"close")]
    url = b"http://%s/%s" % (host, path.removeprefix(b"/"))
    return h11.Request(method=request.method, target=url, headers=headers + credentials)


def response_head(response: h11.Response | h11.InformationalResponse, headers: Headers) -> bytes:
    lines = [b"HTTP/1.1 %d %s" % (response.status_code, response.reason), *map(b": ".join, headers), b"", b""]
    return b"\r\n".join(lines)


def body_bytes(response: h11.Response, method: bytes) -> int | None:
    """The length of the body that follows, if the head gives it."""
    if method == b"HEAD" or response.status_code in (204, 304):
        return 0
    headers = {name.lower(): value for name, value in response.headers.raw_items()}
    length = headers.get(b"content-length")
    return None if length is None or b"transfer-encoding" in headers else int(length)
