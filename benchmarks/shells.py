"""What a call in a sandbox's shell costs, beside a new bash with no sandbox and no state."""

import asyncio
import subprocess
import time

from harness import alternate, ratio_row, scaled

from governor import AsyncSandbox, Sandbox

AT_ONCE = scaled(300, 30)


def _timed(call):
    def turns(count):
        began = time.perf_counter()
        for _ in range(count):
            call().check_returncode()
        return (time.perf_counter() - began) / count

    return turns


async def _many(call):
    began = time.perf_counter()
    await asyncio.gather(*(call() for _ in range(AT_ONCE)))
    return time.perf_counter() - began


async def _plain():
    process = await asyncio.create_subprocess_exec("bash", "-c", "echo $WORD", stdout=-1, stderr=-1)
    await process.communicate()


async def _at_once():
    async def ours():
        (await box.run("echo $WORD")).check_returncode()

    async with AsyncSandbox() as box:
        rounds = [(await _many(ours), await _many(_plain)) for _ in range(scaled(8, 3))]
    figure = f"{AT_ONCE} commands at once in a sandbox / plain asyncio"
    ratio_row(figure, *zip(*rounds[1:], strict=True), at_most=2).report()


def measure():
    with Sandbox() as box:
        shell = box.shell()
        shell.run("cd /tmp; export WORD=kept; greet() { echo $WORD; }")
        calls = {
            "a shell command in a sandbox": lambda: box.run("echo $WORD"),
            "a call in a shell": lambda: shell.run("echo $WORD"),
            "bash": lambda: subprocess.run(["bash", "-c", "echo $WORD"], capture_output=True),
        }
        times = alternate({name: _timed(call) for name, call in calls.items()}, scaled(15, 5), scaled(0.2, 1))
        for name, target in zip(calls, (1.3, 1.8), strict=False):
            ratio_row(f"{name} / bash -c through subprocess.run", times[name], times["bash"], at_most=target).report()
    asyncio.run(_at_once())
