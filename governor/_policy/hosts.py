"""The entries of `allow_hosts` and `host_ports`, and which places they allow."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from governor._policy.limits import checked_number
from governor._text.names import quoted
from governor.errors import SandboxPolicyError

if TYPE_CHECKING:
    from ipaddress import IPv4Address, IPv6Address

    Address = IPv4Address | IPv6Address

Match = Literal["listed", "wildcard"]

OPENINGS = ("allow_hosts", "host_ports")  # These fields can be changed in a live box.
GATEWAY_ADDRESS = "192.0.0.1"
# The resolver would give an address to any name that a client made with a search domain, so there must be none. glibc
# takes one from the host's name unless `search .` forbids it, and musl fails on that line unless ndots is 0.
RESOLVER_SETTINGS = f"nameserver {GATEWAY_ADDRESS}\nsearch .\noptions ndots:0\n".encode()
MOST_NAME_CHARS = 253
MOST_HOSTNAME_CHARS = 64  # This is the kernel's bound.
EVERYWHERE = "*:*"
_MOST_HOST_PORTS = 100  # Each needs two listeners, and all of them travel in one message.
_ANY_PORT = 0
_WEB_PORTS = (80, 443)
_LABEL = r"[a-z0-9_-]{1,63}"
_NUMBER = r"[0-9]+|0x[0-9a-f]*"
# The two IDNA standards turn these letters into different names, which may have different owners.
_AMBIGUOUS_LETTERS = frozenset("\u00df\u1e9e\u03c2\u200c\u200d")
_NAT64_PREFIX = 0x64FF9B << 64


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        self._ports: dict[str, set[int]] = {}  # The key is a host or a pattern.
        for host, ports in map(_parse_entry, entries):
            self._ports.setdefault(host, set()).update(ports)

    def match(self, host: str, port: int) -> Match | None:
        """How a place is allowed, if it is. `host` is a result of `canonical_host`."""
        if self._opens(host, port):
            return "listed"
        if address_of(host):
            return "wildcard" if self._opens("*", _ANY_PORT) else None
        return "wildcard" if any(self._opens(pattern, port) for pattern in _patterns_for(host)) else None

    def has_name(self, name: str) -> bool:
        """Whether the name is allowed on any port."""
        return name in self._ports or any(pattern in self._ports for pattern in _patterns_for(name))

    def _opens(self, host: str, port: int) -> bool:
        ports = self._ports.get(host, ())
        return port in ports or _ANY_PORT in ports


def _patterns_for(name: str) -> list[str]:
    labels = name.split(".")
    return [".".join(["*", *labels[start:]]) for start in range(1, len(labels) + 1)]


def are_same_entry(one: str, other: str) -> bool:
    return _parse_entry(one) == _parse_entry(other)


def split_port(text: str) -> tuple[str, int | None]:
    """The two parts of `host`, `host:port` or `[address]:port`. Raises ValueError for a bad port."""
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        return text, None
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ValueError("a port is a number from 1 to 65535, or * for all")
    return host, int(port)


def join_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def entry_for(host: str, port: int) -> str:
    """The shortest entry of `allow_hosts` that allows this place."""
    entry = join_port(host, port)
    return entry.rpartition(":")[0] if port in _WEB_PORTS else entry


def canonical_host(text: str) -> str | None:
    """The one spelling of an ASCII name or an address, or None if the text is neither."""
    if len(text) > MOST_NAME_CHARS + 1 or not text.isascii():
        return None
    if text.startswith("[") and text.endswith("]") and ":" in text:
        address = address_of(text[1:-1])
        return None if address is None or "%" in text else str(getattr(address, "ipv4_mapped", None) or address)
    name = text.lower().removesuffix(".")
    if len(name) > MOST_NAME_CHARS or not re.fullmatch(rf"(?:{_LABEL}\.)*{_LABEL}", name):
        return None
    # A resolver would read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses, so they must not pass for names.
    if re.fullmatch(_NUMBER, name.rpartition(".")[2]) and not address_of(name):
        return None
    return name


def address_of(host: str) -> Address | None:
    if ":" not in host and not host[-1:].isdigit():
        return None
    from ipaddress import ip_address  # Most policies hold no address, and every caller imports this module.

    try:
        return ip_address(host)
    except ValueError:
        return None


def unwrapped(address: Address) -> Address:
    """The IPv4 address that a mapped or NAT64 address leads to. Any other is returned as it is."""
    from ipaddress import IPv4Address

    if address.version == 6 and int(address) >> 32 in (0xFFFF, _NAT64_PREFIX):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address


def forbidden_kind(host: str) -> str | None:
    """What kind of address this is, if it is one that no entry can allow."""
    if (address := address_of(host)) is None:
        return "a loopback" if host.rpartition(".")[2] == "localhost" else None
    address = unwrapped(address)
    if address.is_loopback:
        return "a loopback"
    if address.is_link_local:
        return "a link-local"
    if address.is_unspecified or (address.version == 4 and address.packed[0] == 0):
        return "an unspecified"
    return None


def checked_hosts(entries: tuple[object, ...]) -> tuple[str, ...]:
    checked = []
    for entry in entries:
        if not isinstance(entry, str):
            raise SandboxPolicyError(f"allow_hosts must hold names such as 'example.com', not {quoted(entry)}.")
        try:
            _parse_entry(entry)
        except ValueError as error:
            raise SandboxPolicyError(f"allow_hosts can't hold {quoted(entry)}: {error}. {_advice(entry)}") from None
        checked.append(str.__str__(entry))
    return tuple(checked)


def checked_name(field: str, name: object, most_chars: int = MOST_NAME_CHARS) -> str:
    """A name for a sandbox, which others can look up."""
    if not isinstance(name, str) or not canonical_host(name) or address_of(name.strip("[].")):
        raise SandboxPolicyError(
            f"{field} takes a name of letters, digits, `-`, `_` and dots, such as 'db', not {quoted(name)}."
        )
    if len(name) > most_chars:
        raise SandboxPolicyError(f"{field} takes a name of at most {most_chars} characters. Give a shorter one.")
    return str.removesuffix(name, ".")


def checked_port(name: str, port: object) -> int:
    return int(checked_number(name, port, 1, 65535, whole=True))


def checked_ports(ports: tuple[object, ...]) -> tuple[int, ...]:
    if len(ports) > _MOST_HOST_PORTS:
        raise SandboxPolicyError(f"host_ports holds at most {_MOST_HOST_PORTS} ports, not {len(ports)}.")
    return tuple(dict.fromkeys(checked_port("host_ports", port) for port in ports))


def _parse_entry(entry: str) -> tuple[str, tuple[int, ...]]:
    """An entry's host or pattern in its one spelling, and its ports. The ValueError says what is wrong."""
    if not entry.strip():
        raise ValueError("it is empty")
    if len(entry) > 2 * MOST_NAME_CHARS:
        raise ValueError(f"a name has at most {MOST_NAME_CHARS} characters")
    if "/" in entry or "@" in entry:
        raise ValueError("an entry is one host, not a URL or a range")
    if re.search(r"[\s,;]", entry):
        raise ValueError("an entry is one host, with no spaces or commas")
    if entry.count(":") > 1 and not entry.startswith("["):
        raise ValueError("an IPv6 address goes in brackets")
    text, port = (entry.removesuffix(":*"), _ANY_PORT) if entry.endswith(":*") else split_port(entry)
    ports = _WEB_PORTS if port is None else (port,)
    if text == "*":
        return text, ports
    name = text.removeprefix("*.")
    if "*" in name:
        raise ValueError("a * stands alone, or for all that comes before a dot")
    host = canonical_host(_to_ascii(name))
    if host is None or (name != text and address_of(host)):
        raise ValueError("it is not a host's name or address")
    if kind := forbidden_kind(host):
        raise ValueError(f"it is {kind} address, which the proxy never connects to")
    return (host if name == text else f"*.{host}"), ports


