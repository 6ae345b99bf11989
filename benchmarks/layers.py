"""Copy-on-write folders and snapshots, on a checkout of 100,000 files and 1 GiB, and on one of a tenth of that.

BENCH_FILES=10000 measures only the tenth.
"""

import contextlib
import glob
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from unittest import mock

import psutil
from harness import MIB, Row, alternate, host, ratio_row, workers

from governor import SANDBOX_WORKSPACE, Sandbox, undo

ROUNDS = 15
COPYING_ROUNDS = 3  # For what copies or compares the whole checkout.
FILE_COUNTS = [int(count) for count in os.environ.get("BENCH_FILES", "100000 10000").split()]
STOCK = SANDBOX_WORKSPACE.replace(use_landlock=False)
GIT = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.org", "-c", "core.compression=0"]
EDIT_EVERY_FILE = 'for file in */*/*; do echo "$file" >>"$file"; done'


def make_checkout(folder, files):
    """The files repeat a thousand texts, which keeps the repository quick to make."""
    contents = [os.urandom(5_300).hex("\n", 32).encode() + b"\n" for _ in range(1000)]
    for number in range(files):
        parent = f"{folder}/{number // 1000}/{number // 20}"
        os.makedirs(parent, exist_ok=True)
        with open(f"{parent}/{number}", "wb") as file:
            file.write(contents[number % 1000])
    time.sleep(1)  # git reads a file again at every status while it is as new as the index.
    for words in (["init", "-q"], ["add", "-A"], ["-c", "gc.auto=0", "commit", "-qm", "all"]):
        subprocess.run([*GIT, *words], cwd=folder, check=True)
    os.sync()


def policy_on(folder):
    return STOCK.with_binds(cow=[folder])


def timed(call, *arguments):
    began = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - began


def timed_on_host(folder, *argv):
    return timed(lambda: subprocess.run(argv, cwd=folder, stdout=subprocess.DEVNULL, check=True))


def timed_in(box, line):
    return timed(lambda: box.run(line).check_returncode())


def timed_copy(folder):
    """Like every step that writes much, it starts with nothing waiting to be written."""
    os.sync()
    copy_s = timed_on_host(folder, "cp", "-a", ".", f"{folder}-copy")
    shutil.rmtree(f"{folder}-copy")
    os.sync()
    return copy_s


@contextlib.contextmanager
def opened(policy):
    """Gives the sandbox, and how long it took to open."""
    began = time.perf_counter()
    with Sandbox(policy, keep_changes=False) as box:
        yield box, time.perf_counter() - began


