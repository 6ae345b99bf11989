"""The kernel's settings for the network namespace that this process is in, which must be a box's or a gateway's."""

from __future__ import annotations

import contextlib

from governor._linux import files

_HIGHEST_GID = (1 << 31) - 1


def set_option(name: str, value: str) -> None:
    """A kernel that lacks the option, as one without IPv6 does, has nothing to set."""
    with contextlib.suppress(FileNotFoundError):
        files.write(f"/proc/sys/net/{name}", value.encode())


def bring_up_loopback() -> None:
    from governor._linux import cards, netlink  # Few of this module's users need these two.

    with netlink.open_socket(netlink.ROUTING) as to_kernel:
        netlink.send(to_kernel, [cards.bring_up(cards.LOOPBACK)])


def open_to_every_user() -> None:
    """Let every user listen on low ports and use `ping`, as in a container."""
    set_option("ipv4/ip_unprivileged_port_start", "0")
    set_option("ipv4/ping_group_range", _mapped_groups())


def keep_to_itself() -> None:
    """Keep the cards that are made from now on from passing on another's packets, or taking any for the loopback.

    A new namespace inherits those two options from the host, where Docker and Kubernetes turn them on.
    """
    for card in ("all", "default"):
        set_option(f"ipv4/conf/{card}/forwarding", "0")
        set_option(f"ipv4/conf/{card}/route_localnet", "0")
    set_option("ipv6/conf/default/addr_gen_mode", "1")  # Without a link-local address, a card sends nothing by itself.


def _mapped_groups() -> str:
    """Return the widest range of gids that rises both in this user namespace and outside it, as the kernel demands."""
    lines = (files.read("/proc/self/gid_map") or b"").splitlines()
    ranges = sorted(tuple(map(int, line.split())) for line in lines)
    last_inside, last_outside, count = ranges[-1]
    first_inside = next(inside for inside, outside, _ in ranges if outside <= last_outside)
    return f"{first_inside} {min(last_inside + count - 1, _HIGHEST_GID)}"
