"""Run the benchmarks that this host can: `bench.py [PART...]`. docs/performance.md gives the method."""

import logging
import os
import subprocess
import sys
import tempfile

import batch_speed
import builds
import crowd
import enforcement
import engines
import evals
import features
import first_prompt
import git_guard
import keys
import landlock
import launch
import layers
import networks
import on_image
import pool_queue
import sandboxes
import scrape
import sharing
import shells
import since_release
from harness import BACKENDS, IS_EMULATED, in_context

ONCE = {
    "launch": launch.warm,
    "sandbox": sandboxes.commands,
    "release": since_release.compare,
    "landlock": landlock.measure,
    "git": git_guard.measure,
    "cow": layers.measure,
    "features": features.measure,
    "image": on_image.measure,
    "build": builds.measure,
    "secret": keys.measure,
    "workspace": launch.workspace,
    "large-caller": launch.large_caller,
    "cold": launch.cold,
    "flood": launch.flood,
    "network": networks.measure,
    "all-users": scrape.all_users,
    "inspect": evals.inspect_task,
    "shell": shells.measure,
    "docker": engines.measure,
}
# part: (what to call, on which backends)
FOR_EACH_BACKEND = {
    "batch": (batch_speed.measure, BACKENDS[:1]),
    "prompt": (first_prompt.measure, BACKENDS),
    "idle": (sandboxes.idle, BACKENDS),
    "sleepers": (sandboxes.sleepers, BACKENDS),
    "crowd": (crowd.measure, BACKENDS),
    "queue": (pool_queue.measure, BACKENDS[:1]),
    "packing": (sharing.packing, BACKENDS),
    "bursts": (sharing.bursts, BACKENDS),
    "borrowing": (sharing.borrowing, BACKENDS),
    "priority": (sharing.priority, BACKENDS),
    "rate": (sharing.rate, BACKENDS),
    "scrape": (scrape.measure, BACKENDS[:1]),
    "lateness": (enforcement.lateness, BACKENDS),
    "overshoot": (enforcement.overshoot, BACKENDS[-1:]),
    "neighbours": (enforcement.neighbours, BACKENDS[-2:]),
}


def main(words):
    logging.disable(logging.WARNING)
    if words[:1] == ["--on"]:
        FOR_EACH_BACKEND[words[2]][0](words[1])
        return
    if unknown := set(words) - {*ONCE, *FOR_EACH_BACKEND}:
        sys.exit(f"There is no part {unknown.pop()!r}. The parts are: {', '.join([*ONCE, *FOR_EACH_BACKEND])}.")
    who = "root" if os.geteuid() == 0 else "an ordinary user"
    how = "EMULATED" if IS_EMULATED else "native"
    print(f"\n== Linux {os.uname().release}, {os.cpu_count()} cores, {how}, as {who}", flush=True)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
        os.environ |= {"GOVERNOR_STATE_DIR": state, "PATH": "/usr/bin:/bin"}
        for part in words or [*ONCE, *FOR_EACH_BACKEND]:
            if part in ONCE:
                ONCE[part]()
                continue
            for backend in FOR_EACH_BACKEND[part][1]:
                subprocess.run(in_context(backend, [sys.executable, __file__, "--on", backend, part]), check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
