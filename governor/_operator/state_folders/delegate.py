"""The processes that read and act on state folders for root, each with only the rights of one folder's user.

1. Root starts their parent, with a socket as its stdin. That imports all that they will need, since a user may be
   unable to read Python or Governor. It stays root, and never touches a folder.
2. For each folder, root passes the parent a control socket. The parent forks a delegate, and answers with its pid.
3. The delegate enters the mount tree in which the folder is, if that is not root's, and gives up root for good.
4. For each call, root passes the delegate a new socket. That carries one JSON request, and then one JSON answer.
5. The parent kills and reaps a delegate only when root says so, or has gone. Until then no other process has its pid.
"""

from __future__ import annotations

import codecs
import gc
import importlib
import json
import os
import pkgutil
import resource
import signal
import socket
import threading
from typing import Any, NoReturn

from governor import _limits, _state, errors
from governor._linux.waiting import wait_until
from governor._operator.state_folders.own import OwnFolder
from governor._state.history import HistoryCursor

# With this limit, a huge or crafted file raises MemoryError in its own delegate and harms no other user.
_MOST_DATA_BYTES = 512 << 20
_STACK_BYTES = 1 << 20
_END_WAIT_S = 0.2


def main() -> NoReturn:
    root = socket.socket(fileno=0)
    _import_ahead()
    # The garbage collector then leaves these objects alone, so the forked delegates go on sharing their pages.
    gc.freeze()
    delegates = set()
    try:
        while (request := socket.recv_fds(root, 1 << 20, 1))[0]:
            text, fds = request[:2]
            while not text.endswith(b"\n") and (more := root.recv(1 << 20)):
                text += more
            if fds:
                if not (answer := os.fork()):
                    _serve(root, fds[0], text)
                os.close(fds[0])
                delegates.add(answer)
            elif answer := (pid := int(text)) not in delegates or _end(pid):
                delegates.discard(pid)
            root.sendall(answer.to_bytes(4))
    finally:
        for pid in delegates:
            os.kill(pid, signal.SIGKILL)
        for pid in delegates:
            _end(pid)
        os._exit(0)


def _end(pid: int) -> bool:
    """Kill and reap a delegate. Return False if it has yet to die, as when it hangs on a dead network file system."""
    os.kill(pid, signal.SIGKILL)
    return wait_until(lambda: bool(os.waitpid(pid, os.WNOHANG)[0]), _END_WAIT_S)


def _serve(parents: socket.socket, control_fd: int, request: bytes) -> NoReturn:
    try:
        # The delegate must drop the parent's socket, because whoever holds that can ask for any user's rights.
        os.dup2(os.open(os.devnull, os.O_RDONLY), parents.detach())
        os.set_inheritable(control_fd, False)
        control = socket.socket(fileno=control_fd)
        path, uid, groups, view_pid = json.loads(request)
        os.environ |= {"GOVERNOR_STATE_DIR": path, "XDG_RUNTIME_DIR": f"/run/user/{uid}"}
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
    finally:
        os._exit(0)


def _import_ahead() -> None:
    codecs.lookup("unicode_escape")
    importlib.import_module("governor._sweep")
    importlib.import_module("governor._git.guard")
    for package in (_limits, _state):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def _become(uid: int, groups: list[int], view_pid: int | None) -> None:
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or hard > _MOST_DATA_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_DATA_BYTES, _MOST_DATA_BYTES))
    try:
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("0")  # A delegate must not inherit the service's protection from the OOM killer.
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
            answer = json.dumps({"error": [type(error).__name__, error.strerror or str(error)]})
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
        return folder.page(HistoryCursor(*arguments[0]))
    return getattr(folder, method)(*arguments)
