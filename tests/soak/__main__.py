"""Soak one backend: PYTHONPATH=tests python -m soak portable. It prints a summary as JSON, and fails on any fault."""

import argparse
import collections
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from support import host
from support.programs import KIB, MIB

from soak.conductor import Conductor
from soak.state_folder import StateFolder


def ending(entry):
    if entry.report is None:
        return "caller killed"
    result, error = entry.report["result"], entry.report["error"]
    return result.outcome if result else type(error).__name__ if error else "given up"


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("backend", choices=["portable", "cgroup", "systemd"])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=3600, help="start no run after this long, and then fail")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs-per-blow", type=int, default=4)
    args = parser.parse_args()
    if args.backend != "portable" and not host.runs_kernel_tests():
        parser.error(f"{args.backend} needs cgroup v2 and systemd. `make soak` runs it in a guest.")
    if args.backend == "cgroup":
        os.environ["GOVERNOR_CGROUP_ROOT"] = str(host.enter_delegated_scope())

    began_at = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="governor-soak-") as scratch:
        history_bytes = 4 * KIB * max(args.runs, 16)  # it moves on to new segments, and drops none
        os.mkdir(f"{scratch}/mount")
        state = StateFolder(f"{scratch}/mount", history_bytes // 2 + MIB)
        os.environ.update(
            HOME=scratch,
            GOVERNOR_BACKEND=args.backend,
            GOVERNOR_STATE_DIR=str(state.path),
            GOVERNOR_HISTORY_BYTES=str(history_bytes),
        )
        conductor = Conductor(f"soak{os.urandom(4).hex()}", args.backend, args.seed, state, Path(scratch))
        try:
            conductor.conduct(args.runs, args.seconds, args.runs_per_blow)
        finally:
            state.close()
            for fault in conductor.faults:
                print("FAULT:", fault, file=sys.stderr)
    summary = {
        "backend": args.backend,
        "seed": args.seed,
        "runs": len(conductor.entries),
        "seconds": round(time.monotonic() - began_at),
        "endings": collections.Counter(map(ending, conductor.entries.values())),
        "blows": conductor.blows,
        "records": len(conductor.records),
        "faults": len(conductor.faults),
    }
    print(json.dumps(summary))
    if len(conductor.entries) < args.runs and not conductor.faults:
        return f"Time ran out after {len(conductor.entries)} of {args.runs} runs. Raise --seconds."
    return bool(conductor.faults)


sys.exit(main())
