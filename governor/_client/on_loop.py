"""Driving a session from an event loop, which it never blocks."""

from __future__ import annotations

import asyncio
import os

from governor._client.admission import Admission, Ticket
from governor._client.exchange import drive_async
from governor._client.pump import READABLE, Pump
from governor._client.session import Session

# A crowd launches a few at a time: that bounds the descriptors in flight, and the connections to systemd.
_LAUNCHES = Admission((32,))


async def launch(session: Session, captures: bool) -> None:
    if session.ticket:
        await session.ticket.wait_async()
    turn = Ticket(_LAUNCHES, (1,))
    try:
        await turn.wait_async()
        await drive_async(session.launch(captures))
    finally:
        turn.leave()


async def until_over(session: Session) -> None:
    await drive_async(session.until_over())
    if session.is_lost:
        await asyncio.to_thread(session.settle)


async def pump_until_over(session: Session, data: memoryview) -> None:
    loop, ours = asyncio.get_running_loop(), session.streams.ours
    pump = Pump(ours, data, session.output)

    def forget(fd: int, number: int) -> None:
        (loop.remove_reader if number else loop.remove_writer)(fd)

    def step(fd: int, number: int) -> None:
        if pump.step(fd):
            forget(fd, number)
            os.close(ours.pop(number))

    for fd, number in pump.numbers.items():
        (loop.add_reader if pump.wish(fd) == READABLE else loop.add_writer)(fd, step, fd, number)
    try:
        await until_over(session)
    finally:
        for fd, number in pump.numbers.items():
            forget(fd, number)
    pump.drain()


async def abandon(session: Session) -> None:
    await drive_async(session.abandon())
    if session.is_lost:
        await asyncio.to_thread(session.settle)
