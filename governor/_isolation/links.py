"""Refusing a policy whose paths an agent has redirected, by leaving a symlink in a writable bind."""

from __future__ import annotations

import os
from collections.abc import Sequence

from governor._policy.links import is_installed_python, link_out_of
from governor._protocol.specs import Policy
from governor.errors import SandboxPolicyError


def check_binds(policy: Policy) -> None:
    for name in ("bind_rw", "bind_cow"):
        for path in getattr(policy, name):
            check_path(name, path, policy.writable)
    for path in policy.bind_ro if policy.writable else ():
        if (link := link_out_of(policy.writable, path)) and not _is_venvs_python(link, path):
            raise refusal("bind_ro", path, link)


def check_path(what: str, path: str | None, writable_binds: Sequence[str]) -> None:
    if path and path.startswith("/") and (link := link_out_of(writable_binds, path)):
        raise refusal(what, path, link)


def refusal(what: str, path: str, link: str) -> SandboxPolicyError:
    through = "" if link == path else f" goes through {link}, which"
    return SandboxPolicyError(
        f"{what}: {path}{through} is a symlink that leads out of a writable bind, so an agent may have made it. "
        f"If you do mean {os.path.realpath(path)}, give that path instead. Otherwise remove the link."
    )


def _is_venvs_python(link: str, path: str) -> bool:
    venv = os.path.dirname(os.path.dirname(link))
    return os.path.isfile(f"{venv}/pyvenv.cfg") and is_installed_python(os.path.realpath(path))
