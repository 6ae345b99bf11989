"""The entries of `allow_hosts` and `host_ports`."""

from __future__ import annotations

from governor._values.limits import checked_number
from governor.errors import SandboxPolicyError


def checked_hosts(entries: tuple[object, ...]) -> tuple[str, ...]:
    for entry in entries:
        if not isinstance(entry, str) or not entry:
            raise SandboxPolicyError(f"allow_hosts must hold names such as 'example.com', not {entry!r}.")
    return tuple(map(str, entries))


def checked_ports(ports: tuple[object, ...]) -> tuple[int, ...]:
    return tuple(int(checked_number("host_ports", port, 1, 65535, whole=True)) for port in ports)
