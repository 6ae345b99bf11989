"""What Governor costs while many agents live."""

import contextlib
import resource
import statistics
import subprocess
import time

import psutil
from harness import MIB, Row, scaled

from governor import SANDBOX_DEFAULT, SandboxedProcess, run_sandboxed

SLEEPERS = 200
CROWD = scaled(1000, 200)
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def start_sleepers(handles, count, backend):
    """Returns their pids."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    policy = SANDBOX_DEFAULT.replace(wall_seconds=3600)
    sleepers = (SandboxedProcess(["sleep", "3600"], policy, backend=backend, **QUIET) for _ in range(count))
    return {handles.enter_context(sleeper).pid for sleeper in sleepers}


def launch_cost(backend):
    """Beside subprocess.run in the same seconds, so that a host that speeds up or slows down cancels out."""

    def block_s(turn):
        began = time.perf_counter()
        for _ in range(scaled(60, 6)):
            turn()
        return time.perf_counter() - began

    return statistics.median(
        block_s(lambda: run_sandboxed(["true"], backend=backend)) / block_s(lambda: subprocess.run(["true"], **QUIET))
        for _ in range(9)
    )


def cpu_s(processes):
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)  # each one's own CPU clock


def measure(backend):
    caller = psutil.Process()
    alone = launch_cost(backend)
    caller_bytes = caller.memory_full_info().pss
    with contextlib.ExitStack() as handles:
        agents = start_sleepers(handles, SLEEPERS, backend)
        time.sleep(10)
        ours = [caller, *(child for child in caller.children(recursive=True) if child.pid not in agents)]
        each_bytes = (sum(process.memory_full_info().pss for process in ours) - caller_bytes) / SLEEPERS
        Row(f"PSS for each of {SLEEPERS} agents, {backend}", each_bytes / MIB, "MiB", at_most=4).report()

        before_s, began = cpu_s(ours[1:]), time.monotonic()
        own_before_s = time.process_time()
        time.sleep(20)
        used_s = time.process_time() - own_before_s + cpu_s(ours[1:]) - before_s
        percent, target = 100 * used_s / (time.monotonic() - began), 3 if backend == "portable" else 2
        Row(f"CPU with {SLEEPERS} sleeping agents, {backend}", percent, "%", "of a core", at_most=target).report()

        start_sleepers(handles, CROWD - SLEEPERS, backend)
        time.sleep(5)
        Row(f"launch with {CROWD} live / with none, {backend}", launch_cost(backend) / alone, "x", at_most=1.5).report()
