"""Windows, as far as Linux can stand in for it. Real process trees, handles and paths of Windows are not tested."""

import os
import signal
import sys
import textwrap

import pytest
from support import callers
from support.programs import misbehave, sh, survivors
from support.waiting import until

from governor import SandboxNotAvailable, SandboxPolicy
from governor._client.box_arguments import Arguments
from governor._windows import run_on_windows

# The standard library and the dependencies load first, as Linux's: their Windows halves need Windows.
AS_ON_WINDOWS = """
import argparse, asyncio, concurrent.futures.thread, ctypes, logging, os, select, shutil, signal, socket, subprocess
import sys, tempfile, time, _signal, _socket, psutil, rich.console, rich.progress, rich.table
sys.platform = "win32"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
for modules, names in {
    (os,): "fork register_at_fork posix_spawn posix_spawnp getuid geteuid getgid getegid getgroups getsid setsid "
        "getpgrp getpgid setpgid killpg sysconf uname wait4 waitid openpty pread pwrite fchdir statvfs fstatvfs "
        "environb getenvb sched_getaffinity pidfd_open memfd_create O_PATH O_DIRECTORY O_NONBLOCK O_CLOEXEC "
        "O_NOFOLLOW",
    (select,): "poll epoll POLLIN POLLOUT POLLPRI",
    (signal, _signal): "SIGKILL SIGHUP SIGCHLD SIGPIPE SIGQUIT SIGSTOP SIGCONT SIGTSTP SIGWINCH SIGUSR1 SIGUSR2 "
        "SIGXFSZ SIGALRM pthread_sigmask",
    (socket, _socket): "AF_UNIX SCM_RIGHTS MSG_DONTWAIT MSG_NOSIGNAL MSG_CMSG_CLOEXEC",
    (time,): "clock_gettime_ns",
}.items():
    for module in modules:
        for name in names.split():
            vars(module).pop(name, None)
"""


def on_windows(code):
    return callers.call([sys.executable, "-c", AS_ON_WINDOWS + textwrap.dedent(code)])


def test_every_public_name_and_every_command_that_windows_has_imports():
    done = on_windows("""
        from governor import *
        from governor.cli import main
        print(SANDBOX_STRICT.bind_ro, *(main([command, "--help"]) for command in ("run", "batch", "doctor")))
        print(main(["ps"]))
        with Pool("evals", max_running=1) as pool:
            print(run_sandboxed(["/bin/echo", "hello"], pool=pool).stdout)
        apply_rlimits_in_child(SANDBOX_DEFAULT)()
        import governor._keeper.processes.template
    """)
    assert done.stdout.splitlines()[-3:] == ["() 0 0 0", "1", "b'hello\\n'"], done.stderr
    assert "ps needs Linux or macOS" in done.stderr and "memory_bytes is not enforced on Windows" in done.stderr
    # The control: the disguise does stop what needs POSIX.
    assert done.stderr.splitlines()[-1].startswith("ModuleNotFoundError")


def run(argv, stdin=None, backend=None, **fields):
    return run_on_windows(
        Arguments(argv, SandboxPolicy(**fields), None, None, None, None, backend), stdin, -1, -1, None
    )


@pytest.fixture
def taskkill_log(tmp_path, monkeypatch):
    """Puts a `taskkill` on PATH that notes its arguments, and kills the process and its children."""
    (tmp_path / "taskkill").write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/log\nkill -9 $(pgrep -P "$4") "$4"\n')
    (tmp_path / "taskkill").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return tmp_path / "log"


def test_the_wall_limit_ends_the_tree_through_taskkill(taskkill_log):
    assert run(misbehave("exit 3"), wall_seconds=60).exit_code == 3
    assert not taskkill_log.exists()

    result = run(misbehave("pid children 2 sleep 30"), wall_seconds=1)
    assert (result.outcome, result.exit_code, result.timed_out) == ("wall_time", -signal.SIGKILL, True)
    assert taskkill_log.read_text().split() == ["/F", "/T", "/PID", result.stdout.decode().strip()]
    until(lambda: not survivors(), timeout_s=10)


def test_input_is_fed_output_is_bounded_and_other_limits_are_owned_up_to():
    result = run(sh("cat"), stdin=b"a" * (1 << 20) + b"z", output_bytes=4, memory_bytes=1 << 30, wall_seconds=60)
    assert result.ok and result.stdout == b"aa\n[... 1048573 bytes dropped ...]\naz"
    assert {name for name, how in result.enforced.items() if how != "none"} == {"wall_seconds", "output_bytes"}
    assert result.enforced["memory_bytes"] == "none"


@pytest.mark.parametrize("arguments", [{"backend": "systemd"}, {"require_cgroup": True, "nproc": 8}])
def test_asking_for_a_cgroup_is_refused(arguments):
    with pytest.raises(SandboxNotAvailable, match="Only Linux"):
        run(misbehave(""), **arguments)
