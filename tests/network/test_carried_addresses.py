"""IPv6 addresses that lead to an IPv4 one. The answers are made up, and nothing is dialled."""

import asyncio
import socket

import pytest

from governor._network.proxy.lookups import Lookups

KINDS = {
    "a private": "fec0::1 2002:a01:203::1 64:ff9b::10.1.2.3 64:ff9b:1::10.1.2.3 64:ff9b:1:a01:2:300:: "
    "64:ff9b:1:c0:a8:1:: 64:ff9b:1:0:a:102:300:0 2001:0:cb00:7107::f5fe:fdfc ::10.1.2.3 ::ffff:0:10.1.2.3 "
    "2001:db8::5efe:10.1.2.3",
    "a loopback": "::1 2002:7f00:1:: ::127.0.0.1 64:ff9b:1::127.0.0.1",
    "a link-local": "2002:a9fe:101::",
    None: "2001:db8::a01:203 2002:cb00:7107::1 64:ff9b:1::203.0.113.7 64:ff9b:1:cb00:71:700::",
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_address_is_judged_by_the_one_that_it_carries(kind, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *_, **__: [(0, 0, 0, "", (name.decode(), 0))])
    answers = {address: asyncio.run(Lookups().resolve(address)) for address in KINDS[kind].split()}
    assert {address: each.forbidden or each.inner for address, each in answers.items()} == dict.fromkeys(answers, kind)
