"""Parallel rollouts in one pool. Only what wasn't the program's own doing is tried again."""

import asyncio
import sys

from governor import SANDBOX_DEFAULT, Pool, run_sandboxed_async

POLICY = SANDBOX_DEFAULT.replace(memory_bytes=64 << 20, nproc=16, cpu_seconds=2, wall_seconds=60)
PROGRAMS = {
    "right": "print(6 * 7)",
    "wrong": "raise SystemExit(1)",
    "greedy": "import time; data = b'x' * 2**28; time.sleep(5)",
    "endless": "import time\nwhile time.process_time() < 20: pass",
}


async def rollout(name, code, pool, most_attempts=3):
    attempts, result = 0, None
    while result is None or (result.retryable and attempts < most_attempts):
        attempts += 1
        result = await run_sandboxed_async([sys.executable, "-c", code], POLICY, agent=name, pool=pool)
    return f"{name:<8} {result.outcome:<9} attempts: {attempts}  {result.message}"


async def main():
    # Three fit at a time, and the fourth waits its turn.
    async with Pool("rollouts", memory_bytes=200 << 20) as pool:
        lines = await asyncio.gather(*(rollout(name, code, pool) for name, code in PROGRAMS.items()))
    print(*lines, sep="\n")


asyncio.run(main())
