"""The process that reads and acts on one state folder for root, with only the rights of the folder's user.

1. Root starts it with a socket as its stdin. It imports all that it needs, since that user may be unable to read
   Python or Governor, and then sends one byte.
2. It enters the mount tree in which the folder is, if that is not root's, and gives up root for good.
3. For each call, root passes it a new socket. That carries one JSON request, and then one JSON answer.
4. It exits when root closes the first socket.
"""

from __future__ import annotations

import codecs
import importlib
import json
import os
import pkgutil
import resource
import socket
import threading
from typing import Any

from governor import _limits, _state, errors
from governor._service.folders.own import OwnFolder
from governor._state.history import Cursor

_MOST_DATA_BYTES = 512 << 20  # A huge or crafted file then raises MemoryError here, and costs no one else.
_STACK_BYTES = 1 << 20


def main(uid: int, groups: list[int], view_pid: int | None) -> None:
    control = socket.socket(fileno=0)
    _import_ahead()
    control.send(b".")
    refusal = None
    try:
        _become(uid, groups, view_pid)
    except OSError as error:
        refusal = OSError(f"Root could not take on that user's rights and view: {error.strerror}")
    threading.stack_size(_STACK_BYTES)
    folder = OwnFolder()
    while fds := socket.recv_fds(control, 1, 1)[1]:
        os.set_inheritable(fds[0], False)
        threading.Thread(target=_answer, args=(socket.socket(fileno=fds[0]), folder, refusal), daemon=True).start()
    os._exit(0)


def _import_ahead() -> None:
    codecs.lookup("unicode_escape")
    for package in (_limits, _state):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def _become(uid: int, groups: list[int], view_pid: int | None) -> None:
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or hard > _MOST_DATA_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_DATA_BYTES, _MOST_DATA_BYTES))
    try:
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("0")  # The service's own protection is not for those that work for one user.
    except OSError:
        pass
    if view_pid is not None:
        os.chroot(f"/proc/{view_pid}/root")
    os.chdir("/")
    if uid != 0:
        os.setgroups(groups)
        os.setgid(groups[0])
        os.setuid(uid)


def _answer(connection: socket.socket, folder: OwnFolder, refusal: OSError | None) -> None:
    with connection, connection.makefile("rb") as incoming:
        try:
            method, arguments = json.load(incoming)
            if refusal:
                raise refusal
            answer = json.dumps({"value": _call(folder, method, arguments)})
        except (ProcessLookupError, TimeoutError) as error:
            answer = json.dumps({"error": [type(error).__name__, str(error)]})
        except errors.EXPECTED as error:
            answer = json.dumps({"error": ["OSError", str(error)]})
        except Exception as error:
            answer = json.dumps({"error": ["OSError", f"A file in it is huge or malformed ({error!r:.200})"]})
        try:
            connection.sendall(answer.encode())
        except OSError:
            pass  # Root has given up on this call.


def _call(folder: OwnFolder, method: str, arguments: list[Any]) -> Any:
    if method == "page":
        return folder.page(Cursor(*arguments[0]))
    return getattr(folder, method)(*arguments)
