"""Lasting sandboxes for tests, and a server to keep in one."""

import shlex
from pathlib import Path

from support.programs import misbehave

# It needs no network and no interpreter, so it is quick under emulation and works in any view.
SERVER = "mkfifo ask answer; while read -r word <ask; do echo $word >answer; done &"


def answers(box):
    return box.run("echo ping >ask; read -r word <answer; echo $word", timeout=30).stdout == b"ping\n"


def line(script):
    """A `misbehave` command, for use in a shell line."""
    return shlex.join(misbehave(script))


def holding(mib):
    """A line that leaves a process with this much memory in the background, and returns once it has it."""
    return f"mkfifo held; {line(f'hog {mib} say up sleep 200')} >held & read -r word <held; rm held; echo $!"


def is_alive(box, pid):
    return box.run(f"grep -qs '^State:.[^Z]' /proc/{int(pid)}/status").ok


def folders_of(box_id):
    return [path for parent in ("/var/tmp", "/tmp") for path in Path(parent).glob(f"governor-sandbox-{box_id}")]


def said(box, command, **options):
    """The words that a command printed, on one line. It must succeed."""
    result = box.run(command, **options)
    assert result.ok, result.for_model()
    return " ".join(result.stdout.decode().split())
