"""Contain four misbehaving programs, and print the verdict on each. Every one is bounded even without its limit."""

import sys

from governor import SANDBOX_DEFAULT, run_sandboxed

MISBEHAVIOUR = [
    (
        "memory hog",
        [sys.executable, "-c", "import time; data = b'x' * 2**29; time.sleep(5)"],
        {"memory_bytes": 64 << 20},
    ),
    ("fork storm", ["sh", "-c", "for n in $(seq 200); do sleep 5 & done; wait"], {"nproc": 16}),
    ("busy loop", [sys.executable, "-c", "import time\nwhile time.process_time() < 10: pass"], {"cpu_seconds": 1}),
    ("sleeper", ["sleep", "30"], {"wall_seconds": 1}),
]

for name, argv, limits in MISBEHAVIOUR:
    result = run_sandboxed(argv, SANDBOX_DEFAULT.replace(**limits), agent=name)
    [field] = limits
    print(f"{name:<11} {result.outcome:<10} held by: {result.enforced[field]:<9} {result.message}")
