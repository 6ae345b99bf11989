"""What /proc says about one process, and who descends from whom."""

from __future__ import annotations

import os
import time

from governor._kernel.files import field, read, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_FORKED_WITHOUT_EXEC = 0x40
_SIGCHLD_BIT = 1 << 16
_FEW_PIDS = 48  # up to here, trying each pid is quicker than listing /proc
IS_THERE = os.path.exists("/proc/self/stat")
# gVisor has the io files, but counts no bytes for storage in them. Unlike Linux since 4.5, it shows no RssAnon.
_IS_FROM_LINUX = b"RssAnon:" in (read("/proc/self/status") or b"")
COUNTS_WRITES = _IS_FROM_LINUX and bool(read("/proc/self/io") and read("/proc/thread-self/io"))
HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")


class Process:
    """One look at one process."""

    parent = group = session = 0
    threads = 1
    is_alive = True
    is_thread = False
    cpu_s = 0.0  # its own, and that of the children that it has reaped
    discards_children = False  # it ignores SIGCHLD, so their figures die with them
    fresh_fork = False  # it has not called exec
    page_faults = 0
    size = (b"", b"")  # virtual and resident

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.live_task = pid  # whom to ask about its memory: a main thread that has exited shows none


def process(pid: int) -> Process | None:
    stat = read(f"/proc/{pid}/stat")
    if not stat:
        return None
    fields = stat[stat.rindex(b")") + 2 :].split()
    found = Process(pid)
    found.parent, found.group, found.session = int(fields[1]), int(fields[2]), int(fields[3])
    found.threads = int(fields[17])
    found.is_alive = fields[0] not in b"ZX" or found.threads > 1
    if found.is_alive and fields[0] == b"Z":
        found.live_task = next((int(thread) for thread in _threads(pid) if int(thread) != pid), pid)
    found.is_thread = fields[35] == b"-1"
    found.cpu_s = sum(map(int, fields[11:15])) * _TICK_S
    found.discards_children = bool(int(fields[30]) & _SIGCHLD_BIT)
    found.fresh_fork = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    found.page_faults = int(fields[7])
    found.size = (fields[20], fields[21])
    return found


def is_dying(pid: int) -> bool:
    """A process gives up its memory before it closes a file or anyone is told of its end."""
    found = process(pid)
    return found.size[0] == b"0" if found else IS_THERE


def name(pid: int) -> bytes:
    return (read(f"/proc/{pid}/comm") or b"").strip()


def set_oom_score(pid: int, score: int) -> None:
    try:
        write(f"/proc/{pid}/oom_score_adj", b"%d" % score)
    except OSError:
        pass  # It has gone, or is out of our reach.


def cpu_clock_id(pid: int) -> int:
    return (~pid << 3) | 2


def cpu_clock_ns(pid: int) -> int | None:
    """A process's own CPU time, exactly, in one system call."""
    try:
        return time.clock_gettime_ns(cpu_clock_id(pid))
    except OSError:
        return None


def resident_bytes(pid: int) -> tuple[int, int, int]:
    """Anonymous, shared and swapped memory. Mapped files are left out: the kernel can drop those at will."""
    status = read(f"/proc/{pid}/status")
    anonymous = field(status, b"RssAnon:")
    if anonymous is None:
        anonymous = field(status, b"VmRSS:") or 0
    return anonymous << 10, (field(status, b"RssShmem:") or 0) << 10, (field(status, b"VmSwap:") or 0) << 10


def proportional_bytes(pid: int) -> tuple[int, int, int] | None:
    """Like `resident_bytes`, with each page divided among those who share it. It walks the page tables.

    None for a process that is not dumpable, and where the kernel doesn't say.
    """
    rollup = read(f"/proc/{pid}/smaps_rollup")
    anonymous = field(rollup, b"Pss_Anon:")
    if anonymous is None:
        return None
    return anonymous << 10, (field(rollup, b"Pss_Shmem:") or 0) << 10, (field(rollup, b"SwapPss:") or 0) << 10


def written_bytes(pid: int) -> int | None:
    """Bytes dirtied for storage by a process and the children that it has reaped."""
    return field(read(f"/proc/{pid}/io"), b"write_bytes:")


