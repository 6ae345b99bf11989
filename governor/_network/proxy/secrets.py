"""One box's secrets: putting their values into requests, and taking them out of replies."""

from __future__ import annotations

import base64
import binascii
import re
from urllib.parse import quote_from_bytes

from governor._network.proxy.heads import Headers
from governor._policy.hosts import AllowList
from governor._policy.masking import Swaps
from governor._policy.secrets import KNOWN_PREFIXES, known_prefix, stand_in, with_value
from governor._protocol.proxying import Greeting

_MOST_LOGINS = 16
_KEY_PARAMETER = re.compile(rb"(?<![^&])((?=[^&=]*(?:key|token|secret|auth|pass|appid))[^&=]*=)([^&]*)", re.IGNORECASE)
_ANY_PREFIX = b"(?:%s)?" % b"|".join(map(re.escape, KNOWN_PREFIXES))


class Secrets:
    def __init__(self, greeting: Greeting) -> None:
        self.authority, self.trusted = greeting.authority, greeting.trusted
        self._hosts = {name: AllowList(hosts) for name, hosts in greeting.secrets}
        self._values = greeting.values
        self._logins: dict[bytes, bytes] = {}  # Each Basic login as it was sent, and as the agent wrote it.
        self._note_change()

    def names_for(self, host: str, port: int) -> list[str]:
        """Those that may be sent there. Port 80 is for plain HTTP, which gets none."""
        return [name for name, hosts in self._hosts.items() if port != 80 and hosts.match(host, port)]

    def replace(self, name: str, value: bytes) -> None:
        self._values = with_value(self._values, name, value)
        self._note_change()

    def filled_in(self, headers: Headers, names: list[str]) -> Headers:
        def fill(text: bytes) -> bytes:
            for name in names:
                text = self._current[name].join(self._stand_ins[name].split(text))
            return text

        result = []
        for header, text in headers:
            if text[:6].lower() == b"basic " and (login := _decoded(text[6:])) != (filled := fill(login)):
                text = text[:6] + self._remembered(base64.b64encode(filled), text[6:].strip())
            result.append((header, fill(text)))
        return result

    def filled_in_query(self, target: bytes, names: list[str]) -> bytes:
        """Only a parameter that is named like a key gets the value. A server may publish any other, such as `text`."""

        def fill(parameter: re.Match[bytes]) -> bytes:
            for name in names:
                if self._stand_ins[name].fullmatch(parameter[2]):
                    return parameter[1] + quote_from_bytes(self._current[name], safe="").encode()
            return parameter[0]

        path, mark, query = target.partition(b"?")
        return path + mark + _KEY_PARAMETER.sub(fill, query)

    def _remembered(self, sent: bytes, written: bytes) -> bytes:
        if sent not in self._logins:
            self._logins = dict(list(self._logins.items())[-_MOST_LOGINS:]) | {sent: written}
            self._note_change()
        return sent

    def _note_change(self) -> None:
        self._current = dict(self._values)
        # The agent may hold the stand-in of an earlier value, which had another prefix or none.
        prefixed = {name for name, value in self._values if known_prefix(value)}
        self._stand_ins = {
            name: re.compile((_ANY_PREFIX if name in prefixed else b"") + stand_in(name)) for name in self._current
        }
        self.swaps = Swaps.hiding(self._values, self._logins.items())
        self.swaps_in_place = Swaps(
            {text: instead[: len(text)].ljust(len(text), b"-") for text, instead in self.swaps.instead.items()}
        )


class Scrubber:
    """One body or message, which passes in parts. It holds nothing back but what may be the start of a value.

    With `keeps_length`, each stand-in is cut or padded to the length of the text that it replaces.
    """

    def __init__(self, secrets: Secrets, keeps_length: bool = False) -> None:
        self._secrets = secrets
        self._keeps_length = keeps_length
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        clean, self._held = self._swaps.of_part(self._held + data)
        return clean

    def finish(self) -> bytes:
        rest, self._held = self._held, b""
        return self._swaps.of_whole(rest)

    @property
    def _swaps(self) -> Swaps:
        return self._secrets.swaps_in_place if self._keeps_length else self._secrets.swaps


def _decoded(text: bytes) -> bytes:
    try:
        return base64.b64decode(text)
    except binascii.Error:
        return b""
