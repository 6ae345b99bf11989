"""Soak lasting sandboxes: PYTHONPATH=tests python -m soak.sandboxes portable. It prints a summary as JSON.

A few threads open one sandbox after another and use each in every way, while Governor's helpers are killed at random
and the main thread is interrupted, by Ctrl-C or by a signal handler that raises.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import logging
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import psutil
from support import callers, host, leftovers
from support.images import busybox_root, write_layout
from support.insides import HistoryReader, image_named, remove_folder
from support.policies import strict
from support.programs import KIB, MIB, misbehave
from support.sandboxes import folders_of, line

from governor import AsyncSandbox, Held, Pool, Sandbox, SandboxNotAvailable, SandboxPolicy, Snapshot
from soak import keyed_server, processes
from soak.checkouts import Checkout

LANES = 3
VICTIMS = ("governor-keeper", "governor-spawn", "governor-tmpl", "governor-proxy", "governor-init")
DYING_S = 5  # A helper that was killed just before a sandbox opened can still be handed out for it.
FOREVER = "sleep 230"
# name: (weight, script, limits, outcome, exit code)
KINDS = {
    "success": (70, "say hello", {}, "exited", 0),
    "failure": (12, "exit 137", {}, "exited", 137),
    "crash": (6, "raise 11", {}, "signaled", -11),
    "daemon": (2, f"daemon {FOREVER}", {}, "exited", 0),
    "hog": (1, f"hog 96 {FOREVER}", {}, "memory", None),
    "borrower": (2, "hog 36 sleep 0.1", {}, "exited", 0),
    "own hog": (1, f"hog 24 {FOREVER}", {"memory_bytes": 12 * MIB}, "memory", None),
    "storm": (1, f"storm 12 {FOREVER}", {"nproc": 8}, "pids", None),
    "sleeper": (2, FOREVER, {"wall_seconds": 0.02}, "wall_time", None),
    "big file": (2, "files . 1 32", {"fsize_bytes": 16 * KIB}, "file_size", None),
}
LENT_BYTES = 112 * MIB  # Three sandboxes are admitted, and only one at a time can reach its ceiling.
WAYS = {"run": 80, "start": 6, "shell": 6, "attached": 4, "async": 4}


class Soak(logging.Handler):
    def __init__(self, name, commands, commands_per_blow, port, image, folder):
        super().__init__()
        self.name, self._port, self._image, self._folder = name, port, image, folder
        self._commands, self._commands_per_blow = commands, commands_per_blow
        self._pool = Pool(name, max_running=LANES - 1, shared_queue=True)
        self._lender = Pool(f"{name}-lender", memory_bytes=LENT_BYTES)
        self._killed_at = []
        self._may_interrupt = False
        self.outcomes = {}  # By run id.
        self.boxes, self.checkouts, self.faults = [], [], []
        self.counts = collections.Counter()

    def emit(self, record):
        if record.levelno >= logging.ERROR or "crashed" in record.getMessage():
            self.faults.append(f"logged: {self.format(record)}")

    def is_done(self):
        return len(self.outcomes) >= self._commands or len(self.faults) > 10

    def lane(self, seed):
        chance = random.Random(seed)
        while not self.is_done():
            opened_at = time.monotonic()
            try:
                self._use_a_sandbox(chance, opened_at)
            except SandboxNotAvailable as error:
                self._expect_a_blow(opened_at, f"raised {error!r}")
            except Exception:
                self.faults.append(f"raised {traceback.format_exc()}")

    def strike(self, seed):
        chance, blows = random.Random(seed), 0
        while not self.is_done():
            time.sleep(chance.random() * 0.05)
            if len(self.outcomes) > (blows + 1) * self._commands_per_blow:
                blows += 1
                with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                    processes.reap(spare={child.pid for child in psutil.Process().children() if _is_callers(child)})
                    victim = chance.choice([one for one in psutil.Process().children(True) if _is_helper(one)])
                    self.counts[f"killed {victim.name()}"] += 1
                    self._killed_at.append(time.monotonic())
                    victim.kill()

    def interrupt(self, number, frame):
        if self._may_interrupt is TimeoutError:
            raise TimeoutError("the handler's own")
        if self._may_interrupt:
            signal.raise_signal(signal.SIGINT)

    def _hear(self, event):
        self.counts["holds"] += isinstance(event, Held) and event.is_held

    def _use_a_sandbox(self, chance, opened_at):
        kind = chance.choice(["none", "bubblewrap", "proxy", "landlock", "image", "secret"])
        policy = {
            "none": SandboxPolicy(),
            "bubblewrap": strict(),
            "proxy": strict().replace(host_ports=[self._port], allow_hosts=["example.invalid"]),
            "landlock": strict().replace(use_bubblewrap=False, use_landlock=True),
            "image": strict().replace(image=self._image),
            "secret": strict().replace(secrets={"KEY": [keyed_server.HOST]}),
        }[kind].replace(memory_bytes=64 * MIB, memory_reserved_bytes=16 * MIB, nproc=256, cpu_cores=None)
        policy = policy.replace(wall_seconds=120, priority=chance.choice(["low", "normal", "high"]))
        checkout = Checkout(self._folder) if kind != "none" and chance.random() < 0.4 else None
        policy = policy.with_binds(cow=[checkout.path]) if checkout else policy
        pool = chance.choice([None, self._pool, self._lender, self._lender, self._lender])
        with Sandbox(policy, agent=self.name, pool=pool, on_event=self._hear) as box:
            if checkout:
                checkout.box_id = box.id
                self.checkouts.append(checkout)
            self.boxes.append(box.id)
            self.counts[f"sandboxes, {kind}"] += 1
            shell = box.shell()
            if kind == "proxy":
                box.publish(8000)
                reached = box.run(misbehave(f"tcp {self._port}"))
                self._judge(reached, "exited", None, opened_at)
                if not reached.ok:
                    self._expect_a_blow(opened_at, f"a port of the host was out of reach: {reached}")
            for _ in range(chance.randrange(host.scaled(120, 40))):
                if self.is_done():
                    return
                self._one_command(box, shell, chance, opened_at, bool(checkout))
                if checkout and chance.random() < 0.15:
                    self.counts[checkout.step(box, chance)] += 1
                if kind == "secret" and chance.random() < 0.03:
                    self._use_the_secret(box, chance.randrange(1000), opened_at)

    def _use_the_secret(self, box, number, opened_at):
        box.set_secret("KEY", keyed_server.value(number))
        result = box.run(["sh", "-c", keyed_server.ASK, str(number)])
        self.counts["secrets"] += 1
        if result.stdout.startswith(b"False") or b"the-key" in result.stdout:
            self.faults.append(f"the wrong value went out, or the right one came back: {result}")
        elif not result.stdout.startswith(b"True stand-in") and result.outcome != "crowded_out":
            self._expect_a_blow(opened_at, f"a secret's host was out of reach: {result}")

    def _one_command(self, box, shell, chance, opened_at, has_checkout):
        [(_, script, limits, outcome, exit_code)] = chance.choices(list(KINDS.values()), [k[0] for k in KINDS.values()])
        if has_checkout and outcome == "file_size":  # Its file would be a change that the account doesn't have.
            return None
        [way] = chance.choices(list(WAYS), list(WAYS.values()))
        if threading.current_thread() is threading.main_thread() and chance.random() < 0.02:
            return self._interrupted_command(box, chance)
        if chance.random() < 0.01 and not has_checkout:
            box.write("/dev/shm/note" if box.isolation == "bubblewrap" else "note", script)
        if chance.random() < host.scaled(0.001, 0.002):
            done = callers.call([*callers.GOVERNOR, "exec", box.id, "--", *misbehave("exit 3")])
            if done.returncode != 3:
                self._expect_a_blow(opened_at, f"exec gave {done}")
        self.counts[way] += 1
        if way == "start":
            with box.start(misbehave(script), **limits) as handle:
                result = handle.communicate()
        elif way == "shell":
            result = shell.run(f"exec {line(script)}", **limits)
        elif way == "attached":
            with Sandbox.attach(box.id) as attached:
                result = attached.run(misbehave(script), **limits)
        elif way == "async":
            result = asyncio.run(_run_async(box.id, misbehave(script), limits))
        else:
            result = box.run(misbehave(script), **limits)
        return self._judge(result, outcome, exit_code, opened_at)

    def _interrupted_command(self, box, chance):
        try:
            self._may_interrupt = chance.choice([KeyboardInterrupt, TimeoutError])
            signal.setitimer(signal.ITIMER_REAL, 0.00001 + chance.random() ** 3 * 0.02)
            box.run(misbehave(FOREVER), timeout=5)
            self._may_interrupt = False
        except (KeyboardInterrupt, TimeoutError) as error:
            self.counts[f"interrupted by {type(error).__name__}"] += 1
        finally:
            self._may_interrupt = False

    def _judge(self, result, outcome, exit_code, opened_at):
        self.outcomes[result.run_id] = result.outcome
        if result.outcome == "lost":
            self._expect_a_blow(opened_at, f"lost: {result}")
        elif result.outcome == "crowded_out" and result.backend == "portable" and "pool" in result.message:
            pass  # Without a cgroup, hogs can pass the pool's ceiling between two samples.
        elif result.outcome != outcome or exit_code not in (None, result.exit_code):
            self.faults.append(f"should be {outcome}, but is {result!r:.1500}")

    def _expect_a_blow(self, since, what):
        if not self._killed_at or self._killed_at[-1] < since - DYING_S:
            self.faults.append(f"no helper was killed, and yet it {what}")

    def audit_lending(self):
        """Only a pool that has lent nothing can admit a sandbox of its own size."""

        async def fill():
            async with AsyncSandbox(SandboxPolicy(memory_bytes=LENT_BYTES), agent="last", pool=self._lender):
                pass

        try:
            asyncio.run(asyncio.wait_for(fill(), 60))
        except TimeoutError:
            self.faults.append("memory is still lent or reserved")

    def audit_store(self, store):
        prune = [*callers.GOVERNOR, "prune"]
        callers.words(prune)
        self.faults += [fault for checkout in self.checkouts for fault in checkout.audit()]
        callers.words([*callers.GOVERNOR, "image", "rm", self._image])
        for snapshot in Snapshot.list():
            snapshot.remove()
        callers.words([*prune, "--older-than", "0"])  # That also forgets the applies.
        self.faults += [f"left in the store: {path}" for path in store.glob("*/*")]

    def audit_history(self):
        records = [record for record in HistoryReader() if record["kind"] == "run"]
        counts = collections.Counter(record["run_id"] for record in records)
        recorded = {record["run_id"]: record["outcome"] for record in records}
        self.faults += [f"{run_id} is in the history {count} times" for run_id, count in counts.items() if count > 1]
        # A keeper can die before it hears of a command, or between recording it and telling its caller.
        self.faults += [
            f"{run_id} is {outcome}, but recorded as {recorded.get(run_id)}"
            for run_id, outcome in self.outcomes.items()
            if outcome not in ("lost", recorded.get(run_id))
        ]


async def _run_async(box_id, argv, limits):
    async with await AsyncSandbox.attach(box_id) as box:
        return await box.run(argv, **limits)


def _is_helper(process):
    """Until its exec, a command has the name of the helper that starts it."""
    return (name := process.name()) in VICTIMS and name != psutil.Process(process.ppid()).name()


def _is_callers(child):
    """Governor reaps its template, and `subprocess` its child. Any other is an orphan that has fallen to us."""
    return child.name() == "governor-tmpl" or child.name().startswith("python")


def _serve(listener):
    while True:
        listener.accept()[0].close()


def _name_if_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return None if leftovers.is_dead(process) else process.name()


def _is_stopped(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_STOPPED


def _things_left(soak, backend, state):
    Sandbox(SandboxPolicy(), agent="last").close()  # It sweeps up after helpers that died together.
    mine = {"governor-tmpl", "governor-keeper", "governor-proxy"}
    alive = {one.pid: name for one in psutil.Process().children(True) if (name := _name_if_alive(one))}
    left = [f"{name} ({pid})" for pid, name in alive.items() if name not in mine]
    left += [port for port in psutil.net_connections("tcp") if port.status == "LISTEN" and port.pid in alive]
    left += [path for box_id in soak.boxes for path in folders_of(box_id)]
    left += list(state.glob("pools/*")) + list(state.glob("queues/*/*"))
    left += leftovers.runs_left(backend, soak.name) + leftovers.cgroups(soak.name)
    left += [f"stopped: {one}" for one in psutil.Process().children(True) if _is_stopped(one)]
    return left + [f"{threading.active_count()} threads"] * (threading.active_count() > 4)


def main():
    parser = argparse.ArgumentParser(prog="soak.sandboxes", description=__doc__)
    parser.add_argument("backend", choices=["portable", "cgroup", "systemd"])
    parser.add_argument("--runs", type=int, default=100_000, help="how many commands")
    parser.add_argument("--runs-per-blow", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args, _ = parser.parse_known_args()
    if args.backend == "cgroup":
        os.environ["GOVERNOR_CGROUP_ROOT"] = str(host.enter_delegated_scope())
    processes.adopt_orphans()
    listener, began_at = socket.create_server(("127.0.0.1", 0)), time.monotonic()
    threading.Thread(target=_serve, args=[listener], daemon=True).start()
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory(prefix="governor-soak-"))
        folder = Path(tempfile.mkdtemp(prefix="governor-soak-", dir="/var/tmp"))
        stack.callback(remove_folder, str(folder))
        os.environ |= keyed_server.start(folder) | {"GOVERNOR_STORE_DIR": str(folder / "store")}
        image = write_layout(folder / "image", [busybox_root()], compression="")
        history_bytes = str(4 * KIB * max(args.runs, 1000))
        os.environ.update(
            HOME=state, GOVERNOR_BACKEND=args.backend, GOVERNOR_STATE_DIR=state, GOVERNOR_HISTORY_BYTES=history_bytes
        )
        image_named(image)
        port = listener.getsockname()[1]
        soak = Soak(f"soak{os.urandom(4).hex()}", args.runs, args.runs_per_blow, port, image, folder)
        logging.getLogger().addHandler(soak)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
        signal.signal(signal.SIGALRM, soak.interrupt)
        fds_before = len(os.listdir("/proc/self/fd"))
        threads = [threading.Thread(target=soak.lane, args=[f"{args.seed}/{lane}"]) for lane in range(1, LANES)]
        threads.append(threading.Thread(target=soak.strike, args=[args.seed]))
        for thread in threads:
            thread.start()
        soak.lane(args.seed)
        for thread in threads:
            thread.join()
        soak.audit_lending()
        deadline = time.monotonic() + 30
        while (left := _things_left(soak, args.backend, Path(state))) and time.monotonic() < deadline:
            time.sleep(0.5)
        soak.faults += [f"left behind: {thing}" for thing in left]
        if (kept := len(os.listdir("/proc/self/fd")) - fds_before) > 2:  # One for the template, and one for a keeper.
            targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
            soak.faults.append(f"the caller was left with {kept} descriptors more, among {targets}")
        soak.audit_history()
        soak.audit_store(folder / "store")
    for fault in soak.faults:
        print("FAULT:", fault, file=sys.stderr)
    summary = {
        "backend": args.backend,
        "runs": len(soak.outcomes),
        "seconds": round(time.monotonic() - began_at),
        "endings": collections.Counter(soak.outcomes.values()),
        "counts": dict(sorted(soak.counts.items())),
        "faults": len(soak.faults),
    }
    print(json.dumps(summary))
    return bool(soak.faults)


if __name__ == "__main__":
    sys.exit(main())
