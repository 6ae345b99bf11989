"""Published ports, as the command line names them."""

from __future__ import annotations

from governor._text.names import quoted
from governor.errors import SandboxPolicyError


def parse_published(text: str) -> tuple[int, int]:
    """Read `[HOST:]PORT`. Return the port inside and the host's port, which is 0 if any will do."""
    words = text.split(":")
    if len(words) > 2 or not all(map(_is_port, words)):
        raise SandboxPolicyError(
            f"{quoted(text)} is no port to publish. Give a port from 1 to 65535, as in 8000, or the host's port and "
            "then the one inside, as in 8080:8000. The host's address is always 127.0.0.1."
        )
    return int(words[-1]), int(words[0]) if len(words) == 2 else 0


def checked_published(texts: list[str], denies_network: bool) -> tuple[tuple[int, int], ...]:
    pairs = tuple(dict.fromkeys(map(parse_published, texts)))
    if len(dict(pairs)) < len(pairs):
        raise SandboxPolicyError("--publish names a port inside twice. Give it one port of the host's.")
    if pairs and not denies_network:
        raise SandboxPolicyError(
            "--publish is an opening in a closed network, and this one is open, so its ports are the host's already. "
            "Use them directly, or close the network with --no-network."
        )
    return pairs


def published(port: int, host_port: int) -> str:
    """Return the sentence that tells the user where a port is."""
    return f"Port {port} inside is 127.0.0.1:{host_port} on this host."


def _is_port(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) <= 5 and 1 <= int(word) <= 65535
