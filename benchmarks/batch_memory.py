"""Runs 1,000 and then 10,000 mixed jobs, checks every verdict, and compares the driver's peak memory.

    make fixtures && .venv/bin/python benchmarks/batch_memory.py [governor batch's flags]

It exits 1 if a verdict is wrong, or if the larger batch's peak is over 1.2 times the smaller one's.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MISBEHAVE = Path(__file__).resolve().parents[1] / "build/fixtures/misbehave"
SIZES = (1_000, 10_000)
TARGET_RATIO = 1.2
# The driver's own high-water mark. wait4 would give the largest of it and of all that it has waited for.
DRIVER = """
import sys
from governor.cli import main
status = main(sys.argv[2:])
with open("/proc/self/status") as figures, open(sys.argv[1], "w") as peak:
    peak.write(next(line.split()[1] for line in figures if line.startswith("VmHWM")))
sys.exit(status)
"""


def case(number: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A job, and what its result must hold."""

    def misbehave(script: str, **policy: Any) -> dict[str, Any]:
        return {"argv": [str(MISBEHAVE), *script.split()], "policy": policy}

    if number % 500 == 499:
        return misbehave("spin 60", cpu_seconds=1), {"outcome": "cpu_time"}
    match number % 100:
        case 0 | 1:
            return misbehave("hog 48 sleep 60", memory_bytes="16M"), {"outcome": "memory"}
        case 2:
            return misbehave("sleep 60", wall_seconds="100ms"), {"outcome": "wall_time"}
        case 3:
            return misbehave("children 20 sleep 60", nproc=8, kill_on=["memory", "pids"]), {"outcome": "pids"}
        case 4:
            return misbehave("files . 1 256", fsize_bytes="64K"), {"outcome": "file_size"}
        case 5:
            return misbehave("flood 1 sleep 60", output_bytes="4K", kill_on=["output"]), {"outcome": "output"}
        case 6 | 7:
            return misbehave("raise 11"), {"outcome": "signaled", "exit_code": -11}
        case 8:
            return {"argv": ["no-such-program"]}, {"outcome": None}
        case 9:
            return {"argv": ["printf", r"\377"]}, {"ok": True, "stdout_base64": base64.b64encode(b"\xff").decode()}
        case 10:
            return misbehave("daemon sleep 60"), {"ok": True, "orphans_killed": 1}
        case kind if kind < 30:
            return misbehave(f"exit {kind}"), {"outcome": "exited", "exit_code": kind}
        case _:
            files = {"main.sh": f"read n; echo $((n + {number}))\n#" + "padding " * 250}
            return {"argv": ["sh", "main.sh"], "files": files, "stdin": "1\n"}, {
                "ok": True,
                "stdout": f"{number + 1}\n",
            }


def faults(results: Path, size: int) -> Iterator[str]:
    ids = []
    with results.open() as lines:
        for record in map(json.loads, lines):
            ids.append(record["id"])
            expected = case(record["id"])[1]
            if (found := {key: record.get(key) for key in expected}) != expected:
                yield f"job {record['id']}: expected {expected}, found {found}: {record['message']}"
    if sorted(ids) != list(range(size)):
        yield "not every id is there exactly once"


def measure(folder: Path, size: int) -> tuple[int, int]:
    """The driver's peak in KiB, and the number of wrong results."""
    jobs, results, peak = (folder / f"{name}-{size}" for name in ("jobs", "results", "peak"))
    with jobs.open("w") as file:
        file.writelines(json.dumps({"id": number} | case(number)[0]) + "\n" for number in range(size))
    flags = ["--profile", "strict", "--ro", str(MISBEHAVE), *sys.argv[1:]]
    env = os.environ | {"GOVERNOR_STATE_DIR": str(folder / "state")}
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", DRIVER, peak, "batch", jobs, "--out", results, *flags], env=env, check=True)
    took_s = time.monotonic() - started
    wrong, peak_kib = list(faults(results, size)), int(peak.read_text())
    print(*wrong[:20], sep="\n")
    print(f"{size:,} jobs: {len(wrong)} wrong, {took_s:.0f} s, driver's peak {peak_kib / 1024:.1f} MiB\n", flush=True)
    return peak_kib, len(wrong)


def main() -> int:
    if not MISBEHAVE.exists():
        sys.exit("Run `make fixtures` first.")
    with tempfile.TemporaryDirectory() as folder:
        (small_kib, small_wrong), (large_kib, large_wrong) = (measure(Path(folder), size) for size in SIZES)
    ratio = large_kib / small_kib
    print(f"peak memory ratio {ratio:.2f} (target: at most {TARGET_RATIO})")
    return int(bool(small_wrong or large_wrong or ratio > TARGET_RATIO))


if __name__ == "__main__":
    sys.exit(main())
