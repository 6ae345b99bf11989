"""What must be true when the soak has ended. Each function gives a list of faults."""

import collections
import contextlib
import os
import threading
import time
from pathlib import Path

import psutil
from support import callers, leftovers
from support.insides import HistoryReader

from governor import Sandbox, SandboxPolicy, Snapshot
from soak.sandboxes.blows import reap_orphans

_IDLE_HELPERS = ("governor-tmpl", "governor-keeper", "governor-proxy")


def open_descriptors():
    return [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]


def on_the_host(tally, backend, agent, state, descriptors_before):
    deadline = time.monotonic() + 30
    while (left := _things_left(tally, backend, agent, state)) and time.monotonic() < deadline:
        time.sleep(0.5)
    faults = [f"left behind: {thing}" for thing in left]
    descriptors = open_descriptors()
    if len(descriptors) > len(descriptors_before) + 2:  # One is for the template, and one for a keeper.
        faults.append(f"the caller had the descriptors {descriptors_before}, and was left with {descriptors}")
    return faults


def in_the_history(tally):
    records = [record for record in HistoryReader() if record["kind"] == "run"]
    counts = collections.Counter(record["run_id"] for record in records)
    recorded = {record["run_id"]: record["outcome"] for record in records}
    faults = [f"{run_id} is in the history {count} times" for run_id, count in counts.items() if count > 1]
    for run_id, outcome in tally.outcomes.items():
        # A keeper can die before it hears of a command, or between recording it and telling its caller.
        if outcome not in ("lost", recorded.get(run_id)):
            faults.append(f"{run_id} is {outcome}, but recorded as {recorded.get(run_id)}")
    # These include the commands of the engine's containers, and those that no caller waited for.
    return faults + [f"a pool killed {record}" for record in records if record["outcome"] == "crowded_out"]


def in_the_store(image, store, state):
    """No home or image is still in use, and nothing is left once they and the snapshots have been removed."""
    prune = [*callers.GOVERNOR, "prune"]
    callers.words(prune)
    homes = [path.name for path in state.glob("homes/*") if path.is_dir()]
    if homes:
        callers.words([*callers.GOVERNOR, "home", "rm", *homes])
    callers.words([*callers.GOVERNOR, "image", "rm", image])
    snapshots = Snapshot.list()
    faults = [f"a removed container has left {snapshot}" for snapshot in snapshots if snapshot.name]
    for snapshot in snapshots:
        snapshot.remove()
    callers.words([*prune, "--older-than", "0"])  # That also forgets the applies.
    left = [*store.glob("*/*"), *state.glob("homes/*"), *state.glob("engines/*/containers/*")]
    return faults + [f"left after a prune: {path}" for path in left]


def _things_left(tally, backend, agent, state):
    reap_orphans()
    Sandbox(SandboxPolicy(), agent="last").close()  # It sweeps up after helpers that died together.
    left = []
    alive = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if leftovers.is_dead(process):
                continue
            alive.add(process.pid)
            if process.name() not in _IDLE_HELPERS or process.status() == psutil.STATUS_STOPPED:
                left.append(str(process))
    left += [port for port in psutil.net_connections("tcp") if port.status == "LISTEN" and port.pid in alive]
    folders = [path for parent in ("/var/tmp", "/tmp") for path in Path(parent).glob("governor-sandbox-*")]
    box_ids = set(tally.box_ids)
    left += [path for path in folders if path.name.removeprefix("governor-sandbox-") in box_ids]
    left += [*state.glob("pools/*"), *state.glob("queues/*/*")]
    left += leftovers.runs_left(backend, agent) + leftovers.cgroups(agent)
    return left + [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
