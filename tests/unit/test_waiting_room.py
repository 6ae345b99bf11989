"""A start waits for room for as long as its queue moves."""

import asyncio

from governor._engine.waiting_room import WaitingRoom


def outcomes(*turns_s):
    async def main():
        room = WaitingRoom(patience_s=1)
        waits = (room.wait(str(turn_s), asyncio.sleep(turn_s)) for turn_s in turns_s)
        return [type(result) for result in await asyncio.gather(*waits, return_exceptions=True)]

    return asyncio.run(main())


def test_a_late_turn_comes_if_others_come_before_it_and_not_otherwise():
    assert TimeoutError not in outcomes(0.25, 0.5, 0.75, 1, 1.25, 1.5)
    assert outcomes(1.5) == [TimeoutError]
