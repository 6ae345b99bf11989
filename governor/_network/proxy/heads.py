"""The heads of HTTP messages: what a client asks for, what is passed on, and the proxy's own replies."""

from __future__ import annotations

import re
from dataclasses import dataclass

import h11

from governor._policy.hosts import MOST_NAME_CHARS, canonical_host, join_port, split_port

Headers = list[tuple[bytes, bytes]]

MOST_HEAD_BYTES = 64 << 10
MOST_HEADERS = 200
_URL = re.compile(r"(?i:http|ws)://(?:[^/?#]*@)?([^/?#]*)([^#]*)(?:#.*)?")
_FOR_ONE_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate upgrade http2-settings".split()
)
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))


class Failure(Exception):
    """A request that the proxy answers itself, with this status and text."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status

    def reply(self) -> bytes:
        """The status line holds the text too, since that is all that most clients show of a failed CONNECT."""
        line = re.sub(r"[^ -~]", "?", str(self))[:700]
        body = f"Governor's proxy: {line}\n"
        headers = f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
        return f"HTTP/1.1 {self.status} {line}\r\n{headers}\r\n\r\n{body}".encode()


class Refusal(Failure):
    """A place that the policy doesn't allow."""

    def __init__(self, host: str, port: int, why: str) -> None:
        self.host, self.port = host[:MOST_NAME_CHARS], port
        super().__init__(403, f"{join_port(self.host, port)} {why}.")


@dataclass(frozen=True)
class RequestTarget:
    """Where a request leads. `path` is None for a tunnel."""

    host: str
    port: int
    path: str | None

    @property
    def authority(self) -> str:
        return join_port(self.host, self.port)


def target_of(request: h11.Request) -> RequestTarget:
    text = request.target.decode("ascii")
    if request.method == b"CONNECT":
        authority, path = text, None
    elif url := _URL.fullmatch(text):
        authority, path = url[1], url[2] if url[2].startswith("/") else "/" + url[2]
    else:
        raise Failure(400, "This is a proxy. Ask it for a whole http:// URL, or use CONNECT, as https:// needs.")
    try:
        name, port = split_port(authority)
    except ValueError as error:
        raise Failure(400, f"The request's target is malformed: {error}.") from None
    if not name or (port is None and path is None):
        raise Failure(400, "The request's target lacks its host or its port.")
    if (host := canonical_host(name)) is None:
        raise Refusal(name, port or 80, "is not a name or an address that allow_hosts could hold")
    return RequestTarget(host, port or 80, path)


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


def onward_request(request: h11.Request, target: RequestTarget, for_proxy: Headers | None) -> h11.Request:
    """The request as the server gets it, or as another proxy does, which is also sent `for_proxy`."""
    # The client's own Host could pick a site that is not allowed, on a server that holds many.
    host = target.authority.removesuffix(":80")
    headers = [(b"Host", host.encode())]
    headers += [(name, value) for name, value in headers_to_pass_on(request) if name.lower() != b"host"]
    headers += upgrade_headers(request) or [(b"Connection", b"close")]
    url = f"{target.path}" if for_proxy is None else f"http://{host}{target.path}"
    return h11.Request(method=request.method, target=url, headers=headers + (for_proxy or []))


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
