"""A keeper's event loop."""

import os
import signal
import time

from governor._keeper.processes.loop import Loop
from governor._linux.waiting import NEVER, until


def test_a_task_that_always_has_news_does_not_keep_descriptors_unread():
    """As when each sample of a dead fork bomb ends it again, while its init waits to report what it has reaped."""
    read_fd, write_fd = os.pipe()
    loop, heard = Loop(), []
    signal.set_wakeup_fd(-1)
    loop.watch(read_fd, lambda: heard.append(os.read(read_fd, 100)))
    os.write(write_fd, b"reaped")

    def restless():
        for _ in range(100):
            loop.stir()
            yield NEVER

    loop.run(restless())
    os.close(read_fd)
    os.close(write_fd)
    assert heard == [b"reaped"]


def test_a_wait_gives_the_loop_a_turn_however_slow_its_first_look_is():
    """Reading a large tree that was killed can outlast the wait for it, and only the loop can reap that tree."""
    assert list(until(lambda: time.sleep(0.02), 0.01))
