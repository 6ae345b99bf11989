"""Whom a command must not signal, on a kernel whose Landlock can't keep signals inside the sandbox."""

from __future__ import annotations

import os

from governor._linux import procfs
from governor._linux.files import read
from governor._text.names import KEEPER_NAME, PROXY_NAME, SPAWNER_NAME, TEMPLATE_NAME

_MOST_OTHERS = 1000  # A filter has room for 4,096 instructions, and each target takes two.


def caller_and_helpers(caller_pid: int) -> tuple[int, ...]:
    """For a child of the keeper. They are targets as `kill` takes them: pids, and process groups as negative numbers.

    A filter can't be changed later, so these are the ones that exist now. The caller's threads are among them,
    since a signal to any thread's id reaches its whole process.
    """
    keeper_pid = os.getppid()
    own = [caller_pid, keeper_pid, *(pid for pid in _children(keeper_pid) if pid != os.getpid())]
    others: list[int] = []
    if (keeper := procfs.process(keeper_pid)) and procfs.name(keeper.parent) == TEMPLATE_NAME:
        own.append(keeper.parent)
        others += [pid for pid in _children(keeper.parent) if procfs.name(pid) in (KEEPER_NAME, PROXY_NAME)]
        others += [pid for helper in others for pid in _children(helper) if procfs.name(pid) == SPAWNER_NAME]
    groups = [-found.group for found in map(procfs.process, own) if found and found.group]
    try:
        others += map(int, os.listdir(f"/proc/{caller_pid}/task"))
    except OSError:
        pass  # The caller has died, and the box is about to end.
    return tuple(dict.fromkeys((*own, *groups, *others[:_MOST_OTHERS])))


def _children(pid: int) -> list[int]:
    return [int(child) for child in (read(f"/proc/{pid}/task/{pid}/children") or b"").split()]
