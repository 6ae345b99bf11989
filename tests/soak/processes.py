"""The conductor's descendants: starting them, telling Governor's helpers apart, and reaping."""

import contextlib
import ctypes
import gc
import os
import signal
import traceback
from dataclasses import dataclass

import psutil
from support import insides

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


@dataclass
class Member:
    process: psutil.Process
    role: str  # template, keeper, anchor, agent or other
    owner: int | str | None = None  # a template's or a keeper's caller, an anchor's run id, an agent's name


def adopt_orphans():
    assert ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def fork(main, keep_fd):
    """Run `main` in a child that dies with us. Forking spares an emulated guest the seconds that imports take."""
    if pid := os.fork():
        return pid
    try:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
        gc.freeze()  # Our garbage, if collected there, would close descriptors whose numbers the child has used again.
        os.closerange(3, keep_fd)
        os.closerange(keep_fd + 1, 4096)
        os._exit(main() or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def reap(spare):
    """The status of each child that has ended. It stops at one in `spare`, whose death is for someone else to find."""
    ended = {}
    while (child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and child.si_pid not in spare:
        ended[child.si_pid] = os.waitpid(child.si_pid, 0)[1]
    return ended


def descendants(soak_name):
    members = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if argv := _argv(process.pid):  # a zombie has none
                members.append(Member(process, *_role(process, argv, soak_name)))
    return members


def marked(word):
    """The pids of the live processes with this word on their command line."""
    return [pid for pid in psutil.pids() if any(word in argument for argument in _argv(pid))]


def _argv(pid):
    try:
        with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
            return os.fsdecode(file.read()).split("\0")[:-1]
    except OSError:
        return []


def _role(process, argv, soak_name):
    if argv[0] == "governor-anchor":
        return "anchor", argv[-1].rpartition("governor-")[2].partition(".")[0]
    if insides.TEMPLATE_MODULE in "".join(argv):
        caller_pid = int(argv[-2])
        if process.ppid() == caller_pid:
            return "template", caller_pid
        # A keeper's child looks like it until exec, but is an agent already.
        if process.name() == "governor-keeper" != psutil.Process(process.ppid()).name():
            return "keeper", caller_pid
    names = [word for word in " ".join(argv).split() if word.startswith(soak_name + ".")]
    return ("agent", names[0]) if names else ("other", None)
