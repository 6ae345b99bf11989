"""The dashboards and alerts, against a real Prometheus that scrapes two hosts and a third that is down."""

import contextlib
import re
import socket

import pytest
from support.made_up_host import USERS_PYTHON, MadeUpHost
from support.waiting import until

from service.records import append, record
from service.scraping import Service, serving, serving_all
from service.test_dashboards import VARIABLES, board, filled, scraping

# The same agent and pool everywhere, so that only `instance` and `user` tell the series apart.
LOAD = """
import subprocess, threading
from governor import Pool, SandboxedProcess, SandboxPolicy, run_sandboxed
with Pool("evals", memory_bytes=512 << 20, nproc=100, max_running=1) as pool:
    policy = SandboxPolicy(memory_bytes=64 << 20, nproc=10)
    options = {"agent": "worker", "pool": pool, "backend": "portable"}
    run_sandboxed(["sleep", "60"], policy.replace(wall_seconds=0.05), **options)
    with SandboxedProcess(["sleep", "600"], policy, **options):
        print("ready", flush=True)
        run_sandboxed(["true"], policy, **options)
"""


@pytest.mark.root
def test_every_panel_and_alert_keeps_hosts_and_users_apart(tmp_path, spawn, monkeypatch):
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(contextlib.closing(MadeUpHost(["ann", "bob"])))
        shared, single = serving_all(host), stack.enter_context(serving())
        closed_port = stack.enter_context(socket.socket())
        closed_port.bind(("127.0.0.1", 0))
        down = Service(f"127.0.0.1:{closed_port.getsockname()[1]}")
        prometheus = stack.enter_context(scraping(shared, tmp_path, single, down))

        def series(expression):
            found = prometheus.get("query", query=filled(expression))["result"]
            return [(one["metric"].get("instance"), one["metric"].get("user"), float(one["value"][1])) for one in found]

        def panel(title, name="fleet"):
            (found,) = (one for one in board(name)["panels"] if one["title"] == title and "targets" in one)
            return sorted(series(found["targets"][0]["expr"]), key=str)

        until(lambda: len(series("up")) == 3, 60)
        callers = [host.start(user, USERS_PYTHON, "-c", LOAD) for user in ("ann", "bob")]
        callers.append(spawn([USERS_PYTHON, "-c", LOAD], PYTHONPATH=host.folder / "lib"))
        assert [caller.stdout.readline() for caller in callers] == ["ready\n"] * 3
        append(record(agent="worker", pool="evals", denied=[{"host": "example.com", "port": 443, "count": 4}]))

        places = [(shared.address, "ann"), (shared.address, "bob"), (single.address, None)]
        one_each = sorted(((*place, 1) for place in places), key=str)
        for title in ("Waiting", "Killed, and why", "Live runs by host"):
            until(lambda title=title: panel(title) == one_each, 60)
        until(lambda: sorted(series('ALERTS{alertname="GovernorAgentOutOfTime"}'), key=str) == one_each)
        until(lambda: panel("Connections refused") == [(single.address, None, 4)])
        assert (
            panel("Exporters that are down") == series('ALERTS{alertname="GovernorDown"}') == [(down.address, None, 1)]
        )
        assert [panel(title)[0][2] for title in ("Exporters down", "Live runs", "Waiting now")] == [1, 3, 3]

        for name in ("fleet", "agent"):
            for one in board(name)["panels"]:
                for target in one.get("targets", ()) if one["type"] != "stat" and "down" not in one["title"] else ():
                    found = {place[:2] for place in series(target["expr"])} - {(shared.address, "root")}
                    assert found <= set(places), one["title"]
                    assert one["type"] == "table" or re.search("{{instance}} {{user}}", target["legendFormat"])

        monkeypatch.setitem(VARIABLES, "$user", "bob")
        assert (panel("Tasks", "agent"), panel("Live runs")) == ([(shared.address, "bob", 1)], [(None, None, 1)])
        assert prometheus.get("label/user/values") == ["ann", "bob", "root"]
