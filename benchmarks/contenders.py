"""One way to start a program, timed in blocks: it reads a count from stdin, and prints the mean seconds."""

import atexit
import logging
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time

import governor
from governor import SANDBOX_DEFAULT, SANDBOX_STRICT

MANAGER = "--system" if os.geteuid() == 0 else "--user"
LIMITS = ["-p", "MemoryMax=2G", "-p", "MemorySwapMax=0", "-p", "TasksMax=64", "-p", "CPUQuota=200%"]
STREAM_BYTES = int(os.environ.get("BENCH_STREAM_BYTES", 10**9))
FLOOD = ["dd", "if=/dev/zero", "bs=64K", "iflag=count_bytes", f"count={STREAM_BYTES}", "status=none"]
ALLOWING = governor.SANDBOX_WORKSPACE.replace(allow_hosts=["bench.test"], cpu_cores=None)
kept = []


def command(argv, **options):
    return lambda: subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=True, **options)


def governed(backend, policy=SANDBOX_DEFAULT, argv=("true",)):
    def turn():
        result = governor.run_sandboxed(argv, policy, backend=backend)
        assert result.ok, result

    return turn


def from_a_large_caller(turn):
    kept.append(b"x" * 2**30)
    for _ in range(64):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    return turn


def set_rlimits():
    os.setsid()
    for which, value in ((resource.RLIMIT_CPU, 300), (resource.RLIMIT_AS, 2 << 30), (resource.RLIMIT_NOFILE, 1024)):
        resource.setrlimit(which, (value, value))


def bare_bwrap():
    """The strict profile's arguments, less the files in /etc that a governed run writes where this binds them."""
    argv = governor.wrap_with_bubblewrap(["true"], SANDBOX_STRICT)
    for at in reversed([at for at, word in enumerate(argv) if word == "--ro-bind"]):
        if os.path.isfile(argv[at + 1]) and argv[at + 2] != "/etc/resolv.conf":
            del argv[at : at + 3]
    return command(argv)


def small_request(backend):
    """One request on a new connection, by a client that stays alive. A lookup of the name is part of it."""
    code = """import sys, urllib.request
for _ in sys.stdin:
    print(urllib.request.urlopen("http://bench.test/0").read().decode(), flush=True)"""
    kept.append(box := governor.Sandbox(ALLOWING, backend=backend))
    client = box.start(["python3", "-S", "-c", code], stdin=subprocess.PIPE)

    def turn():
        client.stdin.write(b"\n")
        client.stdin.flush()
        assert client.stdout.readline() == b"hello\n"

    return turn


def on_a_checkout(backend):
    kept.append(checkout := tempfile.TemporaryDirectory())
    subprocess.run(["git", "init", "-q", checkout.name], check=True)
    return governed(backend, governor.SANDBOX_WORKSPACE.with_binds(rw=[checkout.name]))


def runexec():
    from benchexec.runexecutor import RunExecutor

    executor, log = RunExecutor(use_namespaces=False), tempfile.NamedTemporaryFile()  # noqa: SIM115

    def turn():
        result = executor.execute_run(["true"], log.name, memlimit=2 << 30, hardtimelimit=300, walltimelimit=900)
        assert result["exitcode"].value == 0, result

    return turn


def sandlock():
    """The strict profile's view, memory and tasks. It closes the network unless told otherwise."""
    from sandlock import Sandbox

    readable = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev") if os.path.exists(path)]
    kept.append(folder := tempfile.TemporaryDirectory(dir="/var/tmp"))

    def turn():
        sandbox = Sandbox(fs_readable=readable, fs_writable=[folder.name], max_memory="512M", max_processes=16)
        result = sandbox.run(["true"], timeout=300)
        assert result.success, result

    return turn


def sandbox_command(backend):
    kept.append(box := governor.Sandbox(backend=backend))
    return lambda: box.run(["true"]).check_returncode()


def build_on_overlay(backend):
    """Python renames each file that it compiles into place, and git its index and its refs."""
    kept.append(top := tempfile.TemporaryDirectory(dir="/var/tmp"))
    os.environ["GOVERNOR_STORE_DIR"] = f"{top.name}/store"
    for package in ("asyncio", "email", "encodings", "json", "xml"):
        source = f"{sysconfig.get_path('stdlib')}/{package}"
        shutil.copytree(source, f"{top.name}/work/{package}", ignore=shutil.ignore_patterns("__pycache__"))
    policy = governor.SANDBOX_WORKSPACE.with_binds(cow=[f"{top.name}/work"])
    commit = "git -c user.name=bench -c user.email=bench@example.org commit -qm all"
    return in_a_fresh_sandbox(backend, policy, f"python3 -m compileall -q . && git init -q && git add -A && {commit}")


