"""What the benchmarks share: the host's abilities, workers that take turns, and the rows of the report."""

import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support import host  # noqa: E402

MIB = 1 << 20
MISBEHAVE = str(HERE.parent / "build/fixtures/misbehave")
HAS_CGROUPS = host.runs_kernel_tests()
IS_EMULATED = host.IN_GUEST and b"QEMU Virtual" in Path("/proc/cpuinfo").read_bytes()
MANAGER = "--system" if host.IS_ROOT else "--user"
# In a guest, `portable` would only repeat what the host has measured natively.
BACKENDS = ("cgroup", "systemd") * HAS_CGROUPS + ("portable",) * (not host.IN_GUEST)
scaled = host.scaled


@dataclass
class Row:
    figure: str
    value: float
    unit: str
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None

    def report(self):
        verdict = ""
        if self.at_most is not None:
            verdict = f"{'met' if self.value <= self.at_most else 'MISSED'}: <= {self.at_most:g}"
        elif self.at_least is not None:
            verdict = f"{'met' if self.value >= self.at_least else 'MISSED'}: >= {self.at_least:g}"
        print(f"{self.figure:<58}{self.value:>9.2f} {self.unit:<5}{verdict:<16}{self.detail}", flush=True)
        if path := os.environ.get("BENCH_ROWS"):
            with open(path, "a") as rows:
                where = {"emulated": IS_EMULATED, "root": host.IS_ROOT, "libc": " ".join(platform.libc_ver())}
                print(json.dumps(asdict(self) | where), file=rows)


def in_context(backend, argv):
    """The cgroup backend needs a cgroup that is delegated to its caller."""
    scope = ["systemd-run", MANAGER, "--quiet", "--scope", "-p", "Delegate=yes", "-p", "TasksMax=infinity"]
    return scope * (backend == "cgroup") + argv


class Worker:
    """One contender in a process of its own, so that no other's imports, memory or cgroup weigh on it."""

    def __init__(self, name, backend=None, package_folder=None):
        argv = in_context(backend, [sys.executable, str(HERE / "contenders.py"), name, backend or ""])
        env = os.environ | ({"PYTHONPATH": package_folder} if package_folder else {})
        self._process = subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, count):
        """The mean seconds of `count` turns."""
        print(count, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


@contextlib.contextmanager
def workers(specifications):
    started = {label: Worker(*specification) for label, specification in specifications.items()}
    try:
        yield started
    finally:
        for worker in started.values():
            worker.close()


def alternate(contenders, rounds, block_s):
    """Each contender's time in each round. A block is long enough to pay for its own late clean-up."""
    for contender in contenders.values():
        contender(2)
    counts = {label: max(2, round(block_s / contender(3))) for label, contender in contenders.items()}
    times = {label: [] for label in contenders}
    for _ in range(rounds):
        for label, contender in contenders.items():
            times[label].append(contender(counts[label]))
            time.sleep(block_s / 5)
    return times


def ratio_row(figure, times, baseline, **target):
    """The median of the rounds' ratios, with their quartiles as the spread."""
    ratios = [ours / theirs for ours, theirs in zip(times, baseline, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return Row(figure, middle, "x", f"{low:.2f}-{high:.2f}; {statistics.median(times) * 1000:.2f} ms", **target)
