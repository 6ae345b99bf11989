"""A batch of short Python programs, beside what people write in its place: a thread pool over `subprocess.run`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from harness import ratio_row, scaled

# The jobs go in five parts, taking turns with the pool's, so each part pays for a batch's start and end.
ROUNDS, JOBS_A_ROUND = 5, scaled(200, 10)
PARALLEL = len(os.sched_getaffinity(0))


def _argv(number):
    return [sys.executable, "-c", f"print({number} * 7)"]


def _thread_pool(numbers, out):
    def run(number):
        done = subprocess.run(_argv(number), capture_output=True, text=True, stdin=subprocess.DEVNULL)
        return {"id": number, "exit_code": done.returncode, "stdout": done.stdout, "stderr": done.stderr}

    with ThreadPoolExecutor(PARALLEL) as pool, open(out, "w") as file:
        for record in pool.map(run, numbers):
            print(json.dumps(record), file=file, flush=True)


def _seconds(contender):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        contender(range(JOBS_A_ROUND), f"{folder}/results.jsonl")
        took_s = time.perf_counter() - started
        with open(f"{folder}/results.jsonl") as file:
            answers = sorted((record["id"], record["stdout"]) for record in map(json.loads, file))
    assert answers == [(number, f"{number * 7}\n") for number in range(JOBS_A_ROUND)]
    return took_s / JOBS_A_ROUND


def measure(backend):
    from governor import SANDBOX_DEFAULT, run_batch

    # With the profile's 2 GiB, the batch's pool would admit fewer jobs at once than a small host has cores.
    policy = SANDBOX_DEFAULT.replace(memory_bytes="256M")

    def batch(numbers, out):
        jobs = [{"id": number, "argv": _argv(number)} for number in numbers]
        for _ in run_batch(jobs, policy, out=out, parallel=PARALLEL, backend=backend):
            pass

    ours, theirs = zip(*((_seconds(batch), _seconds(_thread_pool)) for _ in range(ROUNDS)), strict=True)
    figure = f"{ROUNDS * JOBS_A_ROUND:,} Python jobs, {backend} / a thread pool"
    ratio_row(figure, ours, theirs, at_most=1.25).report()
