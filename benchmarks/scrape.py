"""How a scrape's cost grows with live agents, with history and with users."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

from crowd import start_sleepers
from harness import alternate, host, ratio_row, scaled
from support.callers import GOVERNOR
from support.made_up_host import MadeUpHost

from governor import run_sandboxed
from governor._state import history, journal

LIVE, RECORDS = scaled(20, 5), scaled(5000, 500)


def _scraper(stack, backend, live, records):
    """A service with a state folder of its own, and a function that times its scrapes."""
    os.environ["GOVERNOR_STATE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
    run_sandboxed(["true"], backend=backend)
    [record] = history.HistoryReader()
    writer = journal.Journal()
    for number in range(records - 1):
        writer.append(record | {"run_id": f"{number:016x}", "agent": f"agent-{number % 10}"})
    writer.close()
    start_sleepers(stack, live, backend)
    address = _free_address()
    argv = [sys.executable, "-m", "governor", "serve", "--listen", address]
    service = stack.enter_context(subprocess.Popen(argv, stderr=subprocess.DEVNULL))
    stack.callback(service.terminate)
    return _timer(address, live)


def _free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _timer(address, live):
    """Every scrape must show all of the live runs, or it would be quick for the wrong reason."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def active():
        with opener.open(f"http://{address}/metrics") as reply:
            return sum(map(float, re.findall(rb"\ngovernor_runs_active\S* (\S+)", reply.read())))

    def scrape(count):
        began = time.perf_counter()
        for _ in range(count):
            assert active() == live
        return (time.perf_counter() - began) / count

    for _ in range(600):
        with contextlib.suppress(OSError):
            if active() == live:
                break
        time.sleep(0.1)
    return scrape


def measure(backend):
    sizes = {"base": (LIVE, RECORDS), "live": (10 * LIVE, RECORDS), "history": (LIVE, 10 * RECORDS)}
    with contextlib.ExitStack() as stack:
        times = alternate({name: _scraper(stack, backend, *size) for name, size in sizes.items()}, 9, scaled(0.3, 1))
    ratio_row(f"scrape with {10 * LIVE} live / {LIVE}", times["live"], times["base"], at_most=11).report()
    ratio_row(f"scrape with {10 * RECORDS} records / {RECORDS}", times["history"], times["base"], at_most=1.2).report()


def all_users():
    """Ten users behind one `serve --all-users`, against one user's own service with as many runs."""
    if not host.IS_ROOT or host.IN_GUEST:
        print("The scrape of all users is measured only as root, and not in a guest.")
        return
    users = [f"user{number}" for number in range(10)]
    with contextlib.closing(MadeUpHost(users)) as shared, contextlib.closing(MadeUpHost(users[:1])) as alone:
        for user in users:
            shared.sleepers(user, count=LIVE)
        alone.sleepers("root", count=10 * LIVE)
        timers = {}
        for name, made, flags in (("all", shared, ["--all-users"]), ("one", alone, [])):
            address = _free_address()
            made.start("root", "sh", "-c", 'exec "$@" 2>&1', "-", *GOVERNOR, "serve", "--listen", address, *flags)
            timers[name] = _timer(address, 10 * LIVE)
        times = alternate(timers, 9, 0.3)
    ratio_row(
        f"scrape of 10 users with {LIVE} runs / one with {10 * LIVE}", times["all"], times["one"], at_most=2
    ).report()
