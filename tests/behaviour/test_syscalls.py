"""`deny_syscalls`, under both kinds of isolation, and the calls that Landlock leaves to the spawner."""

import os
import subprocess

import pytest
from support.callers import container, script, words
from support.insides import syscall_number
from support.programs import sh
from support.views import WORKSPACE

from governor import Sandbox, run_sandboxed

KINDS = {"bubblewrap": WORKSPACE, "landlock": WORKSPACE.replace(use_bubblewrap=False, use_landlock=True)}
# Each call gets arguments that the kernel rejects, or that do no harm.
PROBES = {
    "keyring": ("keyctl", 9999),
    "bpf": ("bpf", 9999),
    "userfaultfd": ("userfaultfd", 9999),
    "io_uring": ("io_uring_setup", 0),
    "perf": ("perf_event_open", 0),
    "ptrace": ("ptrace", 9999),
    "user_namespaces": ("unshare", 0x10000001),
}
ERRNO = "import ctypes, sys; libc = ctypes.CDLL(None, use_errno=True); libc.syscall({}, {}, 0, 0, 0, 0); "
ERRNO += "print(ctypes.get_errno())"


@pytest.fixture(params=KINDS)
def policy(request):
    return KINDS[request.param]


def python(code, policy, **options):
    return run_sandboxed(["/usr/bin/python3", "-Sc", code], policy, backend="portable", **options)


@pytest.mark.parametrize("group", PROBES)
def test_a_group_fails_just_when_it_is_denied(policy, group):
    name, argument = PROBES[group]
    code = ERRNO.format(syscall_number(name), argument)
    on_host = subprocess.check_output(["/usr/bin/python3", "-Sc", code])
    denied = python(code, policy.replace(deny_syscalls=[group]))
    assert denied.stdout == (b"1\n" if group in ("ptrace", "user_namespaces") else b"38\n")
    assert denied.enforced["deny_syscalls"] == "seccomp"
    assert python(code, policy).stdout == denied.stdout or group not in policy.deny_syscalls
    if group != "io_uring" or policy.use_bubblewrap:  # Landlock always refuses that one.
        others = python(code, policy.replace(deny_syscalls=[other for other in PROBES if other != group]))
        assert (others.stdout == denied.stdout) == (on_host == denied.stdout)


def test_typing_into_a_terminal_always_fails(policy):
    code = "import fcntl, os, termios; os.setsid() if os.getsid(0) != os.getpid() else 0; "
    code += "fcntl.ioctl(os.open(os.ttyname(os.openpty()[1]), os.O_RDWR), termios.TIOCSTI, b'x')"
    assert b"[Errno 1]" in python(code, policy.replace(deny_syscalls=[])).stderr
    assert b"[Errno 1]" not in subprocess.run(["/usr/bin/python3", "-Sc", code], capture_output=True).stderr


@pytest.mark.slow_in_guest
def test_commands_start_without_clone3_when_user_namespaces_are_denied(backend, policy):
    with Sandbox(policy.replace(deny_syscalls=["user_namespaces"]), backend=backend) as box:
        assert box.run("echo a | cat").stdout == b"a\n" and not box.run("unshare -U true").ok


def test_debuggers_work_by_default(policy):
    result = run_sandboxed(sh("strace -e exit_group true && gdb -q -batch -ex run true"), policy, backend="portable")
    assert b"exit_group(0)" in result.stderr and b"exited normally" in result.stdout


@pytest.mark.ordinary_user
def test_a_nested_bwrap_works_by_default():
    nested = ["bwrap", "--unshare-all", "--ro-bind", "/usr", "/usr", "--proc", "/proc"]
    nested += ["--symlink", "usr/lib", "/lib", "--symlink", "usr/lib64", "/lib64", "/usr/bin/true"]
    assert run_sandboxed(nested, WORKSPACE, backend="portable").ok
    assert not run_sandboxed(nested, WORKSPACE.replace(deny_syscalls=["user_namespaces"]), backend="portable").ok


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="The program is written for x86.")
def test_a_32_bit_program_runs_under_bubblewrap_with_the_same_denials(on_disk):
    """It exits with the error of keyctl(9999)."""
    source = "_start: mov $288, %eax; mov $9999, %ebx; int $0x80; neg %eax; mov %eax, %ebx; mov $1, %eax; int $0x80\n"
    build = ["gcc", "-m32", "-nostdlib", "-static", "-x", "assembler", "-o", on_disk / "old", "-"]
    subprocess.run(build, input=f".globl _start\n{source}", text=True, check=True)
    on_host, policy = subprocess.call([on_disk / "old"]), WORKSPACE.with_binds(ro=[on_disk])
    assert run_sandboxed([on_disk / "old"], policy, backend="portable").exit_code == 38
    assert run_sandboxed([on_disk / "old"], policy.replace(deny_syscalls=[]), backend="portable").exit_code == on_host


@pytest.mark.parametrize("kind", KINDS)
def test_a_command_in_its_callers_process_group_cannot_signal_that_group(kind):
    caller = script(f"""
        from governor import SANDBOX_STRICT
        os.setsid()
        policy = SANDBOX_STRICT.replace(new_session=False, use_bubblewrap={kind == "bubblewrap"}, use_landlock=True)
        print(run_sandboxed(["sh", "-c", "kill -9 0"], policy).exit_code)
    """)
    assert words([*container("--unshare-pid", "--proc", "/proc"), *caller], "portable") == ["1"]


@pytest.mark.also_in_guest
@pytest.mark.parametrize("change", ["chmod 666 {}", "touch -d 2001-01-01 {}", "chmod -R 666 {}", "chgrp $(id -g) {}"])
def test_under_landlock_only_writable_files_can_have_their_metadata_changed(on_disk, change):
    for name in ("work", "ro", "outside"):
        (on_disk / name).mkdir()
        (on_disk / name / "file").touch(0o600)
    (on_disk / "work/link").symlink_to(on_disk / "outside/file")
    policy = KINDS["landlock"].with_binds(rw=[on_disk / "work"], ro=[on_disk / "ro"])
    before = [(on_disk / name / "file").stat().st_ctime_ns for name in ("ro", "outside")]
    with Sandbox(policy, backend="portable") as box:
        for path in ("../outside/file", on_disk / "outside/file", "link", "../ro/file"):
            assert b"Permission denied" in box.run(change.format(path)).stderr
        assert box.run(change.format("file") + " && touch /dev/null && cp -a ../ro/file copy").ok
    assert [(on_disk / name / "file").stat().st_ctime_ns for name in ("ro", "outside")] == before
