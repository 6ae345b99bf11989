"""Making a call that can block, such as one to systemd, in a short-lived fork. A keeper has no threads to spare."""

from __future__ import annotations

import os

from governor import errors
from governor._kernel import calls
from governor._kernel.waiting import NEVER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from governor._kernel.tree import Tree
    from governor._kernel.waiting import Steps


def aside(call: Callable[[], Any], tree: Tree) -> Steps[Any]:
    """Give the call's plain result, or raise its error. What it changes in memory is lost with the fork."""
    import marshal

    read_fd, write_fd = os.pipe()
    try:
        try:
            if not (pid := os.fork()):
                try:
                    calls.die_with_parent()
                    os.write(write_fd, marshal.dumps(_outcome(call)))
                finally:
                    os._exit(0)
        finally:
            os.close(write_fd)
        tree.outsiders.add(pid)
        while pid in tree.outsiders:  # Its death wakes the loop.
            yield NEVER
            tree.reap()
        answer = os.read(read_fd, 65536)
    finally:
        os.close(read_fd)
    if not answer:
        raise errors.SandboxNotAvailable("A helper process of Governor's died in the middle of that. Try it again.")
    value, error = marshal.loads(answer)
    if error:
        raise errors.unpack(error)
    return value


def _outcome(call: Callable[[], Any]) -> tuple[Any, Any]:
    try:
        return call(), None
    except errors.EXPECTED as error:
        return None, errors.pack(error)
