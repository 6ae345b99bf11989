"""The resolver's replies, whatever bytes it is sent, and the table of made-up addresses."""

import asyncio

import dns.message
from hypothesis import strategies as st

from governor._network.addresses import MOST_ALLOWED_NAMES, MadeUpAddresses
from governor._network.proxy.names import Resolver
from governor._network.proxy.routes import Routes
from unit.seeded import for_all

LABELS = st.binary(min_size=1, max_size=63) | st.sampled_from([b"db", b"test", b"localhost", b"arpa", b"1", b"A" * 63])


def query(labels, kind):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return b"id\1\0\0\1" + bytes(6) + name + b"\0" + kind.to_bytes(2) + b"\0\1"


def damaged(data, changes, length):
    data = bytearray(data)
    for at, byte in changes:
        data[at % len(data)] = byte
    return bytes(data[:length])


QUERIES = st.builds(query, st.lists(LABELS, max_size=5), st.sampled_from([1, 28]) | st.integers(0, 65535))
CHANGES = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), max_size=3)


@for_all(QUERIES | st.builds(damaged, QUERIES, CHANGES, st.integers(0, 512)) | st.binary(max_size=512), examples=1000)
def test_any_bytes_get_no_reply_or_a_sound_one(data):
    async def reply():
        is_heard = asyncio.Event()
        is_heard.set()
        resolver = Resolver(Routes(None), MadeUpAddresses(), lambda _: None, is_heard)
        resolver.members = {"db": [f"10.0.0.{number}" for number in range(100)]}
        return await resolver.reply_to(data)

    answer = asyncio.run(reply())
    if answer is not None:
        asked = dns.message.from_wire(data, question_only=True)
        assert len(answer) <= 512 and asked.is_response(dns.message.from_wire(answer))


def test_an_address_never_stands_for_two_names_and_a_copy_of_the_table_goes_on_where_it_stopped():
    table = MadeUpAddresses()
    given = {}
    for number in range(2 * MOST_ALLOWED_NAMES):
        address = table.next_address(is_allowed=number % 2 == 0)
        assert address not in given
        given[address] = f"n{number}.test"
        table.add(given[address], address)
    copy = MadeUpAddresses()
    for name, address in table.entries():
        copy.add(name, address)
    assert copy.next_address(is_allowed=True) is None
    assert copy.next_address(is_allowed=False) == table.next_address(is_allowed=False) not in given
    known = {address: copy.name_at(address) for address in given if copy.name_at(address)}
    assert known.items() <= given.items() and len(known) == MOST_ALLOWED_NAMES + 1024
    assert copy.address_of("n0.test", is_allowed=True) == next(iter(given))
