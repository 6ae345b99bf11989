"""The address on which the service listens."""

from __future__ import annotations

import re

from governor.errors import SandboxPolicyError

DEFAULT_ADDRESS = "127.0.0.1:9877"


def parse_address(text: str) -> tuple[str, int]:
    """Parse `HOST:PORT`, `[IPV6]:PORT` or a bare port.

    A bare port means loopback, so that the service listens on every address only when it is explicitly told to.
    """
    match = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]*)):)?([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > 65535:
        raise SandboxPolicyError(
            f"--listen: {text!r} is not an address. Write HOST:PORT, such as {DEFAULT_ADDRESS}, [::1]:9877 "
            "or 0.0.0.0:9877."
        )
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
