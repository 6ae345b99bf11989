"""The numbers of the system calls that Governor's filters look at, or that it makes itself, for each architecture."""

from __future__ import annotations

from typing import NamedTuple


class Architecture(NamedTuple):
    audit: int  # How seccomp names it.
    numbers: dict[str, int]


def _table(audit: int, text: str) -> Architecture:
    words = (text + _SHARED).split()
    return Architecture(audit, dict(zip(words[::2], map(int, words[1::2]), strict=True)))


# Calls that were added since Linux 5.1 have one number everywhere.
_SHARED = """
    pidfd_send_signal 424 io_uring_setup 425 io_uring_enter 426 io_uring_register 427 clone3 435 openat2 437
    pidfd_getfd 438 move_mount 429 fchmodat2 452 setxattrat 463 removexattrat 466
"""
_X86_64 = """
    open 2 ioctl 16 socket 41 clone 56 kill 62 fcntl 72 truncate 76 chmod 90 fchmod 91 chown 92 fchown 93 lchown 94
    ptrace 101 rt_sigqueueinfo 129 utime 132 setxattr 188 lsetxattr 189 fsetxattr 190 removexattr 197 lremovexattr 198
    fremovexattr 199 tkill 200 tgkill 234 utimes 235 add_key 248 request_key 249 keyctl 250 openat 257 fchownat 260
    futimesat 261 fchmodat 268 unshare 272 utimensat 280 rt_tgsigqueueinfo 297 perf_event_open 298 prlimit64 302
    process_vm_readv 310 process_vm_writev 311 seccomp 317 bpf 321 userfaultfd 323
    setuid 105 setgid 106 setreuid 113 setregid 114 setgroups 116 setresuid 117 setresgid 119 setfsuid 122 setfsgid 123
    capset 126 mknod 133 mknodat 259 rename 82 link 86 fstatfs 138 renameat 264 renameat2 316 statx 332
"""
_ARM64 = """
    setxattr 5 lsetxattr 6 fsetxattr 7 removexattr 14 lremovexattr 15 fremovexattr 16 fcntl 25 ioctl 29 truncate 45
    fchmod 52 fchmodat 53 fchownat 54 fchown 55 openat 56 utimensat 88 unshare 97 ptrace 117 kill 129 tkill 130
    tgkill 131 rt_sigqueueinfo 138 socket 198 add_key 217 request_key 218 keyctl 219 clone 220 rt_tgsigqueueinfo 240
    perf_event_open 241 prlimit64 261 process_vm_readv 270 process_vm_writev 271 seccomp 277 bpf 280 userfaultfd 282
    mknodat 33 capset 91 setregid 143 setgid 144 setreuid 145 setuid 146 setresuid 147 setresgid 149 setfsuid 151
    setfsgid 152 setgroups 159 linkat 37 renameat 38 fstatfs 44 renameat2 276 statx 291
"""
# Only `deny_syscalls` and the filter for renames apply to 32-bit programs, since Landlock refuses them altogether.
_X86 = """
    ptrace 26 kill 37 ioctl 54 clone 120 add_key 286 request_key 287 keyctl 288 unshare 310 perf_event_open 336
    process_vm_readv 347 process_vm_writev 348 bpf 357 userfaultfd 374 link 9 rename 38 renameat 302 renameat2 353
"""
_ARM = """
    ptrace 26 kill 37 ioctl 54 clone 120 add_key 309 request_key 310 keyctl 311 unshare 337 perf_event_open 364
    process_vm_readv 376 process_vm_writev 377 bpf 386 userfaultfd 388 link 9 rename 38 renameat 329 renameat2 382
"""

# By `uname -m`: the machine's own architecture, and that of its 32-bit programs.
MACHINES = {
    "x86_64": (_table(0xC000003E, _X86_64), _table(0x40000003, _X86)),
    "aarch64": (_table(0xC00000B7, _ARM64), _table(0x40000028, _ARM)),
}
