"""A caller that builds and tests a small project in a sandbox, and prints the isolation and the backend that it got.

It is the same program on every host, and imports only Governor.
"""

import tempfile
from pathlib import Path

from governor import SANDBOX_WORKSPACE, Sandbox

FILES = {
    "add.c": "int add(int a, int b) { return a - b; }\n",
    "check.c": '#include <stdio.h>\nint add(int, int);\nint main(void) { printf("%d\\n", add(2, 3)); }\n',
    "Makefile": "test: check\n\ttest $$(./check) = 5\ncheck: add.o check.o\n",
}

with tempfile.TemporaryDirectory() as folder:
    project, secret = Path(folder, "project"), Path(folder, "secret")
    project.mkdir()
    secret.write_text("secret")
    with Sandbox(SANDBOX_WORKSPACE.with_binds(rw=[project])) as box:
        for name, text in FILES.items():
            box.write(name, text)
        failed = box.run("make -j2 test")
        assert failed.exit_code == 2 and (project / "check").exists(), failed
        passed = box.run("sed -i 's/a - b/a + b/' add.c && rm add.o && make -j2 test")
        assert passed.ok and b"a + b" in box.read("add.c"), passed
        assert box.run(["cat", str(secret)]).exit_code == 1
        assert box.run("sleep 60", timeout=0.1).timed_out
        print(box.isolation, passed.backend)
