"""Soak lasting sandboxes: PYTHONPATH=tests python -m soak.sandboxes portable. It prints a summary as JSON."""

import argparse
import collections
import contextlib
import ctypes
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from support import host
from support.images import write_layout
from support.insides import image_named, remove_folder
from support.programs import KIB

from governor import Network, Pool
from soak import processes
from soak.sandboxes import pools, remains
from soak.sandboxes.blows import Blows
from soak.sandboxes.images import image_root
from soak.sandboxes.lanes import Lane, Stage
from soak.sandboxes.progress import Progress, cpu_seconds
from soak.sandboxes.scenes import Schedule, all_scenes
from soak.sandboxes.servers import Servers
from soak.sandboxes.tally import Tally

LANES = 3
_NEW_NETWORK = 0x40000000


def arguments():
    parser = argparse.ArgumentParser(prog="soak.sandboxes", description=__doc__)
    parser.add_argument("backend", choices=["portable", "cgroup", "systemd"])
    parser.add_argument("--runs", type=int, default=100_000, help="how many commands")
    parser.add_argument("--runs-per-blow", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--density", type=float, default=1, help="play the scenes this many times as often")
    parser.add_argument("--no-engine", action="store_true", help="for a host that lacks aiohttp or docker-py")
    args, _ = parser.parse_known_args()
    if args.backend != "portable" and not host.runs_kernel_tests():
        parser.error(f"{args.backend} needs cgroup v2 and systemd. `make soak` runs it in a guest.")
    return args


def leave_the_hosts_network():
    """Every address that the soak names leads to its own listeners. Root can also make sure that no other is there."""
    if host.IS_ROOT:
        assert ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def play(args, tally, progress, agent, folder, image):
    with contextlib.ExitStack() as stack:
        servers = stack.enter_context(contextlib.closing(Servers(folder)))
        os.environ.update(servers.variables)
        blows = Blows(tally)
        harness = None
        if not args.no_engine:
            from soak.sandboxes.containers import Harness

            harness = stack.enter_context(contextlib.closing(Harness(folder, agent, blows)))
        scenes = all_scenes(servers.host_ports, stack.enter_context(Network()), harness)
        tally.scenes.update(dict.fromkeys([scene.name for scene in scenes], 0))
        stage = Stage(
            agent=agent,
            folder=folder,
            image=image,
            host_ports=servers.host_ports,
            queue=Pool(agent, max_running=LANES - 1),
            lender=Pool(f"{agent}-lender", memory_bytes=pools.POOL_BYTES),
            tally=tally,
            blows=blows,
            schedule=Schedule(scenes, tally, random.Random(args.seed), args.density),
        )
        lanes = [Lane(stage, number, args.seed) for number in range(LANES)]
        has_ended = threading.Event()
        stack.callback(has_ended.set)
        threading.Thread(target=progress.watch, args=[lanes, has_ended]).start()
        threads = [threading.Thread(target=lane.run, daemon=True) for lane in lanes[1:]]
        striking = [args.seed, args.runs_per_blow]
        threads.append(threading.Thread(target=blows.strike_until_done, args=striking, daemon=True))
        for thread in threads:
            thread.start()
        lanes[0].run()  # Only the main thread can be interrupted.
        for thread in threads:
            thread.join()
        if not pools.has_lent_nothing(stage.lender):
            tally.faults.append("memory is still lent or reserved")


def soak(args, tally, progress, state, folder):
    agent = f"soak{os.urandom(4).hex()}"
    os.environ.update(
        HOME=str(state),
        GOVERNOR_BACKEND=args.backend,
        GOVERNOR_STATE_DIR=str(state),
        GOVERNOR_STORE_DIR=str(folder / "store"),
        GOVERNOR_HISTORY_BYTES=str(4 * KIB * max(args.runs, 1000)),
    )
    image = write_layout(folder / "image", [image_root()], compression="")
    image_named(image)
    descriptors = remains.open_descriptors()
    play(args, tally, progress, agent, folder, image)
    tally.faults += remains.on_the_host(tally, args.backend, agent, state, descriptors)
    tally.faults += remains.in_the_history(tally)
    tally.faults += remains.in_the_store(image, folder / "store", state)


def main():
    args = arguments()
    if args.backend == "cgroup":
        os.environ["GOVERNOR_CGROUP_ROOT"] = str(host.enter_delegated_scope())
    leave_the_hosts_network()
    processes.adopt_orphans()
    os.umask(0o022)
    tally = Tally(args.runs)
    logging.getLogger().addHandler(tally)
    threading.excepthook = lambda hook: tally.faults.append("".join(traceback.format_exception(hook.exc_value)))
    progress = Progress(tally)
    state = tempfile.mkdtemp(prefix="governor-soak-")
    folder = tempfile.mkdtemp(prefix="governor-soak-", dir="/var/tmp")
    try:
        soak(args, tally, progress, Path(state), Path(folder))
    except Exception:
        tally.faults.append(traceback.format_exc())
    finally:
        progress.show_new_faults()
        remove_folder(state)
        remove_folder(folder)
    summary = {
        "backend": args.backend,
        "seed": args.seed,
        "runs": tally.commands,
        "seconds": round(progress.seconds()),
        "cpu_seconds": round(cpu_seconds()),
        "endings": collections.Counter(tally.outcomes.values()),
        "scenes": tally.scenes,
        "seconds_in_scenes": {name: round(seconds, 1) for name, seconds in tally.seconds_in_scenes.items()},
        "counts": dict(sorted(tally.counts.items())),
        "faults": len(tally.faults),
    }
    print(json.dumps(summary))
    return bool(tally.faults)


sys.exit(main())
