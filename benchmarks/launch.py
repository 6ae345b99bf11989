"""What a launch costs beside the peers, from a small and a large caller, cold, and with a flood of output."""

import os
import shutil
import statistics
import sys
from importlib.util import find_spec

from harness import BACKENDS, HAS_CGROUPS, alternate, ratio_row, scaled, workers

ROUNDS, BLOCK_S = scaled(15, 7), scaled(0.25, 1.5)
TARGETS = {"cgroup": 1.5, "portable": 2.5}


def warm():
    peers = {"subprocess.run": ("subprocess",), "preexec_fn with setrlimit": ("preexec",), "bare bwrap": ("bwrap",)}
    if shutil.which("firejail"):
        peers["firejail"] = ("firejail",)
    if HAS_CGROUPS:  # on any other host, runexec would write to cgroup v1
        peers |= {"systemd-run --scope": ("scope",), "systemd-run --wait --pipe": ("service",)}
        if find_spec("benchexec"):
            peers["runexec"] = ("runexec", "cgroup")
    ours = {f"Governor, {backend}": ("governor", backend) for backend in BACKENDS}
    strict = f"Governor, {BACKENDS[0]}, strict"
    with workers(peers | ours | {strict: ("governor-strict", BACKENDS[0])}) as contenders:
        times = alternate(contenders, ROUNDS, BLOCK_S)
    for label, figures in times.items():
        target = TARGETS.get(label.removeprefix("Governor, "))
        ratio_row(f"launch: {label}", figures, times["subprocess.run"], at_most=target).report()
    if HAS_CGROUPS:
        faster = min(times["systemd-run --scope"], times["systemd-run --wait --pipe"], key=statistics.median)
        how = "pystemd" if find_spec("pystemd") else "busctl"
        ratio_row(f"systemd ({how}) / faster systemd-run", times["Governor, systemd"], faster, at_most=0.9).report()
    ratio_row(f"strict, {BACKENDS[0]} / bare bwrap", times[strict], times["bare bwrap"], at_most=2).report()


def workspace():
    backend = BACKENDS[0]
    with workers({name: (f"governor-{name}", backend) for name in ("strict", "workspace")}) as contenders:
        times = alternate(contenders, ROUNDS, BLOCK_S)
    ratio_row(f"workspace on a checkout / strict, {backend}", times["workspace"], times["strict"]).report()


def large_caller():
    backend = BACKENDS[0]
    names = ("governor", "governor-large", "preexec", "preexec-large")
    with workers({name: (name, backend) for name in names}) as contenders:
        times = alternate(contenders, ROUNDS, BLOCK_S)
    ratio_row(f"large caller / small, {backend}", times["governor-large"], times["governor"], at_most=1.2).report()
    ratio_row("large caller / small, preexec_fn", times["preexec-large"], times["preexec"]).report()


def cold():
    backend = BACKENDS[-1]
    os.environ["BENCH_GOVERNOR"] = shutil.which("governor", path=f"{os.path.dirname(sys.executable)}:/usr/local/bin")
    names = {"run": "governor-cold", "exec": "governor-exec"}
    with workers({"python": ("python",)} | {verb: (name, backend) for verb, name in names.items()}) as contenders:
        times = alternate(contenders, ROUNDS, BLOCK_S)
    for verb, target in zip(names, (6, 4), strict=True):
        figure = f"cold `governor {verb}`, {backend} / python -c pass"
        ratio_row(figure, times[verb], times["python"], at_most=target).report()


def flood():
    os.environ["BENCH_STREAM_BYTES"] = str(scaled(10**9, 10**8))
    with workers({"pipe": ("pipe",), "governor": ("governor-pipe", BACKENDS[0])}) as contenders:
        times = alternate(contenders, 5, BLOCK_S)
    figure = f"{scaled('1 GB', '100 MB')} through stdout: speed / a plain pipe's"
    ratio_row(figure, times["pipe"], times["governor"], at_least=0.8).report()
