"""Try three fixes from the same state, each in a fork, and apply the first that passes the test.

The fixes are scripted, and stand for a model's attempts. It works in a temporary folder of its own.
"""

import tempfile
from pathlib import Path

from governor import SANDBOX_WORKSPACE, Sandbox

ATTEMPTS = ["rm -rf ./*", "sed -i 's/ - / * /' add.sh", "sed -i 's/ - / + /' add.sh"]
TEST = 'test "$(sh add.sh 2 3)" = 5'

with tempfile.TemporaryDirectory() as project:
    script = Path(project, "add.sh")
    script.write_text("echo $(($1 - $2))\n")
    with Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[project]), agent="best-of-n") as box:
        for fix in ATTEMPTS:
            with box.fork() as attempt:
                attempt.run(fix)
                has_passed = attempt.run(TEST).ok
                print(f"{'passed' if has_passed else 'failed'}: {fix}")
                if has_passed:
                    print(attempt.diff().decode())
                    attempt.apply()
                    break
    print("The project now has:", script.read_text().strip())
