"""How a scrape's cost grows with live agents and with history."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request

from crowd import start_sleepers
from harness import alternate, ratio_row, scaled

from governor import run_sandboxed
from governor._state import history, journal

LIVE, RECORDS = scaled(20, 5), scaled(5000, 500)


def _scraper(stack, backend, live, records):
    """A service with a state folder of its own, and a function that times its scrapes."""
    os.environ["GOVERNOR_STATE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
    run_sandboxed(["true"], backend=backend)
    [record] = history.Reader()
    writer = journal.Journal()
    for number in range(records - 1):
        writer.append(record | {"run_id": f"{number:016x}", "agent": f"agent-{number % 10}"})
    writer.close()
    start_sleepers(stack, live, backend)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    argv = [sys.executable, "-m", "governor", "serve", "--listen", address]
    service = stack.enter_context(subprocess.Popen(argv, stderr=subprocess.DEVNULL))
    stack.callback(service.terminate)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape(count):
        began = time.perf_counter()
        for _ in range(count):
            with opener.open(f"http://{address}/metrics") as reply:
                assert b"governor_runs_active" in reply.read()
        return (time.perf_counter() - began) / count

    for _ in range(600):
        with contextlib.suppress(OSError):
            scrape(1)
            break
        time.sleep(0.1)
    return scrape


def measure(backend):
    sizes = {"base": (LIVE, RECORDS), "live": (10 * LIVE, RECORDS), "history": (LIVE, 10 * RECORDS)}
    with contextlib.ExitStack() as stack:
        times = alternate({name: _scraper(stack, backend, *size) for name, size in sizes.items()}, 9, scaled(0.3, 1))
    ratio_row(f"scrape with {10 * LIVE} live / {LIVE}", times["live"], times["base"], at_most=11).report()
    ratio_row(f"scrape with {10 * RECORDS} records / {RECORDS}", times["history"], times["base"], at_most=1.2).report()
