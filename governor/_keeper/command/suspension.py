"""A command on a terminal that stops itself, as for Ctrl-Z. Its caller is told, and later lets it go on."""

from __future__ import annotations

import signal

from governor._limits.base import Enclosure
from governor._linux import procfs
from governor._linux.children import kill
from governor._linux.waiting import Steps, polled

_GROUP_STOP_WAIT_S = 1


def is_suspended(enclosure: Enclosure) -> Steps[bool]:
    """The main process was seen to stop. Return whether it is stopped still, and not by Governor.

    The rest of its group first gets a moment to stop too. One that catches SIGTSTP, to put its terminal in order, would
    otherwise be frozen halfway, and stop itself only after the SIGCONT.
    """
    tree = enclosure.tree

    def is_frozen() -> bool:  # On `portable`, freezing is done with SIGSTOP.
        return enclosure.is_frozen() or bool(enclosure.box and enclosure.box.is_frozen())

    def has_group_stopped() -> bool:
        return all(member.is_stopped for member in tree.live_members() if member.group == tree.root)

    yield from polled(lambda: not _is_stopped(tree.root) or has_group_stopped(), _GROUP_STOP_WAIT_S)
    return _is_stopped(tree.root) and not is_frozen()


def continue_job(root: int) -> None:
    """Do as a shell's `fg` does."""
    if _is_stopped(root):
        kill(-root, signal.SIGCONT)


def _is_stopped(pid: int) -> bool:
    process = procfs.process(pid)
    return process is not None and process.is_stopped