def measure():
    if host.IN_GUEST:
        return
    for files in FILE_COUNTS:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as top, _new_store(top):
            folder = f"{top}/checkout"
            label = f"{files // 1000}k files"
            make_checkout(folder, files)
            _first_opening(folder, label)
            _later_opening(folder, label)
            _after_one_edit(folder, label)
            _beside_the_release(folder, label)
            _every_file_changed(folder, label)
            if files == min(FILE_COUNTS):
                _safe_copies(folder, label)
                _after_much(policy_on(folder))
                _idle_forks(policy_on(folder))
                _build(top)
                _memory_of_a_diff(f"{top}/project", max(FILE_COUNTS) * 2048 // 100_000)


@contextlib.contextmanager
def _new_store(parent):
    with tempfile.TemporaryDirectory(dir=parent) as store, mock.patch.dict(os.environ, GOVERNOR_STORE_DIR=store):
        yield


def _first_opening(folder, label):
    ours, copies = [], []
    for _ in range(COPYING_ROUNDS):
        copies.append(timed_copy(folder))
        with _new_store(os.path.dirname(folder)), opened(policy_on(folder)) as (box, opening_s):
            ours.append(opening_s + timed_in(box, "git status"))
    ratio_row(f"{label}: first opening and git status / cp -a", ours, copies, at_most=2).report()


def _later_opening(folder, label):
    Sandbox(policy_on(folder)).close()
    added, inside, outside = [], [], []
    for _ in range(ROUNDS):
        with open(f"{folder}/0/0/1", "a") as file:
            file.write("more\n")
        outside.append(timed_on_host(folder, "git", "status"))
        with opened(STOCK) as (_, stock_s):
            pass
        with opened(policy_on(folder)) as (box, opening_s):
            inside.append(timed_in(box, "git status"))
        added.append(opening_s - stock_s)
    ratio_row(f"{label}: what a later opening adds / git status", added, outside, at_most=3).report()
    ratio_row(f"{label}: its first git status / on the host", inside, outside, at_most=2).report()


def _after_one_edit(folder, label):
    times = {"changes()": [], "snapshot()": []}
    commands = []
    for _ in range(ROUNDS):
        with opened(policy_on(folder)) as (box, _):
            commands.append(timed_in(box, "echo more >>0/0/0"))
            times["changes()"].append(timed(box.changes))
            times["snapshot()"].append(timed(box.snapshot))
    for name, ours in times.items():
        ratio_row(f"{label}: {name} after an edit / the edit", ours, commands).report()


def _beside_the_release(folder, label):
    release = os.environ.get("BENCH_RELEASE")
    if not release:
        print("There is no release to compare with, since this copy has no git history.")
        return
    for name in ("fork", "restore", "command"):
        both = {"ours": (f"cow-{name}", "portable"), "released": (f"cow-{name}", "portable", release)}
        with mock.patch.dict(os.environ, BENCH_CHECKOUT=folder), workers(both) as contenders:
            times = alternate(contenders, ROUNDS, block_s=0.2)
        ratio_row(f"{label}: a {name} / the release's", times["ours"], times["released"], at_most=1.1).report()


def _every_file_changed(folder, label):
    """git gets the same edits in a plain copy. Each apply is undone, so that the next has all to write again."""
    plain = f"{folder}-plain"
    subprocess.run(["cp", "-a", folder, plain], check=True)
    subprocess.run(["bash", "-c", f"git status >/dev/null; {EDIT_EVERY_FILE}"], cwd=plain, check=True)
    with opened(policy_on(folder)) as (box, _):
        box.run(EDIT_EVERY_FILE).check_returncode()
        snapshot = box.snapshot()
    gits, diffs, copies, applies = [], [], [], []
    for _ in range(COPYING_ROUNDS):
        gits.append(timed_on_host(plain, "git", "diff"))
        diffs.append(timed(snapshot.diff))
        copies.append(timed_copy(folder))
        applies.append(timed(snapshot.apply))
        undo(folder)
    ratio_row(f"{label}, all changed: diff / git diff", diffs, gits, at_most=1.5).report()
    ratio_row(f"{label}, all changed: apply / cp -a", applies, copies, at_most=2).report()


def _safe_copies(folder, label):
    """What the disk itself asks for safety. A base is synced, and an apply renames a draft over each file."""
    old = f"{folder}-old"
    new = f"{folder}-new"
    names = glob.glob("*/*/*", root_dir=folder)
    copies, synced, renamed = [], [], []
    for _ in range(COPYING_ROUNDS):
        os.sync()
        copies.append(timed_on_host(folder, "cp", "-a", ".", old))
        synced.append(copies[-1] + timed(os.sync))
        copy_s = timed_on_host(folder, "cp", "-a", ".", new)
        renamed.append(copy_s + timed(lambda: [os.rename(f"{new}/{name}", f"{old}/{name}") for name in names]))
        shutil.rmtree(old)
        shutil.rmtree(new)
    ratio_row(f"{label}: cp -a and a sync / cp -a", synced, copies).report()
    ratio_row(f"{label}: cp -a and a rename over each file / cp -a", renamed, copies).report()


def _memory_of_a_diff(folder, size_mib):
    """It counts the command, its git and the sandbox's helpers. Idle is their peak during the diff of one line."""

    def peak_bytes(box):
        peak = 0
        with subprocess.Popen([sys.executable, "-m", "governor", "diff", box.id], stdout=subprocess.DEVNULL) as command:
            while command.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    processes = psutil.Process().children(recursive=True)
                    peak = max(peak, sum(process.memory_full_info().pss for process in processes))
                time.sleep(0.005)
        assert command.returncode == 0
        return peak

    with opened(policy_on(folder)) as (box, _):
        box.run("echo line >large").check_returncode()
        idle_bytes = peak_bytes(box)
        box.run(f"head -c {size_mib}M /dev/urandom >large").check_returncode()
        added_bytes = peak_bytes(box) - idle_bytes
    Row(f"memory over idle in the diff of a {size_mib:,} MiB file", added_bytes / MIB, "MiB", at_most=64).report()


def _after_much(policy):
    def edit_and_snapshot(box):
        box.run("echo more >>0/0/0")
        return timed(box.snapshot)

    with Sandbox(policy, keep_changes=False) as fresh, Sandbox(policy, keep_changes=False) as used:
        used.run("for n in $(seq 1000); do head -c 1M /dev/zero >new-$n; done")
        used.snapshot()
        times = [(edit_and_snapshot(used), edit_and_snapshot(fresh)) for _ in range(ROUNDS)]
        ratio_row("snapshot() with 1 GiB written earlier / with none", *zip(*times, strict=True), at_most=1.5).report()
        for _ in range(200):
            edit_and_snapshot(used)
        fresh.discard()
        times = [
            [timed(lambda box=box: [box.run("cat 0/*/*0 >/dev/null") for _ in range(10)]) for box in (used, fresh)]
            for _ in range(ROUNDS)
        ]
        ratio_row("ten commands after 200 snapshots / after none", *zip(*times, strict=True), at_most=1.2).report()


def _idle_forks(policy):
    def used_bytes():
        folders = [os.environ["GOVERNOR_STATE_DIR"], os.environ["GOVERNOR_STORE_DIR"]]
        folders += [f"/var/tmp/governor-sandbox-{fork.id}" for fork in forks]
        return int(subprocess.check_output(["du", "-scB1", *folders]).split()[-2])

    with Sandbox(policy, keep_changes=False) as box, contextlib.ExitStack() as stack:
        forks = []
        before = used_bytes()
        forks += [stack.enter_context(box.fork()) for _ in range(100)]
        Row("disk taken by each of 100 idle forks", (used_bytes() - before) / 100 / MIB, "MiB", at_most=1).report()


def _build(top):
    for name in ("asyncio", "email", "xml"):
        shutil.copytree(
            f"{sysconfig.get_path('stdlib')}/{name}", f"{top}/project/lib/{name}", ignore=lambda *_: ["__pycache__"]
        )
    line = "python3 -m compileall -qf lib && python3 -m tabnanny lib/email"
    with Sandbox(STOCK.with_binds(cow=[f"{top}/project"]), keep_changes=False) as cow:
        shutil.copytree(f"{top}/project", f"{top}/direct")
        with Sandbox(STOCK.with_binds(rw=[f"{top}/direct"])) as direct:
            times = [
                [timed(lambda box=box: box.run(line).check_returncode()) for box in (cow, direct)] for _ in range(7)
            ]
    ratio_row("a build and a check / in bind_rw", *zip(*times, strict=True), at_most=1.15).report()
