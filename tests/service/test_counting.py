"""The counters, on records that are written for the purpose. test_serve.py has real runs."""

import contextlib

import pytest

from governor import SandboxNotAvailable
from governor._operator.service.exporter import Exporter
from governor._operator.service.families import counter_families, histogram_families, live_families
from governor._operator.service.totals import Totals
from governor._state import history
from service.records import append, hit, record
from service.scraping import Metrics


def shown(totals, now=0.0, scraper=None):
    agents, host = totals.show(scraper, now)
    return Metrics([*counter_families(agents, host), *histogram_families(agents)])


def settled(totals, now=0.0):
    totals.show(None, now)
    return shown(totals, now)


def restarted():
    """What a new service shows at its second scrape. It is given no chance to save anything at its end."""
    with contextlib.closing(Exporter(Totals())) as exporter:
        exporter.scrape()
        return Metrics(exporter.scrape())


def test_a_new_agent_shows_zero_once_and_then_at_once_what_happens():
    totals = Totals()
    totals.count_record(record(outcome="memory", hits=[hit("memory")]))
    assert [shown(totals)("runs_total", outcome="memory") for _ in range(3)] == [0, 1, 1]
    totals.count_record(record(outcome="pids", hits=[hit("pids", 7)]))
    metrics = shown(totals)
    assert (metrics("runs_total", outcome="pids"), metrics("limit_hits_total", limit="pids")) == (1, 7)


def test_one_scraper_does_not_use_up_the_zero_of_another():
    totals = Totals()
    for scraper in ("left", "right"):
        shown(totals, scraper=scraper)
    totals.count_record(record(outcome="memory"))
    scrapers = (None, None, "left", "left", "right", "right")
    assert [shown(totals, scraper=scraper)("runs_total") for scraper in scrapers] == [0, 1] * 3


def test_a_live_run_raises_the_counters_and_its_record_adds_only_the_rest():
    totals, seen = Totals(), []
    silent = {"run_id": "1", "agent": "a", "pool": None, "state": "unknown"}
    for status in (record({"cpu_s": 2}, run_id="1", hits=[hit("pids", 3)]), silent, record({"cpu_s": 1}, run_id="1")):
        totals.count_live([status], 0)
        seen.append(settled(totals)("cpu_seconds_total"))
    totals.count_live([], 0)
    seen.append(settled(totals)("cpu_seconds_total"))
    totals.count_record(record({"cpu_s": 5}, run_id="1", hits=[hit("pids", 4)]))
    metrics = shown(totals)
    assert [*seen, metrics("cpu_seconds_total")] == [2, 2, 2, 2, 5]
    assert [metrics(name) for name in ("limit_hits_total", "starts_total", "runs_total")] == [4, 1, 1]


def test_a_figure_that_the_host_cannot_give_has_no_series():
    totals = Totals()
    totals.count_record(record({"cpu_s": 1}))
    metrics = settled(totals)
    assert (metrics("cpu_throttled_seconds_total"), metrics("run_memory_peak_bytes_count")) == (None, 0)
    totals.count_record(record({"throttled_s": 3}))
    assert [shown(totals)("cpu_throttled_seconds_total") for _ in range(2)] == [0, 3]


def test_a_histograms_bucket_includes_its_bound():
    totals = Totals()
    for duration_s in (1, 1.5, 10**6):
        totals.count_record(record(duration_s=duration_s))
    metrics = settled(totals)
    assert [metrics("run_duration_seconds_bucket", le=le) for le in ("0.3", "1.0", "3.0", "+Inf")] == [0, 1, 2, 3]
    assert metrics("run_duration_seconds_sum") == 10**6 + 2.5


def test_gauges_sum_the_runs_and_the_ratio_is_of_the_nearest():
    def live(memory_bytes, **limits):
        return record(state="running", memory_bytes=memory_bytes, tasks=1, limits={"memory_bytes": 100} | limits)

    metrics = Metrics(live_families({("a", ""): [live(90, nproc=4), live(10)], ("idle", ""): []}))
    names = ("runs_active", "memory_bytes", "memory_limit_bytes", "tasks", "tasks_limit")
    assert [metrics(name, agent="a") for name in names] == [2, 100, 200, 2, None]
    assert [metrics(name, agent="idle") for name in names] == [0, 0, None, 0, None]
    assert [metrics("limit_usage_ratio", limit=limit) for limit in ("memory", "pids", "disk")] == [0.9, 0.25, None]


def test_a_million_runs_with_distinct_names_leave_the_series_bounded():
    totals, one, sizes = Totals(), record(), []
    for first, last in ((0, 1000), (1000, 1_000_000)):
        for number in range(first, last):
            one["run_id"] = one["agent"] = one["pool"] = str(number)
            totals.count_record(one)
        metrics = settled(totals)
        sizes.append(len(metrics.samples))
    assert sizes[0] == sizes[1] < 15_000
    assert (metrics("runs_total"), metrics("runs_total", agent="other")) == (1_000_000, 1_000_000 - 200)


def test_long_names_are_cut_and_stay_apart():
    totals = Totals()
    for ending in "12":
        totals.count_record(record(agent="x" * 5000 + ending))
    assert [len(agent) for agent in settled(totals).labels("agent")] == [120, 120]


