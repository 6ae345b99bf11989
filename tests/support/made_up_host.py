"""A host with users of its own, for root: PID and mount namespaces in which --all-users finds nobody real."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.callers import GOVERNOR
from support.host import CHECKOUT

# Root's interpreter and checkout may be closed to others, so users get the system's Python and a copy of the package.
USERS_PYTHON = "/usr/bin/python3"
_FIRST_UID = 61001
_SET_UP = """
    mount --bind "$1/passwd" /etc/passwd
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs /var/lib
    for folder in /var/tmp/governor-[0-9]*; do [ ! -d "$folder" ] || mount -t tmpfs tmpfs "$folder"; done
    echo ready
    read -r _
"""
_CALLER = """
import resource, subprocess, sys
from governor import SandboxedProcess, SandboxPolicy
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
count, agent = int(sys.argv[1]), sys.argv[2]
quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
policy = SandboxPolicy(memory_bytes=64 << 20, wall_seconds=900)
runs = [SandboxedProcess(["sleep", "900"], policy, agent=agent, backend="portable", **quiet) for _ in range(count)]
print(*(run.run_id for run in runs), flush=True)
print(*(run.wait().outcome.value for run in runs), flush=True)
"""


class MadeUpHost:
    def __init__(self, users):
        self.uids = {"root": 0} | {name: _FIRST_UID + index for index, name in enumerate(users)}
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="host-", dir="/tmp")))
        self.folder.chmod(0o755)
        shutil.copytree(CHECKOUT / "governor", self.folder / "lib/governor")
        subprocess.run(["chmod", "-R", "a+rX", self.folder / "lib"], check=True)
        for name, uid in self.uids.items():
            self.home(name).mkdir(0o700)
            os.chown(self.home(name), uid, uid)
        accounts = (f"{name}:x:{uid}:{uid}::{self.home(name)}:/bin/sh\n" for name, uid in self.uids.items())
        (self.folder / "passwd").write_text("".join(accounts))
        (self.folder / "passwd").chmod(0o644)
        namespaces = ["unshare", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
        self._outer = self._popen([*namespaces, "sh", "-ec", _SET_UP, "-", self.folder])
        assert self._outer.stdout.readline() == "ready\n"
        self._started = []

    def close(self):
        """Its first process exits, which ends every other."""
        self._outer.stdin.close()
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(18)  # nsenter stops when its child does, and must go on to reap it
        self._stack.close()

    def home(self, user):
        return self.folder / user

    def state(self, user):
        return self.home(user) / ".local/state/governor"

    def argv(self, user, words, **variables):
        """The command line that runs `words` there, as that user."""
        proc = f"/proc/{self._outer.pid}/ns"
        enter = ["nsenter", f"--pid={proc}/pid_for_children", f"--mount={proc}/mnt"]
        uid = self.uids.get(user, user)
        if uid:
            enter += [f"--setuid={uid}", f"--setgid={uid}"]
            variables = {"PYTHONPATH": self.folder / "lib", "PYTHONDONTWRITEBYTECODE": 1} | variables
        variables = {"PATH": "/usr/bin:/bin", "HOME": self.home(str(user)), "LANG": "C.UTF-8"} | variables
        return [*enter, "env", "-i", *(f"{name}={value}" for name, value in variables.items()), *map(str, words)]

    def call(self, user, *words, **variables):
        return subprocess.run(self.argv(user, words, **variables), capture_output=True, text=True, timeout=120)

    def start(self, user, *words, **variables):
        self._started.append(self._popen(self.argv(user, words, **variables)))
        return self._started[-1]

    def governor(self, *words, **variables):
        """The command, as root."""
        return self.call("root", *GOVERNOR, *words, **variables)

    def json(self, *words, **variables):
        done = self.governor(*words, "--json", **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def sleepers(self, user, agent="sleeper", count=1, through=(), **variables):
        """A caller, and the ids of its runs. It prints their outcomes when they have ended."""
        python = sys.executable if user == "root" and not through else USERS_PYTHON
        caller = self.start(user, *through, python, "-c", _CALLER, count, agent, **variables)
        ids = caller.stdout.readline().split()
        assert len(ids) == count
        return caller, ids

    def _popen(self, argv):
        process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return self._stack.enter_context(process)
