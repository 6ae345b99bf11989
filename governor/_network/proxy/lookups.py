"""Looking names up for one box, on threads of its own, so that its slow names hold up no other box."""

from __future__ import annotations

import asyncio
import itertools
import socket
import threading
import time
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from weakref import WeakValueDictionary

import psutil

from governor._policy.hosts import forbidden_kind, unwrapped

_MOST_THREADS = 8
_MOST_NAMES = 256
_KEEP_S = 5.0
_MISSING = (socket.EAI_NONAME, socket.EAI_NODATA)
_PRIVATE = tuple(
    map(ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7", "fec0::/10"))
)
_LOCAL_NAT64 = ip_network("64:ff9b:1::/48")
_COMPATIBLE, _TRANSLATED = ip_network("::/96"), ip_network("::ffff:0:0:0/96")
_ISATAP_MARKS = (b"\0\0\x5e\xfe", b"\2\0\x5e\xfe")


@dataclass(frozen=True)
class Answer:
    """The addresses of a name.

    `forbidden` gives the kind of any address that no entry of allow_hosts may reach, and `inner` the kind of any that a
    wildcard entry may not reach.
    """

    addresses: tuple[str, ...] = ()
    forbidden: str | None = None
    inner: str | None = None
    error: str = ""
    is_missing: bool = False  # The name doesn't exist. Any other error may pass.


class Lookups:
    def __init__(self) -> None:
        self._threads = asyncio.Semaphore(_MOST_THREADS)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._answers: dict[str, tuple[float, Answer]] = {}

    async def resolve(self, name: str) -> Answer:
        """`name` may be an address too, which is then only checked."""
        if answer := self.recent(name):
            return answer
        # A client asks for a name's IPv4 and IPv6 addresses at once, and the second query waits for the first's answer.
        async with self._turns.setdefault(name, asyncio.Lock()), self._threads:
            answer = self.recent(name)
            if not answer:
                answer = await _on_thread(name)
                if len(self._answers) >= _MOST_NAMES:
                    self._answers.clear()
                self._answers[name] = (time.monotonic() + _KEEP_S, answer)
        return answer

    def recent(self, name: str) -> Answer | None:
        expiry, answer = self._answers.get(name, (0.0, None))
        return answer if time.monotonic() < expiry else None


async def _on_thread(name: str) -> Answer:
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[Answer] = asyncio.Queue()
    thread = threading.Thread(target=lambda: loop.call_soon_threadsafe(answers.put_nowait, _look_up(name)), daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        return Answer(error=str(error))
    return await answers.get()


def _look_up(name: str) -> Answer:
    try:
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)]
        own = {
            ip_address(entry.address.partition("%")[0])
            for entries in psutil.net_if_addrs().values()
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6)
        }
    except OSError as error:
        return Answer(error=error.strerror or str(error), is_missing=error.errno in _MISSING)
    addresses = [unwrapped(ip_address(text)) for text in found]
    addresses += [carried for address in addresses for carried in _carried_by(address)]
    inner = None
    if not own.isdisjoint(addresses):
        inner = "this host's own"
    elif any(address in network for address in addresses for network in _PRIVATE):
        inner = "a private"
    return Answer(_families_in_turn(found), next(filter(None, map(forbidden_kind, map(str, addresses))), None), inner)


def _carried_by(address: IPv4Address | IPv6Address) -> list[IPv4Address]:
    """The IPv4 addresses that a tunnel or a translator may deliver this one to."""
    if isinstance(address, IPv4Address):
        return []
    packed = address.packed
    if address in _LOCAL_NAT64:
        # The network chooses a prefix of 48, 56, 64 or 96 bits, and the IPv4 address skips the ninth byte (RFC 6052).
        rest = packed[:8] + packed[9:]
        readings = [IPv4Address(rest[start : start + 4]) for start in (6, 7, 8, 11)]
        # An ordinary address that is read with the wrong prefix length starts with a zero from the padding, so such
        # readings are dropped unless there is no other.
        return [reading for reading in readings if reading.packed[0]] or readings
    carried = [*(address.teredo or ()), *filter(None, [address.sixtofour])]
    if address in _COMPATIBLE or address in _TRANSLATED or packed[8:12] in _ISATAP_MARKS:
        carried.append(IPv4Address(packed[12:]))
    return carried


def _families_in_turn(addresses: list[str]) -> tuple[str, ...]:
    """Alternate IPv6 and IPv4 addresses, so that the second attempt works where one of the families is broken."""
    first = [text for text in addresses if (":" in text) == (":" in addresses[0])]
    other = [text for text in addresses if text not in first]
    return tuple(dict.fromkeys(text for pair in itertools.zip_longest(first, other) for text in pair if text))
