"""A sandbox on an image, beside a stock one, beside Podman where that is installed, and among a crowd of others."""

import contextlib
import os
import resource
import shutil
import subprocess
import tempfile

import psutil
from harness import BACKENDS, HERE, MIB, Row, alternate, ratio_row, scaled
from layers import STOCK, timed

from governor import Sandbox
from governor._images import catalog
from governor._images.pulling import obtain
from governor._store.disk import remove_folder
from governor._store.store import Store

DEBIAN = os.environ.get("BENCH_IMAGE") or str(HERE.parent / "build/images/debian.tar")
ON_IMAGE = STOCK.replace(image="bench:1")
CROWD = scaled(1000, 30)
ROOM_FOR_EACH_BYTES = 16 * MIB


def each(call):
    return lambda count: timed(lambda: [call() for _ in range(count)]) / count


def podman(*words):
    return subprocess.run(["podman", *words], check=True, capture_output=True, text=True).stdout.strip()


def measure():
    if not os.path.exists(DEBIAN):
        return
    with contextlib.ExitStack() as stack:
        stack.callback(remove_folder, top := tempfile.mkdtemp(dir="/var/tmp"))
        stack.callback(os.environ.pop, "GOVERNOR_STORE_DIR")
        os.environ["GOVERNOR_STORE_DIR"] = f"{top}/store"
        _imports(top)
        obtain(DEBIAN, "bench:1")
        _among_a_crowd()
        boxes = {policy: stack.enter_context(Sandbox(policy, backend=BACKENDS[-1])) for policy in (STOCK, ON_IMAGE)}
        _second_sandbox(top)
        opening = {policy: each(lambda policy=policy: _open_and_run(policy)) for policy in boxes}
        commands = {policy: each(lambda box=box: box.run(["true"]).check_returncode()) for policy, box in boxes.items()}
        if shutil.which("podman"):
            podman("import", DEBIAN, "bench:1")
            run = ["run", "--rm", "--network=none", "--memory=4g", "--pids-limit=1024"]
            stack.callback(podman, "rm", "-ft0", container := podman(*run, "-d", "bench:1", "sleep", "infinity"))
            opening["podman run"] = each(lambda: podman(*run, "bench:1", "true"))
            commands["podman exec"] = each(lambda: podman("exec", container, "true"))
        for figure, contenders, targets in (("opening", opening, (2, 0.2)), ("a command", commands, (1.1, 0.1))):
            times = alternate(contenders, scaled(15, 4), scaled(0.25, 1.5))
            ours = times.pop(ON_IMAGE)
            for (peer, theirs), target in zip(times.items(), targets, strict=False):
                name = "a stock sandbox" if peer is STOCK else peer
                ratio_row(f"{figure} on an image / {name}", ours, theirs, at_most=target).report()


def _open_and_run(policy):
    with Sandbox(policy, backend=BACKENDS[-1]) as box:
        box.run(["true"]).check_returncode()


def _among_a_crowd():
    """A crowd can't take turns with its absence. So the figures with none open are taken before it and after it."""
    if psutil.virtual_memory().available < CROWD * ROOM_FOR_EACH_BYTES:
        print(f"This host has too little free memory for {CROWD:,} sandboxes.")
        return
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    before = _opening_and_command()
    with contextlib.ExitStack() as crowd:
        for _ in range(CROWD):
            crowd.enter_context(Sandbox(ON_IMAGE, backend=BACKENDS[-1]))
        among = _opening_and_command()
    after = _opening_and_command()
    for name, times in among.items():
        alone = [(first + last) / 2 for first, last in zip(before[name], after[name], strict=True)]
        figure = f"{name} with {CROWD:,} open on one image, {BACKENDS[-1]} / with none"
        ratio_row(figure, times, alone, at_most=1.5).report()


def _opening_and_command():
    """An opening is timed with its closing, so that the number of open sandboxes stays as it is."""
    with Sandbox(ON_IMAGE, backend=BACKENDS[-1]) as box:
        contenders = {
            "an opening": each(lambda: Sandbox(ON_IMAGE, backend=BACKENDS[-1]).close()),
            "a command": each(lambda: box.run(["true"]).check_returncode()),
        }
        return alternate(contenders, scaled(15, 4), scaled(0.25, 1.5))


def _imports(top):
    """Governor puts a layer on the disk before it counts as stored, so tar's files are synced too."""
    ours, plain, synced = [], [], []
    for _ in range(scaled(5, 2)):
        os.mkdir(root := f"{top}/root")
        os.sync()
        plain.append(timed(lambda root=root: subprocess.run(["tar", "-xf", DEBIAN, "--exclude=./dev/*", "-C", root])))
        synced.append(plain[-1] + timed(os.sync))
        ours.append(timed(lambda: obtain(DEBIAN, "bench:1")))
        catalog.remove(Store(f"{top}/store"), "bench:1")
        remove_folder(root)
    ratio_row("importing Debian's root / tar -x", ours, plain).report()
    ratio_row("importing Debian's root / tar -x and sync", ours, synced, at_most=1.1).report()


def _second_sandbox(top):
    def used_bytes():
        return int(subprocess.run(["du", "-sB1", top], capture_output=True).stdout.split()[0])

    before = used_bytes()
    with Sandbox(ON_IMAGE, backend=BACKENDS[-1]):
        Row("disk taken by a second sandbox on an image", (used_bytes() - before) / MIB, "MiB", at_most=1).report()
