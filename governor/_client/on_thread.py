"""Driving a session from the calling thread."""

from __future__ import annotations

import os
import select

from governor._client.exchange import drive
from governor._client.pump import READABLE, Pump
from governor._client.session import Session


def launch(session: Session, captures: bool) -> None:
    if session.ticket:
        session.ticket.wait()
    drive(session.launch(captures))


def pump_until_over(session: Session, data: memoryview) -> None:
    """Serve a run's pipes on this thread, and close each as it ends."""
    ours = session.streams.ours
    pump = Pump(ours, data, session.output)
    poller = select.poll()
    poller.register(session.channel.fd, READABLE)
    for fd in pump.numbers:
        poller.register(fd, pump.wish(fd))
    while not session.is_over:
        for fd, _ in poller.poll():
            if (number := pump.numbers.get(fd)) is None:
                session.hear()
            elif pump.step(fd):
                poller.unregister(fd)
                os.close(ours.pop(number))
    pump.drain()
    if session.is_lost:
        session.settle()


def abandon(session: Session) -> None:
    drive(session.abandon())
    if session.is_lost:
        session.settle()
