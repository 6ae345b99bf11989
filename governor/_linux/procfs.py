"""What /proc says about one process, and about the host."""

from __future__ import annotations

import os
import time

from governor._linux.files import field, read, write

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_EXITING = 0x4
_FORKED_WITHOUT_EXEC = 0x40
_SIGCHLD_BIT = 1 << 16
IS_THERE = os.path.exists("/proc/self/stat")
# gVisor has /proc/PID/io, but counts no storage bytes in it. It is recognised by its lack of RssAnon, which Linux has
# shown since 4.5.
_IS_FROM_LINUX = b"RssAnon:" in (read("/proc/self/status") or b"")
COUNTS_WRITES = _IS_FROM_LINUX and bool(read("/proc/self/io"))


class Process:
    """One look at one process."""

    parent = group = session = 0
    threads = 1
    is_alive = True
    is_stopped = False  # A signal has stopped it.
    is_asleep_in_exit = False  # It has begun to exit, and is waiting for something other than a disk.
    is_thread = False
    cpu_s = 0.0  # This includes the time of the children that the process has reaped.
    discards_children = False  # A process that ignores SIGCHLD never inherits its dead children's figures.
    fresh_fork = False  # This is true if the process has not called exec since its fork.
    page_faults = 0
    size = (b"", b"")  # These are the virtual and the resident size.

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.live_task = pid  # Memory is read from this task, because a main thread that has exited shows none.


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
        found.live_task = next((int(thread) for thread in threads_of(pid) if int(thread) != pid), pid)
    found.is_stopped = fields[0] == b"T"
    found.is_asleep_in_exit = fields[0] in b"SI" and bool(int(fields[6]) & _EXITING)
    found.is_thread = fields[35] == b"-1"
    found.cpu_s = sum(map(int, fields[11:15])) * _TICK_S
    found.discards_children = bool(int(fields[30]) & _SIGCHLD_BIT)
    found.fresh_fork = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    found.page_faults = int(fields[7])
    found.size = (fields[20], fields[21])
    return found


def is_dying(pid: int) -> bool:
    """Whether a process is exiting or gone.

    An exiting process gives up its memory before it closes its files or its parent is told, so that is the first sign.
    """
    found = process(pid)
    return found.size[0] == b"0" if found else IS_THERE


def name(pid: int) -> bytes:
    return (read(f"/proc/{pid}/comm") or b"").strip()


def pid_inside(pid: int) -> int | None:
    """The number that a process has in its own PID namespace."""
    status = read(f"/proc/{pid}/status") or b""
    numbers = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return int(numbers[-1]) if numbers else None


def set_oom_score(pid: int, score: int) -> None:
    try:
        write(f"/proc/{pid}/oom_score_adj", b"%d" % score)
    except OSError:
        pass  # The process has gone, or we may not change it.


def cpu_clock_ns(pid: int) -> int | None:
    """A process's own CPU time, exactly, in one system call."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)
    except OSError:
        return None


def cpu_clocks_ns(processes: list[Process]) -> list[int | None]:
    return [cpu_clock_ns(one.pid) for one in processes]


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


def io_in(counters: bytes | None) -> tuple[int, int]:
    """Bytes dirtied for storage, and bytes passed to any write call."""
    return field(counters, b"write_bytes:") or 0, field(counters, b"wchar:") or 0


def longest_cpu_wait_s(pid: int) -> float | None:
    """The longest time that any thread of the process has waited for a CPU."""
    waits = [read(f"/proc/{pid}/task/{thread}/schedstat") for thread in threads_of(pid)]
    return max((int(wait.split()[1]) / 1e9 for wait in waits if wait), default=None)


def host_tasks_and_last_pid() -> tuple[int, int]:
    """Return the number of tasks on the host and the last pid handed out. Both are 0 where /proc doesn't say."""
    fields = (read("/proc/loadavg") or b"").replace(b"/", b" ").split()
    return (int(fields[4]), int(fields[5])) if len(fields) == 6 else (0, 0)


def all_pids() -> list[int]:
    return list(map(int, filter(str.isdigit, os.listdir("/proc"))))


def tasks_of_user(uid: int) -> int:
    """Count a user's processes and threads, as RLIMIT_NPROC does."""
    statuses = (read(f"/proc/{pid}/status") for pid in all_pids())
    return sum(field(status, b"Threads:") or 1 for status in statuses if field(status, b"Uid:") == uid)


def threads_of(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def has_files_open(pid: int, count: int) -> bool:
    """Whether a process has every descriptor below `count` open.

    The highest is checked first, which nearly always saves listing them.
    """
    try:
        return os.path.lexists(f"/proc/{pid}/fd/{count - 1}") and len(os.listdir(f"/proc/{pid}/fd")) >= count
    except OSError:
        return False


def has_pending(pid: int, numbers: tuple[int, ...]) -> bool:
    """Whether one of these signals has been sent to it, and would be delivered if it could run."""
    status = read(f"/proc/{pid}/status") or b""
    pending, blocked = (int(status.partition(key)[2][:16] or b"0", 16) for key in (b"\nShdPnd:\t", b"\nSigBlk:\t"))
    return any((pending & ~blocked) >> (number - 1) & 1 for number in numbers)
