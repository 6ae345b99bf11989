"""Finding a secret's value in text, in each of its usual forms, and putting the stand-in in its place."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote_from_bytes

from governor._policy.secrets import MOST_VALUE_BYTES, Values, stand_in
from governor.errors import SandboxPolicyError

Span = tuple[int, int, bytes]  # Where a value starts, where it ends, and what takes its place.

MOST_FORM_BYTES = 6 * MOST_VALUE_BYTES  # JSON may spend six characters on a byte.
_NOT_IN_TEXT = rb"[\0-\x06\x0e-\x1a\x1c-\x1f]"


class Swaps:
    """The texts that an agent must not get, each with the one that takes its place."""

    def __init__(self, instead: Mapping[bytes, bytes]) -> None:
        self.instead = instead

    @classmethod
    def hiding(cls, values: Values, others: Iterable[tuple[bytes, bytes]] = ()) -> Swaps:
        pairs = [(value, stand_in(name, value)) for name, value in values]
        return cls({form: instead for value, instead in (*pairs, *others) for form in forms(value)})

    def spans(self, data: bytes) -> list[Span]:
        if not any(text in data for text in self.instead):  # This is many times as fast as the pattern.
            return []
        return [(found.start(), found.end(), self.instead[found[0]]) for found in self._pattern.finditer(data)]

    def of_whole(self, data: bytes) -> bytes:
        return replaced(data, self.spans(data))

    def of_part(self, data: bytes) -> tuple[bytes, bytes]:
        """What may go on now, and an end that must wait because the next part could complete a value."""
        sure = []
        done = 0
        for start, end, instead in self.spans(data):
            if start >= self._start_of_doubt(data, done):
                break
            sure.append((start, end, instead))
            done = end
        doubt = self._start_of_doubt(data, done)
        return replaced(data[:doubt], sure), data[doubt:]

    @functools.cached_property
    def _pattern(self) -> re.Pattern[bytes]:
        return re.compile(b"|".join(map(re.escape, sorted(self.instead, key=len, reverse=True))))

    def _start_of_doubt(self, data: bytes, least: int) -> int:
        start = len(data)
        for text in self.instead:
            at = data.find(text[0], max(least, len(data) - len(text) + 1), start)
            while at >= 0 and not text.startswith(data[at:]):
                at = data.find(text[0], at + 1, start)
            start = start if at < 0 else at
        return start


def replaced(data: bytes, spans: list[Span]) -> bytes:
    if not spans:
        return data
    pieces = []
    done = 0
    for start, end, instead in spans:
        pieces += [data[done:start], instead]
        done = end
    return b"".join((*pieces, data[done:]))


def check_is_text(data: bytes, what: str) -> None:
    """For data that holds a value. A binary format has lengths and offsets, which a stand-in would make wrong."""
    try:
        data.decode()
        is_text = not re.search(_NOT_IN_TEXT, data)
    except UnicodeError:
        is_text = False
    if not is_text:
        raise SandboxPolicyError(
            f"{what} holds a secret's value and is not UTF-8 text, so putting the stand-in there could damage it. "
            "Take the value out, or make it with the stand-in, which the secret's variable holds in the sandbox."
        )


def forms(value: bytes) -> set[bytes]:
    """A value may stand in JSON or in a URL, and libraries differ in what they escape."""

    def escaped(text: bytes, characters: bytes, form: bytes) -> bytes:
        return re.sub(b"[%s]" % characters, lambda found: form % found[0][0], text)

    in_json = json.dumps(value.decode("latin-1"))[1:-1].encode()
    in_urls = {quote_from_bytes(value, safe=safe).encode() for safe in ("", "/", "!'()*")}
    in_urls |= {one.replace(b"%20", b"+") for one in in_urls}
    return {
        *(value, in_json, in_json.replace(b"/", b"\\/"), *in_urls),
        *(re.sub(rb"%..", lambda found: found[0].lower(), one) for one in in_urls),
        escaped(in_json, b"<>&", rb"\u%04x"),  # Go's
        escaped(in_json, b"<>&='", rb"\u%04x"),  # Gson's
        escaped(in_json, b"<>&+'`", rb"\u%04X"),  # .NET's
    }
