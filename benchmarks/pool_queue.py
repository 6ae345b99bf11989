"""What a pool's queue adds to a run, and how busy a shared queue keeps its places."""

import subprocess
import sys
import time

from harness import Row, alternate, ratio_row, scaled

from governor import Pool, SandboxPolicy, run_sandboxed

PROCESSES, TURNS, HOLD_S = scaled(10, 4), 10, 0.02
CALLER = f"""
import time
from governor import SANDBOX_OFF, Pool
from governor._named_pool import pool_request
pool = Pool("bench", max_running=1, shared_queue=True)
print(flush=True)
input()
for _ in range({TURNS}):
    ticket = pool_request(pool).ticket(SANDBOX_OFF, "", "", [])
    ticket.wait()
    time.sleep({HOLD_S})
    ticket.leave()
print(flush=True)
"""


def _launcher(backend, pool):
    def launch(count):
        began = time.perf_counter()
        for _ in range(count):
            run_sandboxed(["true"], SandboxPolicy(), backend=backend, pool=pool)
        return (time.perf_counter() - began) / count

    return launch


def _busy_share():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    callers = [subprocess.Popen([sys.executable, "-c", CALLER], **pipes) for _ in range(PROCESSES)]
    for caller in callers:
        caller.stdout.readline()
    began = time.perf_counter()
    for caller in callers:
        print(file=caller.stdin, flush=True)
    for caller in callers:
        caller.stdout.readline()
    taken_s = time.perf_counter() - began
    for caller in callers:
        caller.communicate()
    return PROCESSES * TURNS * HOLD_S / taken_s


def measure(backend):
    with Pool("bench", max_running=4, shared_queue=False) as own:
        pools = {"none": None, "its own": own, "a shared": Pool("bench", max_running=4, shared_queue=True)}
        times = alternate({label: _launcher(backend, pool) for label, pool in pools.items()}, 5, scaled(0.2, 1))
    for label in ("its own", "a shared"):
        ratio_row(f"launch in a pool with {label} queue / in none", times[label], times["none"]).report()
    Row(f"share of time that {PROCESSES} processes keep one place held", _busy_share(), "", at_least=0.8).report()