def children_io() -> tuple[int, int] | None:
    """For all the children that this process has reaped: bytes dirtied for storage, and bytes passed to write."""
    whole, own = read("/proc/self/io"), read("/proc/thread-self/io")
    if not (COUNTS_WRITES and whole and own):
        return None
    with_children, alone = whole.split(), own.split()
    return int(with_children[11]) - int(alone[11]), int(with_children[3]) - int(alone[3])


def longest_cpu_wait_s(pid: int) -> float | None:
    """The longest time that any thread of the process has waited for a CPU."""
    waits = [read(f"/proc/{pid}/task/{thread}/schedstat") for thread in _threads(pid)]
    return max((int(wait.split()[1]) / 1e9 for wait in waits if wait), default=None)


def host_tasks_and_last_pid() -> tuple[int, int]:
    """Both are 0 where /proc doesn't say."""
    fields = (read("/proc/loadavg") or b"").replace(b"/", b" ").split()
    return (int(fields[4]), int(fields[5])) if len(fields) == 6 else (0, 0)


def tasks_of_user(uid: int) -> int:
    """What RLIMIT_NPROC counts."""
    statuses = (read(f"/proc/{pid}/status") for pid in filter(str.isdigit, os.listdir("/proc")))
    return sum(field(status, b"Threads:") or 1 for status in statuses if field(status, b"Uid:") == uid)


def _threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


class Descendants:
    """Finds all that descends from one process, which is usually this one. Parents come before their children."""

    def __init__(self, born_after: int = 0, root: int | None = None) -> None:
        self._root = root or os.getpid()
        self._known: list[int] = []
        # A pid is handed out a moment before /proc shows it, so each scan also covers the one before it.
        self._scanned_to = (born_after, born_after)

    def find(self, skip: Container[int] = (), thorough: bool = False) -> list[Process]:
        """Leaves out the pids in `skip`, and all below them."""
        by_parent = None if HAS_CHILDREN_FILES else self._scan(thorough)
        found: list[Process] = []
        seen: set[int] = set()
        pending = [(self._root, 1)]
        for pid, threads in pending:
            for child in _children(pid, threads) if by_parent is None else by_parent.get(pid, ()):
                if child.pid not in skip and child.pid not in seen:
                    seen.add(child.pid)
                    found.append(child)
                    pending.append((child.pid, child.threads))
        self._known = [member.pid for member in found]
        return found

    def _scan(self, thorough: bool) -> dict[int, list[Process]]:
        """For kernels that list no children: look at the known members and at every pid handed out since."""
        since, last = self._scanned_to[0], host_tasks_and_last_pid()[1]
        self._scanned_to = (self._scanned_to[1], last)
        if thorough or not since or not last:
            new = list(map(int, filter(str.isdigit, os.listdir("/proc"))))
        elif 0 <= last - since <= _FEW_PIDS:
            new = list(range(since + 1, last + 1))
        else:
            wrapped = last < since
            listed = map(int, filter(str.isdigit, os.listdir("/proc")))
            new = [pid for pid in listed if pid > since or (wrapped and pid <= last)]
        by_parent: dict[int, list[Process]] = {}
        for pid in dict.fromkeys(self._known + new):
            if (candidate := process(pid)) and not candidate.is_thread:
                by_parent.setdefault(candidate.parent, []).append(candidate)
        # A member whose parent died during the scan still names that parent, and has been adopted since.
        listed_pids = {member.pid for members in by_parent.values() for member in members} | {self._root}
        known = set(self._known)
        for parent in known.difference(listed_pids).intersection(by_parent):
            by_parent.setdefault(self._root, []).extend(by_parent.pop(parent))
        return by_parent


def _children(pid: int, threads: int) -> list[Process]:
    children = []
    for thread in _threads(pid) if threads > 1 else (str(pid),):
        for child_pid in (read(f"/proc/{pid}/task/{thread}/children") or b"").split():
            if child := process(int(child_pid)):
                children.append(child)
    return children


def has_files_open(pid: int, count: int) -> bool:
    """Whether it holds every descriptor below `count`. The last one is tried first, which is nearly always enough."""
    try:
        return os.path.lexists(f"/proc/{pid}/fd/{count - 1}") and len(os.listdir(f"/proc/{pid}/fd")) >= count
    except OSError:
        return False
