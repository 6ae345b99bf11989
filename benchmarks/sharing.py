"""Many agents in one pool: what lending memory gains and costs, and what priorities and disk rates do."""

import asyncio
import collections
import contextlib
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from harness import HAS_CGROUPS, MIB, MISBEHAVE, Row, host, ratio_row, scaled
from memory_peak import anonymous_bytes

from governor import AsyncSandbox, AsyncSandboxedProcess, Held, Pool, SandboxedProcess, SandboxPolicy, run_sandboxed

AGENTS, CALLS = 48, 20
BURST_ROUNDS = int(os.environ.get("BENCH_ROUNDS") or 20)
# A ceiling of 4 GiB and a reservation of 256 MiB, and every size of the workload, are divided by 16.
SIZE_SCALE, TIME_SCALE = 16, scaled(50, 25)
CEILING_BYTES, RESERVED_BYTES = 256 * MIB, 16 * MIB
POOL_BYTES = 4 * CEILING_BYTES
WAYS = {
    "by ceilings": (None, 1),
    "by reservations": (RESERVED_BYTES, 1),
    "overcommit": (None, AGENTS / 4),
}


def coding_agents():
    """Scripts with the figures of the AgentCgroup paper's traces: a median, a 90th percentile and a most."""
    chance = random.Random(0)

    def draw(median, ninetieth, most):
        return min(most, chance.lognormvariate(math.log(median), math.log(ninetieth / median) / 1.2816))

    def mib(megabytes):
        return max(0.01, megabytes * 1e6 / MIB / SIZE_SCALE)

    scripts = []
    for peak_mb in [*(draw(287, 432, 2076) for _ in range(AGENTS - 1)), 2076]:
        shares = [1, *(chance.random() ** 3 for _ in range(CALLS - 1))]
        chance.shuffle(shares)
        calls = [(mib(share * (peak_mb - 185)), draw(2, 20, 112) / TIME_SCALE) for share in shares]
        thinking_s = 2 * 5.6 / TIME_SCALE  # Calls average 5.6 s, and take a third of the time.
        steps = (f"sleep {thinking_s:.3f} hog {size:.2f} sleep {length_s:.3f} free" for size, length_s in calls)
        scripts.append(f"hog {mib(185):.2f} {' '.join(steps)}")
    chance.shuffle(scripts)
    return scripts


