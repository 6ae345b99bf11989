"""Callers of Governor in processes of their own: a Python script, or the `governor` command."""

import os
import subprocess
import sys
import textwrap

from support.programs import misbehave

GOVERNOR = [sys.executable, "-m", "governor"]
_PRELUDE = """\
import os, signal, sys
from subprocess import PIPE
from governor import SandboxedProcess, SandboxNotAvailable, SandboxPolicy, run_sandboxed
def misbehave(script): return os.environ["MISBEHAVE"].split("\\n") + script.split()
"""


def script(code):
    """The argv for `code`, which finds Governor's main names and `misbehave` ready. Run it with `environment()`."""
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(code)]


def environment(backend=None, **changes):
    """This process's environment, with a backend chosen. A value of None removes that variable."""
    merged = {**os.environ, "MISBEHAVE": "\n".join(misbehave("")), "GOVERNOR_BACKEND": backend, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def call(argv, backend=None, *, env=None, **options):
    """Run a caller to its end, with text streams."""
    options.setdefault("input", "")
    env = environment(backend, **env or {})
    return subprocess.run(list(map(str, argv)), env=env, capture_output=True, text=True, timeout=240, **options)


def words(argv, backend=None, **options):
    """What a caller printed, split at white space. It must succeed."""
    done = call(argv, backend, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def container(*mounts):
    """A command prefix like a stock container: the same files, but no systemd, and no cgroups but in `mounts`."""
    shared = [f"/{name}" for name in os.listdir("/") if name not in ("sys", "run")]
    binds = [word for path in shared for word in ("--dev-bind-try", path, path)]
    return ["bwrap", "--unshare-user", "--unshare-cgroup", *binds, *mounts]


def without_pystemd(folder):
    """The variables under which a child interpreter can't import pystemd."""
    (folder / "pystemd.py").write_text("raise ImportError('hidden by a test')\n")
    return {"PYTHONPATH": folder}