def test_an_idle_agent_expires_but_not_before_it_was_shown_or_while_it_runs():
    totals = Totals(most_agents=2, idle_s=100)
    totals.count_record(record(agent="idle"))
    totals.count_live([record(agent="asleep")], 0)
    assert settled(totals, now=1000)("runs_total", agent="idle") == 1
    assert shown(totals, now=1099).labels("agent") == {"idle", "asleep"}
    assert shown(totals, now=1101).labels("agent") == {"asleep"}
    totals.count_record(record(agent="new"))
    assert shown(totals, now=1102).labels("agent") == {"asleep", "new"}


def test_a_restart_counts_each_record_once_and_reads_none_again(monkeypatch):
    append(record(), record())
    assert restarted()("runs_total") == 2
    append(record())
    parsed, parse = [], history.parse_record
    monkeypatch.setattr(history, "parse_record", lambda line: parsed.append(line) or parse(line))
    assert (restarted()("runs_total"), len(parsed)) == (3, 1)


def test_runs_that_left_the_history_uncounted_are_reported(monkeypatch):
    monkeypatch.setenv("GOVERNOR_HISTORY_BYTES", "32K")
    append(record())
    assert restarted()("records_missed_total") == 0
    append(*(record() for _ in range(299)))
    metrics = restarted()
    assert 0 < metrics("records_missed_total") == 300 - metrics("runs_total")


def test_damaged_totals_are_counted_afresh(state, caplog):
    append(record(), record())
    restarted()
    totals = state / "service/totals"
    totals.write_bytes(totals.read_bytes().replace(b'"runs exited":2', b'"runs exited":7'))
    assert restarted()("runs_total") == 2
    assert "damaged" in caplog.text


def test_one_state_folder_has_one_service():
    with contextlib.closing(Exporter(Totals())), pytest.raises(SandboxNotAvailable, match="Another `governor serve`"):
        Exporter(Totals())


def sandbox(cpu_s, *commands, **fields):
    return record({"cpu_s": cpu_s}, run_id="box", sandbox="box", state="running", commands=list(commands), **fields)


def test_a_sandboxs_commands_are_runs_and_its_background_adds_only_what_they_did_not():
    def command(run_id, cpu_s):
        return record({"cpu_s": cpu_s}, run_id=run_id, sandbox="box")

    totals, seen = Totals(), []
    for step in (
        command("1", 2),
        [sandbox(3, command("2", 1))],
        [sandbox(7)],  # The second command has ended at 5, and its record has yet to be read.
        command("2", 5),
        command("3", 1),
        [sandbox(8)],
        [sandbox(18)],  # Only a background process has run.
    ):
        totals.count_live(step, 0) if isinstance(step, list) else totals.count_record(step)
        seen.append(settled(totals)("cpu_seconds_total"))
    assert seen == [2, 3, 7, 7, 8, 8, 18]
    assert [shown(totals)(name) for name in ("starts_total", "runs_total")] == [3, 3]


def test_a_command_that_joined_a_run_in_a_cgroup_is_counted_once():
    for is_in_runs_usage, expected_s in ((True, 5), (False, 7)):
        totals = Totals()
        totals.count_record(record({"cpu_s": 2}, run_id="guest", sandbox="run", is_in_runs_usage=is_in_runs_usage))
        totals.count_record(record({"cpu_s": 5}, run_id="run"))
        assert settled(totals)("cpu_seconds_total") == expected_s


def test_a_sandbox_counts_once_in_the_gauges_and_its_age_is_no_share_of_a_budget():
    limits = {"memory_bytes": 100, "wall_seconds": 10}
    command = record(state="running", sandbox="box", memory_bytes=30, tasks=1, duration_s=2, limits=limits)
    box = sandbox(0, command, memory_bytes=50, tasks=3, duration_s=500, limits=limits)
    metrics = Metrics(live_families({("a", ""): [box]}))
    names = ("sandboxes_active", "runs_active", "memory_bytes", "memory_limit_bytes", "tasks")
    assert [metrics(name) for name in names] == [1, 1, 50, 100, 3]
    assert [metrics("limit_usage_ratio", limit=limit) for limit in ("memory", "wall_time")] == [0.5, 0.2]


def test_each_refusal_counts_once_though_two_commands_were_told_of_it():
    denied = [{"host": "a.example", "port": 443, "count": 2}, {"host": "b.example", "port": 80, "count": 1}]
    append(record(agent="one", denied=denied), record(agent="none"))
    append(*(record(agent="two", denied=denied, new_denials=count) for count in (3, 0)))
    metrics = restarted()
    assert [metrics("network_denials_total", agent=agent) for agent in ("one", "two", "none")] == [3, 3, 0]


def test_a_wait_in_a_queue_counts_once_and_outlives_a_restart():
    append(record(pool="a pool", waited_s=2), record(pool="a pool", agent="b", waited_s=0.0), record(pool="quiet"))
    for metrics in (restarted(), restarted()):
        assert [metrics(f"pool_wait_seconds_{part}", pool="a pool") for part in ("count", "sum")] == [2, 2]
        assert [metrics("pool_wait_seconds_bucket", le=le) for le in ("0.01", "1.0", "3.0")] == [1, 1, 2]