def install_in_image(backend):
    """dpkg renames each file and each folder that it unpacks."""
    kept.append(top := tempfile.TemporaryDirectory(dir="/var/tmp"))
    os.environ["GOVERNOR_STORE_DIR"] = f"{top.name}/store"
    images = os.environ["BENCH_IMAGES"]
    policy = governor.SANDBOX_WORKSPACE.with_binds(ro=[f"{images}/apt"])
    policy = policy.replace(image=f"{images}/debian.tar", bind_at={f"{images}/apt": "/packages"})
    sources = "echo 'deb [trusted=yes] file:/packages ./' >/etc/apt/sources.list && apt-get update -qq"
    install = "DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends python3-pip"
    return in_a_fresh_sandbox(backend, policy, f"{sources} && {install}")


def in_a_fresh_sandbox(backend, policy, line):
    def turn():
        with governor.Sandbox(policy, backend=backend) as box:
            box.run(line).check_returncode()
            if policy.bind_cow:
                box.discard()

    return turn


def with_an_edit(backend, action):
    """In a sandbox on the folder BENCH_CHECKOUT. Its store is its own, since the release can't read a later one."""
    folder = os.environ["BENCH_CHECKOUT"]
    os.environ["GOVERNOR_STORE_DIR"] = tempfile.mkdtemp(dir=os.path.dirname(folder))
    policy = governor.SANDBOX_WORKSPACE.replace(use_landlock=False).with_binds(cow=[folder])
    box = governor.Sandbox(policy, backend=backend, keep_changes=False)
    atexit.register(box.close)
    box.run("echo more >>0/0/0").check_returncode()
    snapshot = box.snapshot()
    return lambda: action(box, snapshot)


def swerex():
    """Its local runtime's lasting bash session, with no isolation and no server in between."""
    import asyncio

    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
    from swerex.runtime.local import LocalRuntime

    loop, runtime = asyncio.new_event_loop(), LocalRuntime()
    loop.run_until_complete(runtime.create_session(CreateBashSessionRequest()))
    return lambda: loop.run_until_complete(runtime.run_in_session(BashAction(command="/bin/true")))


def plain_pipe():
    with subprocess.Popen(FLOOD, stdout=subprocess.PIPE, bufsize=0) as process:
        while process.stdout.read(65536):
            pass


def cold_command(backend):
    return command([os.environ["BENCH_GOVERNOR"], "run", "--backend", backend, "--", "true"])


def cold_exec(backend):
    kept.append(box := governor.Sandbox(backend=backend))
    return command([os.environ["BENCH_GOVERNOR"], "exec", box.id, "--", "true"])


CONTENDERS = {
    "subprocess": lambda _: command(["true"]),
    "preexec": lambda _: command(["true"], preexec_fn=set_rlimits),
    "preexec-large": lambda _: from_a_large_caller(command(["true"], preexec_fn=set_rlimits)),
    "scope": lambda _: command(["systemd-run", MANAGER, "--quiet", "--scope", "--collect", *LIMITS, "true"]),
    "service": lambda _: command(["systemd-run", MANAGER, "--quiet", "--wait", "--pipe", "--collect", *LIMITS, "true"]),
    "firejail": lambda _: command(["firejail", "--quiet", "--noprofile", "--rlimit-as=2147483648", "true"]),
    "bwrap": lambda _: bare_bwrap(),
    "runexec": lambda _: runexec(),
    "governor": governed,
    "governor-large": lambda backend: from_a_large_caller(governed(backend)),
    "governor-strict": lambda backend: governed(backend, SANDBOX_STRICT),
    "governor-landlock": lambda backend: governed(
        backend, SANDBOX_STRICT.replace(use_bubblewrap=False, use_landlock=True)
    ),
    "sandlock": lambda _: sandlock(),
    "governor-workspace": on_a_checkout,
    "sandbox-command": sandbox_command,
    "sandbox-open": lambda backend: lambda: governor.Sandbox(backend=backend).close(),
    "sandbox-open-allowing": lambda backend: lambda: governor.Sandbox(ALLOWING, backend=backend).close(),
    "small-request": small_request,
    "build-on-overlay": build_on_overlay,
    "install-in-image": install_in_image,
    "cow-fork": lambda backend: with_an_edit(backend, lambda box, _: box.fork().close()),
    "cow-restore": lambda backend: with_an_edit(backend, lambda box, snapshot: box.restore(snapshot)),
    "cow-command": lambda backend: with_an_edit(backend, lambda box, _: box.run(["true"]).check_returncode()),
    "swerex": lambda _: swerex(),
    "python": lambda _: command([sys.executable, "-c", "pass"]),
    "governor-cold": cold_command,
    "governor-exec": cold_exec,
    "pipe": lambda _: plain_pipe,
    "governor-pipe": lambda backend: governed(backend, argv=FLOOD),
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    take_turn = CONTENDERS[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        began = time.perf_counter()
        for _ in range(int(line)):
            take_turn()
        print((time.perf_counter() - began) / int(line), flush=True)
