"""Contain four misbehaving programs, first each alone and then all in one sandbox, beside a server that lives on.

Then wreck a project, and undo that. Every program is bounded even without its limit.
"""

import sys
import tempfile
from pathlib import Path

from governor import SANDBOX_DEFAULT, SANDBOX_WORKSPACE, Sandbox, run_sandboxed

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

# It counts the questions that it has answered, so its answer shows that it is still the same process.
SERVER = "mkfifo ask answer; for n in $(seq 9); do read _ <ask; echo $n >answer; done &"

for name, argv, limits in MISBEHAVIOUR:
    result = run_sandboxed(argv, SANDBOX_DEFAULT.replace(**limits), agent=name)
    [field] = limits
    print(f"{name:<11} {result.outcome:<10} held by: {result.enforced[field]:<9} {result.message}")

if sys.platform == "linux":
    print("\nThe same in one sandbox, with a server in the background:")
    with Sandbox(SANDBOX_DEFAULT, agent="demo") as box:
        box.run(SERVER)
        for name, argv, limits in MISBEHAVIOUR:
            result = box.run(argv, **limits)
            answer = box.run("echo >ask; cat answer", timeout=30).stdout.decode().strip()
            print(f"{name:<11} {result.outcome:<10} the server gives answer {answer}")

    print("\nA project in a copy-on-write folder:")
    with tempfile.TemporaryDirectory() as project:
        Path(project, "notes.txt").write_text("a week of work\n")
        with Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[project]), agent="demo") as box:
            before = box.snapshot()
            box.run("rm -rf ./*")
            print("after rm -rf:", [(Path(change.path).name, change.kind) for change in box.changes()])
            print("on the host: ", Path(project, "notes.txt").read_text().strip())
            box.restore(before)
            print("restored:    ", box.run("cat notes.txt").stdout.decode().strip())
            before.remove()
