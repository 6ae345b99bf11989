"""One box's secrets: putting their values into requests, and taking them out of replies."""

from __future__ import annotations

import base64
import binascii
import json
import re
from collections.abc import Mapping
from urllib.parse import quote_from_bytes

from governor._egress.proxy.heads import Headers
from governor._protocol.proxying import Rules
from governor._values.hosts import AllowList
from governor._values.secrets import stand_in, with_value

_MOST_LOGINS = 16


class Secrets:
    def __init__(self, rules: Rules) -> None:
        self.authority, self.trusted = rules.authority, rules.trusted
        self._hosts = {name: AllowList(hosts) for name, hosts in rules.secrets}
        self._values = rules.values
        self._logins: dict[bytes, bytes] = {}  # Each Basic login as it was sent, and as the agent wrote it.
        self._note_change()

    def names_for(self, host: str, port: int) -> list[str]:
        """Those that may be sent there. Some clients tunnel plain HTTP too, to port 80."""
        return [name for name, hosts in self._hosts.items() if port != 80 and hosts.match(host, port)]

    def replace(self, name: str, value: bytes) -> None:
        self._values = with_value(self._values, name, value)
        self._note_change()

    def filled_in(self, headers: Headers, names: list[str]) -> Headers:
        def fill(text: bytes) -> bytes:
            for name in names:
                text = text.replace(stand_in(name), self._current[name])
            return text

        result = []
        for header, text in headers:
            if text[:6].lower() == b"basic " and (login := _decoded(text[6:])) != (filled := fill(login)):
                text = text[:6] + self._remembered(base64.b64encode(filled), text[6:].strip())
            result.append((header, fill(text)))
        return result

    def _remembered(self, sent: bytes, written: bytes) -> bytes:
        if sent not in self._logins:
            self._logins = dict(list(self._logins.items())[-_MOST_LOGINS:]) | {sent: written}
            self._note_change()
        return sent

    def _note_change(self) -> None:
        self._current = dict(self._values)
        pairs = [*((value, stand_in(name)) for name, value in self._values), *self._logins.items()]
        self.swaps = Swaps({form: instead for value, instead in pairs for form in _forms(value)})


class Swaps:
    """The texts that no reply may hold, each with the one that takes its place."""

    def __init__(self, instead: Mapping[bytes, bytes]) -> None:
        self._instead = instead
        self._pattern = re.compile(b"|".join(map(re.escape, sorted(instead, key=len, reverse=True))))

    def of_whole(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda found: self._instead[found[0]], data) if self._is_in(data) else data

    def of_part(self, data: bytes) -> tuple[bytes, bytes]:
        """What may go on now, and an end that must wait because the next part could complete a value."""
        pieces, done = [], 0
        for found in self._pattern.finditer(data) if self._is_in(data) else ():
            if found.start() >= self._start_of_doubt(data, done):
                break
            pieces += [data[done : found.start()], self._instead[found[0]]]
            done = found.end()
        doubt = self._start_of_doubt(data, done)
        return b"".join((*pieces, data[done:doubt])), data[doubt:]

    def _is_in(self, data: bytes) -> bool:
        return any(text in data for text in self._instead)  # This is many times as fast as the pattern.

    def _start_of_doubt(self, data: bytes, least: int) -> int:
        start = len(data)
        for text in self._instead:
            at = max(least, len(data) - len(text) + 1)
            while (at := data.find(text[0], at, start)) >= 0 and not text.startswith(data[at:]):
                at += 1
            start = start if at < 0 else at
        return start


class Scrubber:
    """One body or message, which passes in parts. It holds nothing back but what may be the start of a value."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        clean, self._held = self._secrets.swaps.of_part(self._held + data)
        return clean

    def finish(self) -> bytes:
        rest, self._held = self._held, b""
        return self._secrets.swaps.of_whole(rest)


def _forms(value: bytes) -> set[bytes]:
    """A server that repeats a header may do so in JSON or in a URL, and libraries differ in what they escape."""

    def escaped(text: bytes, characters: bytes, form: bytes) -> bytes:
        return re.sub(b"[%s]" % characters, lambda found: form % found[0][0], text)

    in_json = json.dumps(value.decode("latin-1"))[1:-1].encode()
    in_urls = {quote_from_bytes(value, safe=safe).encode() for safe in ("", "/")}
    return {
        *(value, in_json, in_json.replace(b"/", b"\\/"), *in_urls),
        *(re.sub(rb"%..", lambda found: found[0].lower(), one) for one in in_urls),
        escaped(in_json, b"<>&", rb"\u%04x"),  # Go's
        escaped(in_json, b"<>&='", rb"\u%04x"),  # Gson's
        escaped(in_json, b"<>&+'`", rb"\u%04X"),  # .NET's
    }


def _decoded(text: bytes) -> bytes:
    try:
        return base64.b64decode(text)
    except binascii.Error:
        return b""
