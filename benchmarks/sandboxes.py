"""What a lasting sandbox costs: a command in it, opening and closing it, and leaving it idle."""

import functools
import os
import time
from importlib.util import find_spec

import psutil
from harness import BACKENDS, MIB, Row, alternate, ratio_row, scaled, workers
from launch import BLOCK_S, ROUNDS

from governor import SANDBOX_WORKSPACE, Sandbox

IDLE = scaled(50, 10)


def commands():
    peers = {"subprocess.run": ("subprocess",), "bare bwrap": ("bwrap",)}
    if find_spec("swerex"):
        peers["SWE-ReX"] = ("swerex",)
    ours = {backend: ("sandbox-command", backend) for backend in BACKENDS}
    with workers(peers | ours | {"open": ("sandbox-open", BACKENDS[0])}) as contenders:
        times = alternate(contenders, ROUNDS, BLOCK_S)
    for backend in BACKENDS:
        figure, target = f"a command in a sandbox, {backend} / subprocess.run", 1.5 if backend == "portable" else 2
        ratio_row(figure, times[backend], times["subprocess.run"], at_most=target).report()
    if "SWE-ReX" in times:
        ratio_row("a command in SWE-ReX's session / subprocess.run", times["SWE-ReX"], times["subprocess.run"]).report()
    ratio_row(f"open and close, {BACKENDS[0]} / bare bwrap", times["open"], times["bare bwrap"], at_most=2).report()


def idle(backend):
    if os.geteuid():
        print("Idle sandboxes are measured as root, since a spawner hides its memory from its own user.")
        return
    boxes = [Sandbox(backend=backend) for _ in range(IDLE)]
    try:
        assert all(box.run("true").ok for box in boxes)
        time.sleep(2)
        helpers = psutil.Process().children(recursive=True)
        each_bytes = sum(helper.memory_full_info().pss for helper in helpers) / IDLE
        Row(f"PSS for each of {IDLE} idle sandboxes, {backend}", each_bytes / MIB, "MiB", at_most=8).report()
        before = sum(sum(helper.num_ctx_switches()) for helper in helpers)
        time.sleep(5)
        wakes = sum(sum(helper.num_ctx_switches()) for helper in helpers) - before
        Row(f"wake-ups of {IDLE} idle sandboxes in 5 s, {backend}", wakes, "", at_most=0).report()
    finally:
        for box in boxes:
            box.close()


def sleepers(backend):
    """A command beside many sleeping processes, and what those cost the keeper while nothing else happens."""
    policy, many = SANDBOX_WORKSPACE.replace(nproc=4096), scaled(1000, 200)
    crowds = {f"{many // 5} background commands": (many // 5, 1), f"{many:,} background processes": (1, many)}
    for label, (calls, each) in crowds.items():
        with Sandbox(policy, backend=backend) as empty, Sandbox(policy, backend=backend) as box:
            for _ in range(calls):
                box.run(f"for i in $(seq {each}); do sleep 600 & done").check_returncode()
            time.sleep(2)
            keepers = [one for one in psutil.Process().children(recursive=True) if one.name() == "governor-keeper"]
            before_s = _cpu_s(keepers)
            time.sleep(10)
            Row(
                f"the keeper's CPU beside {label}, {backend}", (_cpu_s(keepers) - before_s) * 10, "%", at_most=2
            ).report()
            times = alternate({one: functools.partial(_command_s, one) for one in (empty, box)}, ROUNDS, BLOCK_S)
            ratio_row(f"true beside {label}, {backend} / alone", times[box], times[empty], at_most=2).report()


def _cpu_s(processes):
    return sum(time.clock_gettime(~one.pid << 3 | 2) for one in processes)


def _command_s(box, count):
    started_at = time.perf_counter()
    for _ in range(count):
        box.run(["true"]).check_returncode()
    return (time.perf_counter() - started_at) / count
