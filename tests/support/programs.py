"""The fixture program, `tests/fixtures/misbehave.c`, and a way to find the copies of it that this process started."""

import os
import secrets
import shlex

from support.host import CHECKOUT

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
FIXTURES = CHECKOUT / "build/fixtures"
_TAG = secrets.token_hex(8)


def misbehave(script):
    """The argv for a script such as "children 8 hog 30 sleep 60". The C file lists the verbs."""
    return [str(FIXTURES / "misbehave"), "tag", _TAG, *script.split()]


def sh(line, **scripts):
    """The argv for a shell line, with a `misbehave` command for each name: sh("{hog}; true", hog="hog 64")."""
    commands = {name: shlex.join(misbehave(script)) for name, script in scripts.items()}
    return ["/bin/sh", "-c", line.format(**commands) if scripts else line]


def survivors():
    """The pids of live processes that run, or wrap, a command made by `misbehave`."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            fd = os.open(f"/proc/{pid}/cmdline", os.O_RDONLY)  # Every test does this, and `open` is far slower.
            try:
                if _TAG.encode() in os.read(fd, 1 << 16):
                    found.append(int(pid))
            finally:
                os.close(fd)
        except OSError:
            pass
    return found
