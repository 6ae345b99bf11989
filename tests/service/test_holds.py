"""What operators and batches see of holds, and the advice on reservations."""

import time

import pytest
from support.programs import MIB, misbehave
from support.sandboxes import holding
from support.waiting import until

from governor import Pool, Sandbox, SandboxPolicy, run_batch
from service.scraping import serving

pytestmark = pytest.mark.backends("portable")

LIMITS = {"memory_bytes": 128 * MIB, "memory_reserved_bytes": 16 * MIB}
GROWING = "hog 20 sleep 0.2 " * 5


@pytest.fixture
def pool():
    with Pool("evals", memory_bytes=176 * MIB) as pool:
        yield pool


@pytest.fixture
def full(start, pool):
    handle = start(misbehave("hog 100 say full read"), pool=pool, agent="large", **LIMITS)
    assert handle.stdout.readline() == b"full\n"
    return handle


def test_ps_top_pool_and_the_metrics_show_a_hold(cli, start, pool, full):
    held = start(misbehave(GROWING), pool=pool, agent="late", **LIMITS)
    (status,) = until(lambda: [run for run in cli("ps", "--json").json if run["state"] == "held"])
    assert (status["run_id"], status["memory_reserved_bytes"]) == (held.run_id, 16 * MIB) and status["held_for_s"] >= 0
    assert all(word in cli("ps").out for word in ("held ", "RESERVED", "LENT"))
    assert all(word in cli("top", "--interval", "50ms").out for word in ("1 held", "1 for up to", "32 MiB"))
    (row,) = cli("pool", "--json").json
    assert (row["running"], row["held"], row["memory_reserved_bytes"]) == (2, 1, 32 * MIB)
    assert row["memory_lent_bytes"] >= 84 * MIB and "1 for up to" in cli("pool").out
    with serving() as service:
        service.get("/metrics")
        lines = dict(line.rsplit(" ", 1) for line in service.get("/metrics").splitlines())
    late = '{agent="late",pool="evals"}'
    assert float(lines[f"governor_runs_held{late}"]) == 1 and float(lines[f"governor_held_seconds_total{late}"]) > 0
    assert float(lines['governor_runs_held{agent="large",pool="evals"}']) == 0
    assert float(lines['governor_pool_memory_reserved_bytes{pool="evals"}']) == 32 * MIB


def test_governor_set_takes_no_more_than_the_pool_has(cli, start, pool):
    first, _ = (start(misbehave("read"), pool=pool, memory_bytes=80 * MIB) for _ in range(2))
    refused = cli("set", first.run_id, "--memory", "160M")
    assert refused.status == 1 and "has no room for that much memory" in refused.err
    assert cli("set", first.run_id, "--memory", "96M").status == 0


@pytest.mark.parametrize(("hold_s", "attempts"), [(1.5, 2), (None, 1)], ids=["held", "control"])
def test_a_batch_runs_a_job_again_that_failed_after_a_long_hold(cli, start, pool, hold_s, attempts):
    if hold_s:
        assert start(misbehave(f"hog 100 say full sleep {hold_s + 2}"), pool=pool, **LIMITS).stdout.readline()
    job = {"id": 1, "argv": misbehave(GROWING + "exit 3")}
    (result,) = run_batch([job], SandboxPolicy(**LIMITS), pool=pool, backend="portable")
    assert (result["exit_code"], result["attempts"]) == (3, attempts)


def test_the_summary_counts_background_processes_and_advises_both_sizes(cli, backend):
    with Sandbox(SandboxPolicy(memory_bytes="1G"), agent="coder", backend=backend) as box:
        box.run(holding(40))
        time.sleep(2)
        box.run(f"{' '.join(misbehave('sleep 0.1 hog 150 sleep 0.3'))} &")
        time.sleep(0.8)
    (summary,) = cli("history", "--summary", "--json").json
    assert summary["runs"] == 2 and summary["use"]["memory"]["max"] > 190 * MIB
    assert 40 * MIB < summary["advice"]["memory_reserved_bytes"] < 64 * MIB
    assert 280 * MIB < summary["advice"]["memory_bytes"] < 400 * MIB
    assert "--memory-reserved" in cli("history", "--summary").out
    assert [record["kind"] for record in cli("history", "--json").json] == ["run", "run"]
    assert "usual memory" in cli("show", box.id).out
