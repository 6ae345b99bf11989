"""This checkout beside the last release, whose package `benchmarks/run` unpacks into the folder BENCH_RELEASE."""

import os
import subprocess
import sys

from harness import BACKENDS, HERE, Row, alternate, in_context, ratio_row, workers
from launch import BLOCK_S, ROUNDS

_SLOW_ROUNDS = 5
_MEMORY = """
import contextlib, logging, sys, time, psutil, crowd
logging.disable(logging.WARNING)
with contextlib.ExitStack() as handles:
    agents = crowd.start_sleepers(handles, int(sys.argv[2]), sys.argv[1])
    time.sleep(2)
    print(sum(one.memory_full_info().pss for one in psutil.Process().children(recursive=True) if one.pid not in agents))
"""


def compare():
    if not (release := os.environ.get("BENCH_RELEASE")):
        print("There is no release to compare with, since this copy has no git history.")
        return
    ours = {backend: ("governor", backend) for backend in BACKENDS} | {"strict": ("governor-strict", BACKENDS[0])}
    ours["in a sandbox"] = ("sandbox-command", BACKENDS[0])
    theirs = {f"released {label}": (*specification, release) for label, specification in ours.items()}
    with workers(ours | theirs) as contenders:
        times = alternate(contenders, ROUNDS, BLOCK_S)
    for label in ours:
        ratio_row(f"launch, {label} / the release's", times[label], times[f"released {label}"], at_most=1.1).report()
    ours_bytes, their_bytes = (_helpers_bytes(path) for path in (str(HERE), f"{release}:{HERE}"))
    detail = f"{ours_bytes / 2**20:.2f} MiB"
    Row(f"PSS for each agent, {BACKENDS[0]} / the release's", ours_bytes / their_bytes, "x", detail).report()
    _on_overlays(release)


def _on_overlays(release):
    """There each rename waits for Governor's answer."""
    workloads = {"a build in a bind_cow": "build-on-overlay"}
    images = HERE.parent / "build/images"
    if (images / "made").exists():
        os.environ["BENCH_IMAGES"] = str(images)
        workloads["a package install in an image"] = "install-in-image"
    for figure, name in workloads.items():
        with workers({"ours": (name, BACKENDS[0]), "released": (name, BACKENDS[0], release)}) as contenders:
            times = alternate(contenders, _SLOW_ROUNDS, BLOCK_S)
        ratio_row(f"{figure} / the release's", times["ours"], times["released"], at_most=1.1).report()


def _helpers_bytes(search_path, count=50):
    argv = in_context(BACKENDS[0], [sys.executable, "-P", "-c", _MEMORY, BACKENDS[0], str(count)])
    return int(subprocess.check_output(argv, env=os.environ | {"PYTHONPATH": search_path})) / count
