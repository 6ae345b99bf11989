"""JSON encoding without the `json` package, whose import of `re` would grow every keeper by a third."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

try:
    from _json import encode_basestring_ascii, make_encoder

    _encode: Any = make_encoder(None, str, encode_basestring_ascii, None, ":", ",", False, False, False)
except (ImportError, TypeError):  # an interpreter without CPython's accelerator
    from json import JSONEncoder

    _encode = JSONEncoder(separators=(",", ":"), allow_nan=False).iterencode


def encode_line(record: dict[str, Any]) -> bytes:
    return ("".join(_encode(record, 0)) + "\n").encode("ascii")
