"""What is left of the tables on a terminal of 80 columns."""

import re
import time

import pytest
from rich.console import Console
from support.programs import MIB

from governor.cli import ps, tables
from service.records import append, record

LIMITS = {"memory_bytes": 4096 * MIB, "nproc": 1024, "wall_seconds": 1800, "write_bytes": 20 << 30}


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setattr(tables, "console", lambda: Console(width=80, color_system=None, markup=False))


def status(**fields):
    usual = {"state": "running", "agent": "reviewer-of-pull-requests", "memory_bytes": 220.1 * MIB, "tasks": 12}
    return record(**usual | {"limits": LIMITS, "duration_s": 75, "command": "make -j8 test"} | fields)


def listed(capsys, *entries):
    tables.print_rows([row for entry in entries for row in ps.rows(entry)], ps.TITLES, ps.SPARE)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    return lines


def test_ps_keeps_who_what_memory_and_idle_time(capsys):
    server = {"run_id": "c" * 16, "pid": 4321, "name": "nginx", "memory_bytes": 9 * MIB}
    box = status(run_id="b" * 16, sandbox="b" * 16, command=None, idle_s=200, background=[server])
    _, run, whole, background = listed(capsys, status(run_id="a" * 16), box)
    assert re.match(r"a{8,} +reviewer.* running +220.1 MiB / 4 GiB .* make -j8 test$", run)
    assert re.match(r"b{8,} +reviewer.* idle 3 min +220.1 MiB / 4 GiB .* \(sandbox\)$", whole)
    assert re.match(r"c{8,} .* background +9 MiB .* pid 4321 n", background)


def test_a_figure_near_its_limit_and_a_waiters_pool_are_the_last_to_go(capsys):
    assert "1024" not in listed(capsys, status(tasks=100, pool="evals"))[1]
    assert "1020 / 1024" in listed(capsys, status(tasks=1020, pool="evals"))[1]
    waiter = status(state="waiting", pool="evals", waiting_since=time.time() - 130)
    assert re.search(r"evals +waiting 2 min", listed(capsys, waiter)[1])


def test_history_and_its_summary_fit(cli):
    usage = {"memory_peak_bytes": 220.1 * MIB, "tasks_peak": 1000, "cpu_s": 1234, "write_bytes": 999.9 * MIB}
    fields = {"agent": "x" * 40, "pool": "evals", "outcome": "crowded_out", "sandbox": "b" * 16, "duration_s": 1234}
    append(record(usage, limits=LIMITS, isolation="bubblewrap", **fields))
    table, summary = cli("history").out, cli("history", "--summary").out
    assert max(map(len, (table + summary).splitlines())) <= 80
    assert re.search(r"xxxx.* crowded_out .* 220.1 MiB", table)
