"""The caller's side of `secrets`: reading their values, and all that the proxy needs in order to send them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from governor._policy.secrets import Values, checked_value
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy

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
