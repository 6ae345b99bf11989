"""How late a kill comes, how far a sampled limit is passed, and how much a bomb next door slows a good agent."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time

from harness import MIB, MISBEHAVE, Row, scaled

from governor import SANDBOX_DEFAULT, SandboxedProcess, run_sandboxed

TRIALS = scaled(15, 5)
# Each is bounded, so that it can run ungoverned too. Each starts again when it ends, as an agent that retries does.
BOMBS = {
    "busy loops": "children 16 spin 200",
    "fork storm": "storm 500",
    "memory hog": "hog 1000",
}
BOMB_POLICY = SANDBOX_DEFAULT.replace(memory_bytes=128 * MIB, nproc=32, cpu_cores=0.5)


def _report(figure, values, unit):
    Row(figure, statistics.median(values), unit, f"worst of {len(values)}: {max(values):.1f}").report()


def _trials(script, outcome, backend, cwd=None, **limits):
    """A script's `{phase}` runs from 0 to 1 over the trials, so that they fall all over the sampling interval."""
    for trial in range(TRIALS):
        words = script.format(phase=trial / TRIALS).split()
        began = time.monotonic()
        result = run_sandboxed([MISBEHAVE, *words], SANDBOX_DEFAULT.replace(**limits), backend=backend, cwd=cwd)
        assert result.outcome == outcome, result
        assert result.duration_s <= time.monotonic() - began
        yield result


def lateness(backend):
    late = [(r.duration_s - 0.3) * 1000 for r in _trials("sleep 60", "wall_time", backend, wall_seconds=0.3)]
    _report(f"wall kill is late by, {backend}", late, "ms")
    late = [(r.usage.cpu_s - 1) * 1000 for r in _trials("children 2 spin 60", "cpu_time", backend, cpu_seconds=1)]
    _report(f"CPU used past the budget, {backend}", late, "ms")


def overshoot(backend):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        results = _trials("files . 1000 1000", "disk", backend, folder, write_bytes=64 * MIB)
        _report(f"written past 64 MiB, {backend}", [r.usage.write_bytes / MIB - 64 for r in results], "MiB")
    if backend == "portable":
        for script, how in (
            ("hog 1000 sleep 9", "at once"),
            ("sleep 1.5 sleep {phase} hog 1000 sleep 9", "after a sleep"),
        ):
            results = _trials(script, "memory", backend, memory_bytes=128 * MIB)
            _report(f"memory past 128 MiB, {how}", [r.usage.memory_peak_bytes / MIB - 128 for r in results], "MiB")


def _good_agent_s(backend):
    """Fixed work: some arithmetic, some forks and some memory. Without a backend, `subprocess` runs it."""
    work = f"n=0; while [ $n -lt {scaled(100000, 8000)} ]; do n=$((n+1)); done; {MISBEHAVE} chain 20 hog 4"
    times = []
    for _ in range(3):
        began = time.monotonic()
        if backend:
            assert run_sandboxed(["sh", "-c", work], backend=backend).ok
        else:
            subprocess.run(["sh", "-c", work], check=True)
        times.append(time.monotonic() - began)
    return statistics.median(times)


@contextlib.contextmanager
def _bomb(script, backend):
    """With a backend it is governed, and is not restarted once Governor has ended it."""
    argv = ["sh", "-c", f"for n in $(seq 2000); do {MISBEHAVE} {script} >/dev/null 2>&1; done"]
    if backend:
        with SandboxedProcess(argv, BOMB_POLICY, backend=backend):
            yield
    else:
        with subprocess.Popen(argv, process_group=0) as process:
            try:
                yield
            finally:
                os.killpg(process.pid, 9)


def neighbours(backend):
    for name, script in BOMBS.items():
        for how, under in (("ungoverned", None), ("governed", backend)):
            slowdowns = []
            for _ in range(scaled(5, 3)):
                time.sleep(1)
                alone_s = _good_agent_s(under)
                with _bomb(script, under):
                    time.sleep(0.5)
                    slowdowns.append(_good_agent_s(under) / alone_s)
            _report(f"slowdown beside {name}, {how}, {backend}", slowdowns, "x")
