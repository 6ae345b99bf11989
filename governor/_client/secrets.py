"""The caller's side of `secrets`: reading their values, and keeping them out of all that is handed to an agent."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from governor._client.steps import Steps
from governor._policy.secrets import LEAST_VALUE_BYTES, MOST_VALUE_BYTES, Values, checked_value
from governor.errors import SandboxNotAvailable, SandboxPolicyError

if TYPE_CHECKING:
    from governor._policy.masking import Span
    from governor.policy import SandboxPolicy

_PIECE_BYTES = 512 << 10  # A keeper's loop stands still while it searches one piece.

Search = Callable[[Values, bytes], Steps["list[Span]"]]

_handed_on: ContextVar[Values | None] = ContextVar("handed_on", default=None)


@contextlib.contextmanager
def handed_on(values: Values) -> Iterator[None]:
    """Meanwhile these stand for the caller's variables. A fork gets its values so, as does a job on a Ray node."""
    token = _handed_on.set(values)
    try:
        yield
    finally:
        _handed_on.reset(token)


def all_handed_on() -> Values:
    """A policy may lack some of these secrets, as a fork's can. Their values must still stay outside."""
    return _handed_on.get() or []


def values_for(policy: SandboxPolicy) -> Values:
    values: Values = []
    for name, _ in policy.secrets:
        given = [pair for pair in all_handed_on() if pair[0] == name]
        if not given and name not in os.environ:
            raise SandboxPolicyError(f"The secret {name} is not set. Set that variable, or take it out of secrets.")
        values += given or [(name, checked_value(name, os.fsencode(os.environ[name])))]
    return values


def authority() -> tuple[bytes, bytes]:
    try:
        from governor._network.authority import own_authority
    except ImportError:
        raise SandboxNotAvailable(
            "secrets needs the package cryptography. In a clone of Governor, run: pip install '.[secrets]'"
        ) from None
    return own_authority()


class Masker:
    """It hides the `known` values, and whatever the caller's own variables of those names hold at the moment.

    A lasting sandbox's keeper may know more: a caller can attach to it, and any caller can set a new value. A keeper
    gives no value back, so `ask_keeper` has it say where values stand in a text. `names` are those of its secrets.
    """

    def __init__(self, known: Values, names: Iterable[str] = (), ask_keeper: Search | None = None) -> None:
        self._known = known
        self._names = {*names, *(name for name, _ in known)}
        self._ask_keeper = ask_keeper

    def __bool__(self) -> bool:
        return bool(self._names)

    def words(self, words: list[bytes]) -> Steps[list[bytes]]:
        """Such as arguments and variables. None may hold a NUL."""
        if not self or not words:
            return words
        from governor._policy.masking import replaced

        joined = b"\0".join(words)
        spans = yield from self._spans(memoryview(joined))
        return replaced(joined, spans).split(b"\0")

    def data(self, data: memoryview, what: str) -> Steps[memoryview]:
        """Such as a file or a command's input. If it is binary and holds a value, the error calls it `what`."""
        spans = (yield from self._spans(data)) if self else []
        if not spans:
            return data
        from governor._policy.masking import check_is_text, replaced

        whole = bytes(data)
        check_is_text(whole, what)
        return memoryview(replaced(whole, spans))

    def _spans(self, data: memoryview) -> Steps[list[Span]]:
        from governor._policy.masking import MOST_FORM_BYTES, Swaps

        values = self._callers_values() + self._known
        spans: list[Span] = []
        at = 0
        while at < len(data):
            # A piece runs on into the next, so that a value which starts in it is whole.
            piece = bytes(data[at : at + _PIECE_BYTES + MOST_FORM_BYTES])
            if self._ask_keeper:
                found = yield from self._ask_keeper(values, piece)
            else:
                found = Swaps.hiding(values).spans(piece)
            spans += [(at + start, at + end, instead) for start, end, instead in found if start < _PIECE_BYTES]
            at = max(at + _PIECE_BYTES, spans[-1][1] if spans else 0)
        return spans

    def _callers_values(self) -> Values:
        values = [(name, os.fsencode(os.environ.get(name, "")).strip()) for name in sorted(self._names)]
        return [(name, value) for name, value in values if LEAST_VALUE_BYTES <= len(value) <= MOST_VALUE_BYTES]
