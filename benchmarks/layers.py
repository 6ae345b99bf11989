"""Copy-on-write folders and snapshots, on a checkout of 100,000 files and 1 GiB, and on one of a tenth of that."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time

from harness import MIB, Row, host, ratio_row

from governor import SANDBOX_WORKSPACE, Sandbox

ROUNDS = 15
STOCK = SANDBOX_WORKSPACE.replace(use_landlock=False)
GIT = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.org", "-c", "core.compression=0"]


def make_checkout(folder, files):
    """The files repeat a thousand contents, which keeps the repository quick to make."""
    contents = [os.urandom(10_737) for _ in range(1000)]
    for number in range(files):
        os.makedirs(parent := f"{folder}/{number // 1000}/{number // 20}", exist_ok=True)
        with open(f"{parent}/{number}", "wb") as file:
            file.write(contents[number % 1000])
    for words in (["init", "-q"], ["add", "-A"], ["-c", "gc.auto=0", "commit", "-qm", "all"]):
        subprocess.run([*GIT, *words], cwd=folder, check=True)
    return STOCK.with_binds(cow=[folder])


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def operations(policy):
    """One round's times. Opening and forking include closing."""
    times = {"opening with bind_cow": timed(lambda: Sandbox(policy).close())}
    with Sandbox(policy, keep_changes=False) as box:
        clean = box.snapshot()
        time.sleep(0.4)  # The listing of the folder goes on in the background.
        times["a fork"] = timed(lambda: box.fork().close())
        box.run("echo more >>0/0/0")
        times["changes() after an edit"] = timed(box.changes)
        times["snapshot() after an edit"] = timed(box.snapshot)
        times["a restore"] = timed(lambda: box.restore(clean))
    return times


def measure():
    if host.IN_GUEST:
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        large, small = make_checkout(f"{top}/large", 100_000), make_checkout(f"{top}/small", 10_000)
        os.sync()
        rounds = [(timed(lambda: Sandbox(STOCK).close()), operations(large), operations(small)) for _ in range(ROUNDS)]
        stock, on_large, on_small = zip(*rounds[1:], strict=True)
        for name in on_large[0]:
            ours, tenth = ([times[name] for times in each] for each in (on_large, on_small))
            if "edit" not in name:
                ratio_row(f"{name} / opening and closing a stock sandbox", ours, stock, at_most=2).report()
            ratio_row(f"{name} / on a tenth of the files", ours, tenth, at_most=1.2).report()
        peers = {
            "cp -a": ["cp", "-a", ".", f"{top}/copy"],
            "git worktree add": [*GIT, "worktree", "add", "-q", f"{top}/w"],
        }
        for name, argv in peers.items():
            peers_s = timed(lambda argv=argv: subprocess.run(argv, cwd=f"{top}/large", check=True))
            ratio_row(f"{name} / a fork", [peers_s] * len(on_large), [times["a fork"] for times in on_large]).report()
        os.sync()
        _after_much(small)
        _idle_forks(large)
        _build(top)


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
        time.sleep(0.4)
        times = [
            [timed(lambda box=box: [box.run("cat 0/*/*0 >/dev/null") for _ in range(10)]) for box in (used, fresh)]
            for _ in range(ROUNDS)
        ]
        ratio_row("ten commands after 200 snapshots / after none", *zip(*times, strict=True), at_most=1.2).report()


def _idle_forks(policy):
    def used_bytes():
        folders = [os.environ["GOVERNOR_STATE_DIR"], *(f"/var/tmp/governor-sandbox-{fork.id}" for fork in forks)]
        return int(subprocess.check_output(["du", "-scB1", *folders]).split()[-2])

    with Sandbox(policy, keep_changes=False) as box, contextlib.ExitStack() as stack:
        forks = []
        time.sleep(1)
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