def _to_ascii(name: str) -> str:
    if name.isascii():
        return name
    if not _AMBIGUOUS_LETTERS.isdisjoint(name):
        raise ValueError("clients disagree on how to spell it in ASCII, so give its xn-- form")
    try:
        return name.encode("idna").decode()
    except UnicodeError:
        raise ValueError("it is not a host's name or address") from None


def _advice(entry: str) -> str:
    """The entries that were probably meant, or else the forms that an entry can take."""
    guesses = [_guess(word) for word in re.split(r"[\s,;]+", entry[:1000]) if word]
    try:
        if guesses and all(map(_parse_entry, guesses)):
            return f"Write {', '.join(map(repr, guesses))}."
    except ValueError as error:
        if "loopback" in str(error):
            return "For a port of the host's loopback, use host_ports."
    return "Write 'example.com', '*.example.com' for its subdomains, or 'example.com:8443' for another port."


def _guess(word: str) -> str:
    endpoint = re.split(r"[/?#]", word.split("://")[-1])[0].rpartition("@")[2]
    if address_of(endpoint) and "/" in word and "://" not in word:
        return word  # One address is not what a range meant.
    if ":" in endpoint and address_of(endpoint):
        return f"[{endpoint}]"
    return re.sub(r"^(?:[^.]*\*[^.]*\.(?=.*\.)|\*(?=\w)|\.)", "*.", endpoint)