def bursting_agents():
    """They wait until the pool has started all that it will, and then take 90% of their ceiling.

    Half of them touch page after page, and the others have the kernel fill it all in one system call.
    """
    burst_mib = round(0.9 * CEILING_BYTES / MIB)
    by_pages = f"hog 11 read hog {burst_mib - 11} sleep {scaled(0.1, 0.5)}"
    in_one_call = f"hog 11 read exec dd if=/dev/zero of=/dev/null bs={burst_mib}M count=1 iflag=fullblock"
    return [by_pages, in_one_call] * (AGENTS // 2)


def sleeping_s(script):
    return sum(float(value) for verb, value in itertools.pairwise(script.split()) if verb == "sleep")


class Replay:
    def __init__(self, backend, way, in_sandboxes=False):
        reserved_bytes, overcommit = WAYS[way]
        self._backend = backend
        self._in_sandboxes = in_sandboxes
        self._policy = SandboxPolicy(memory_bytes=CEILING_BYTES, memory_reserved_bytes=reserved_bytes)
        self._pool = Pool("bench-sharing", memory_bytes=POOL_BYTES, overcommit=overcommit)
        self._running, self._held, self._pools_folder = set(), set(), None
        self.samples = []  # Seconds, agents running, agents held, and bytes in use.

    async def play(self, scripts, all_at_once=False):
        gate = asyncio.Event()
        async with self._pool:
            self._began = time.monotonic()
            # The samples are for the chart. Elsewhere they would only take CPU from what is measured.
            is_charted = not (all_at_once or host.IN_GUEST)
            sampler = asyncio.create_task(self._sample() if is_charted else asyncio.sleep(0))
            runs, started = asyncio.gather(*(self._run(script, gate) for script in scripts)), None
            while all_at_once and (not started or started < len(self._running)):
                started = len(self._running)
                await asyncio.sleep(scaled(1, 10))
            with self._taking_peak() if all_at_once else contextlib.nullcontext():
                gate.set()
                results = await runs
                self.time_s = time.monotonic() - self._began
            sampler.cancel()
        self.killed = sum(not result.ok for result in results)
        self.outcomes = collections.Counter(result.outcome.value for result in results if not result.ok)
        return self

    @contextlib.contextmanager
    def _taking_peak(self):
        if self._pools_folder:
            yield
            self.peak_bytes = int((self._pools_folder / "memory.peak").read_text())
            return
        assert len(self._running) == AGENTS, "the watcher would miss the agents that have yet to start"
        argv = [sys.executable, Path(__file__).with_name("memory_peak.py"), *map(str, self._running)]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as watcher:
            watcher.stdout.readline()
            yield
            self.peak_bytes = int(watcher.communicate()[0])

    async def _run(self, script, gate):
        def on_event(event):
            if isinstance(event, Held):
                (self._held.add if event.is_held else self._held.discard)(event.run_id)

        argv = [MISBEHAVE, *script.split()]
        options = {"pool": self._pool, "backend": self._backend, "on_event": on_event}
        async with contextlib.AsyncExitStack() as stack:
            if self._in_sandboxes:
                box = await stack.enter_async_context(AsyncSandbox(self._policy, **options))
                agent, cgroup = await box.start(argv, stdin=subprocess.PIPE), box.cgroup
            else:
                agent = AsyncSandboxedProcess(argv, self._policy, stdin=subprocess.PIPE, **options)
                cgroup = (await stack.enter_async_context(agent)).cgroup
            self._running.add(agent.pid)
            self._pools_folder = cgroup and Path(cgroup).parent
            await gate.wait()
            result = await agent.communicate()
            self._running.remove(agent.pid)
            return result

    async def _sample(self):
        while True:
            used_bytes = sum(map(anonymous_bytes, self._running))
            self.samples.append((time.monotonic() - self._began, len(self._running), len(self._held), used_bytes))
            await asyncio.sleep(0.02)


def packing(backend):
    replays = {way: asyncio.run(Replay(backend, way).play(coding_agents())) for way in WAYS}
    slow_s = replays["by ceilings"].time_s
    for way, target in (("by reservations", scaled(8, 6)), ("overcommit", None)):
        replay = replays[way]
        detail = f"{replay.time_s:.1f} s against {slow_s:.1f} s; {replay.killed} killed"
        Row(f"{backend}: speed {way} / by ceilings", slow_s / replay.time_s, "x", detail, at_least=target).report()
    longest_s = max(map(sleeping_s, coding_agents()))
    Row(f"{backend}: the most that the longest agent allows", slow_s / longest_s, "x", f"{longest_s:.1f} s").report()
    Row(f"{backend}: killed meanwhile, by reservations", replays["by reservations"].killed, "", at_most=0).report()
    if (rows := os.environ.get("BENCH_ROWS")) and not host.IN_GUEST:
        Path(rows).with_name("replay.json").write_text(json.dumps({way: replays[way].samples for way in WAYS}))


def bursts(backend):
    most_peak = 1.25 if backend == "portable" else 1
    for label, in_sandboxes in (("one-off runs", False), ("sandboxes", True)):
        replays = [_burst(backend, "by reservations", in_sandboxes) for _ in range(BURST_ROUNDS)]
        _report_bursts(f"{backend}, {label}", replays, most_killed=0, most_peak=most_peak)
    _report_bursts(f"{backend}, overcommit", [_burst(backend, "overcommit", in_sandboxes=False)])


def _burst(backend, way, in_sandboxes):
    return asyncio.run(Replay(backend, way, in_sandboxes).play(bursting_agents(), all_at_once=True))


def _report_bursts(label, replays, most_killed=None, most_peak=None):
    killed = sum(replay.killed for replay in replays)
    detail = f"in {len(replays)} rounds of {statistics.median(replay.time_s for replay in replays):.1f} s"
    outcomes = sum((replay.outcomes for replay in replays), collections.Counter())
    detail += "".join(f"; {count} {outcome}" for outcome, count in outcomes.items())
    Row(f"{label}: killed when all burst", killed, "", detail, at_most=most_killed).report()
    peaks = [replay.peak_bytes / POOL_BYTES for replay in replays]
    detail = f"median {statistics.median(peaks):.2f}"
    Row(f"{label}: the pool's highest peak / its ceiling", max(peaks), "x", detail, at_most=most_peak).report()


def borrowing(backend):
    policy = SandboxPolicy(memory_bytes="2G", memory_reserved_bytes="256M")
    sources = [f"{sysconfig.get_path('stdlib')}/{name}" for name in scaled(("asyncio", "email", "xml"), ("json",))]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as out, Pool("bench-room", memory_bytes="8G") as pool:
        build = [sys.executable, "-X", f"pycache_prefix={out}", "-m", "compileall", "-qf", "-j2", *sources]
        # The build's reservation is so small that it has to borrow, as a large one would.
        jobs = {"a build": (build, policy.replace(memory_reserved_bytes="16M"), 1.1)}
        jobs["a 1 GiB allocation"] = ([MISBEHAVE, "hog", "1024"], policy, 1.25)
        for label, (argv, limits, target) in jobs.items():
            rounds = [[_time_of(argv, limits, backend, pool=one) for one in (pool, None)] for _ in range(scaled(10, 4))]
            figure = f"{backend}: {label} in a pool with room / in none"
            ratio_row(figure, *zip(*rounds[1:], strict=True), at_most=target).report()


def priority(backend):
    argv, high, low = [MISBEHAVE, "spin", "2"], SandboxPolicy(priority="high"), SandboxPolicy(priority="low")
    alone = [_time_of(argv, high, backend) for _ in range(3)]
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(SandboxedProcess([MISBEHAVE, "spin", "60"], low, backend=backend))
        time.sleep(2)
        beside = [_time_of(argv, high, backend) for _ in range(3)]
    ratio_row(f"{backend}: a high priority beside 16 low ones / alone", beside, alone, at_most=1.3).report()


def rate(backend):
    if not (HAS_CGROUPS and host.IS_ROOT and backend != "portable"):
        return  # A user's manager has no io controller.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        argv = ["dd", "if=/dev/zero", "of=file", "bs=1M", "count=40", "conv=fsync"]
        share = 40 / _time_of(argv, SandboxPolicy(write_bytes_per_s=4 * MIB), backend, cwd=folder) / 4
    bound = {"at_most": 1.2} if share > 1 else {"at_least": 0.8}
    Row(f"{backend}: a limited writer's speed / its limit", share, "x", **bound).report()


def _time_of(argv, policy, backend, **options):
    began = time.monotonic()
    assert run_sandboxed(argv, policy, backend=backend, **options).ok
    return time.monotonic() - began
