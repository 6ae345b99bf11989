"""The pool that lends memory. It is too small for its sandboxes' ceilings, and yet need never kill."""

import asyncio
import contextlib
import subprocess
import threading
import time

from support.programs import MIB, misbehave

from governor import AsyncSandbox, Held, Pool, Sandbox, SandboxPolicy
from soak.sandboxes.tally import Mishap

POOL_BYTES = 112 * MIB  # Three sandboxes are admitted, and only one at a time can reach its ceiling.
LIMITS = {
    "memory_bytes": 64 * MIB,
    "memory_reserved_bytes": 16 * MIB,
    "nproc": 256,
    "cpu_cores": None,
    "wall_seconds": 120,
}


def burst(visit, pool_bytes=POOL_BYTES, patience_s=60, hold_s=0.05, **pool_options):
    """Three commands want more than their pool has, all at once. So one must be held, and all must finish."""
    pool = Pool(f"{visit.agent}-{visit.new_word()}", memory_bytes=pool_bytes, **pool_options)
    was_held = threading.Event()

    def hear(event):
        if isinstance(event, Held) and event.is_held:
            visit.tally.count("holds")
            was_held.set()

    with contextlib.ExitStack() as stack:
        boxes = []
        for _ in range(3):
            policy = SandboxPolicy(**LIMITS, priority=visit.chance.choice(["low", "normal", "high"]))
            boxes.append(stack.enter_context(visit.opened(Sandbox, policy, pool=pool, on_event=hear)))
        hogs = [stack.enter_context(box.start(misbehave("hog 40 read"), stdin=subprocess.PIPE)) for box in boxes]
        for _ in range(int(patience_s / 0.05)):
            if was_held.wait(0.05) or any(hog.poll() is not None for hog in hogs):
                break
        time.sleep(hold_s)
        for hog in hogs:
            hog.stdin.close()
        for hog in hogs:
            visit.tally.judge(hog.wait(), "exited", 0)
        if not was_held.is_set():
            raise Mishap(f"three commands of 40 MiB were not held by {pool}")


def has_lent_nothing(pool):
    """Only such a pool can admit a sandbox of its own size."""

    async def fill():
        async with AsyncSandbox(SandboxPolicy(memory_bytes=pool.memory_bytes), agent="last", pool=pool):
            pass

    try:
        asyncio.run(asyncio.wait_for(fill(), 60))
    except TimeoutError:
        return False
    return True
