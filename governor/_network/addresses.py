"""The addresses that Governor makes up: those of a box and its gateway, and those that stand for names."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Interface

from governor._policy.hosts import GATEWAY_ADDRESS

# RFC 7335 sets this range aside for links inside one host, so it hides no address that an agent could want.
GATEWAY = IPv4Interface(f"{GATEWAY_ADDRESS}/29")
BOX = IPv4Interface("192.0.0.2/29")
GATEWAY_V6 = IPv6Interface("fd67:6f76:6572::1/64")
BOX_V6 = IPv6Interface("fd67:6f76:6572::2/64")

# Some clients refuse to fetch from a private or reserved range. This one is public, and has no server in it.
FOR_NAMES = IPv4Network("28.128.0.0/10")

MOST_ALLOWED_NAMES = 16384
_MOST_REFUSED_NAMES = 1024
_FIRST_ALLOWED = int(FOR_NAMES.network_address) + 1
_FIRST_REFUSED = _FIRST_ALLOWED + MOST_ALLOWED_NAMES
_REFUSED_ADDRESSES = int(FOR_NAMES.broadcast_address) - _FIRST_REFUSED


class MadeUpAddresses:
    """One box's table of which name each made-up address stands for.

    Clients remember an answer, so an address never comes to mean another name. An allowed name keeps its address for
    the box's life. Refused names draw on a range of their own, and only the latest of them are remembered.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._of_allowed: dict[str, str] = {}
        self._of_refused: dict[str, str] = {}
        self._next_refused = 0

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    def address_of(self, name: str, is_allowed: bool) -> str | None:
        """Return the address that the name has been given, if any."""
        return self._of_allowed.get(name) or (None if is_allowed else self._of_refused.get(name))

    def next_address(self, is_allowed: bool) -> str | None:
        """Return the address for the next new name, or None if no more allowed names can have one."""
        if not is_allowed:
            return str(IPv4Address(_FIRST_REFUSED + self._next_refused))
        if len(self._of_allowed) < MOST_ALLOWED_NAMES:
            return str(IPv4Address(_FIRST_ALLOWED + len(self._of_allowed)))
        return None

    def add(self, name: str, address: str) -> None:
        self._names[address] = name
        number = int(IPv4Address(address))
        if number < _FIRST_REFUSED:
            self._of_allowed[name] = address
            return
        self._of_refused[name] = address
        self._next_refused = (number - _FIRST_REFUSED + 1) % _REFUSED_ADDRESSES
        if len(self._of_refused) > _MOST_REFUSED_NAMES:
            oldest = next(iter(self._of_refused))
            del self._names[self._of_refused.pop(oldest)]

    def entries(self) -> list[tuple[str, str]]:
        """Return each name and its address, in the order in which `add` rebuilds this table from them."""
        return [*self._of_allowed.items(), *self._of_refused.items()]
