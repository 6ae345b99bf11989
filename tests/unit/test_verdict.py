"""From evidence to verdict: a table of the cases that the interface names, and what must hold for any evidence."""

import json
import signal

import pytest
from hypothesis import strategies as st
from support.programs import MIB

from governor import Outcome
from governor._verdict.evidence import UNKNOWN_USAGE, Evidence, Hits
from governor._verdict.judge import judge
from governor.result import result_from
from unit.seeded import for_all

LIMITS = {
    "memory_bytes": 256 * MIB,
    "nproc": 16,
    "cpu_seconds": 5,
    "wall_seconds": 10,
    "fsize_bytes": 2 * MIB,
    "write_bytes": 8 * MIB,
    "output_bytes": 4096,
    "cpu_cores": 0.5,
}
POOL = {"name": "evals", "memory_bytes": 100 * MIB, "nproc": 20}
RLIMIT_HIT = {"cpu_time": "cpu", "memory": "memory", "file_size": "fsize"}


def evidence(returncode, hits="", usage=None, limits=LIMITS, **facts):
    """`hits` is such as "memory pids:pool"."""
    found = Hits()
    for hit in hits.split():
        limit, _, owner = hit.partition(":")
        found = found.with_count(limit, owner or "agent", 1, 0.5)
    usual = {"returncode": returncode, "duration_s": 1.4, "kill_on": ("memory",), "hits": found}
    return Evidence("0123456789abcdef", "tool", "cgroup", limits, usage=UNKNOWN_USAGE | (usage or {}), **usual | facts)


def timed_out(hits="", **facts):
    return evidence(-15, f"wall_time {hits}", stopped_for="wall_time", **facts)


def in_pool(returncode, hits, **usage):
    return evidence(returncode, hits, usage, pool=POOL)


# name: (evidence, outcome, exit code, words of the message). Those in RETRYABLE are, and no others.
CASES = {
    "fails just after an OOM kill": (evidence(1, "memory", kill_on=()), "memory", 1, "out of memory"),
    "fails long after an OOM kill": (
        evidence(1, "memory", kill_on=(), duration_s=600),
        "exited",
        1,
        "On the way, a process was killed for lack of memory.",
    ),
    "success": (evidence(0), "exited", 0, "Exited with code 0 after 1.4 s."),
    "exit 137": (evidence(137), "exited", 137, "code 137"),
    "SIGKILL alone proves nothing": (evidence(-9), "signaled", -9, "SIGKILL"),
    "SIGHUP is 1, as is SIG_UNBLOCK": (evidence(-1), "signaled", -1, "SIGHUP"),
    "SIGABRT is also SIGIOT": (evidence(-6), "signaled", -6, "SIGABRT"),
    "crash": (evidence(-11), "signaled", -11, "crashed"),
    "nameless signal": (evidence(-40), "signaled", -40, "signal 40"),
    "hog": (evidence(-9, "memory"), "memory", -9, "out of memory (limit 256 MiB)"),
    "hog in a shell that exits 0": (evidence(0, "memory"), "memory", -9, "Killed"),
    "survives losing a child": (evidence(0, "memory", kill_on=()), "exited", 0, "killed for lack of memory"),
    "fails after losing a child": (evidence(1, "memory", kill_on=()), "memory", 1, "Failed"),
    "own memory comes before the pool's": (in_pool(-9, "memory:pool memory"), "memory", -9, "256 MiB"),
    "outlives its own limit, but not the pool's": (
        evidence(-9, "memory memory:pool", kill_on=(), pool=POOL),
        *("crowded_out", -9, "pool 'evals'"),
    ),
    "fails after a refused fork": (evidence(1, "pids"), "pids", 1, "(limit 16)"),
    "copes with a refused fork": (evidence(0, "pids"), "exited", 0, "refused"),
    "refused fork in kill_on": (evidence(0, "pids", kill_on=("pids",)), "pids", -9, "(limit 16)"),
    "CPU spent between two looks": (evidence(0, "cpu_time", {"cpu_s": 5.1}), "cpu_time", -9, "5.1 s of CPU"),
    "SIGXFSZ": (evidence(-25, "file_size"), "file_size", -25, "(limit 2 MiB)"),
    "EFBIG": (evidence(1, "file_size", full_file="/a\nb"), "file_size", 1, "/a\\nb"),
    "copes with a full file": (evidence(0, "file_size"), "exited", 0, "size limit"),
    "over the write budget": (evidence(0, "disk", {"write_bytes": 9 * MIB}), "disk", -9, "wrote 9 MiB"),
    "fails on a full tmpfs": (evidence(1, "disk", full_tmpfs=("/tmp", MIB)), "disk", 1, "/tmp is full (limit 1 MiB)"),
    "copes with a full tmpfs": (evidence(0, "disk", full_tmpfs=("/tmp", MIB)), "exited", 0, "filled up"),
    "a peak that no sample saw": (
        evidence(0, usage={"memory_peak_bytes": 300 * MIB}, enforced={"memory_bytes": "watchdog"}),
        *("exited", 0, "peaked at 300 MiB (limit 256 MiB)"),
    ),
    "output cut": (evidence(0, "output"), "exited", 0, "cut"),
    "output in kill_on": (evidence(0, "output", kill_on=("output",)), "output", -9, "(limit 4 KiB)"),
    "sleeper": (timed_out(usage={"cpu_s": 0.01}), "wall_time", -15, "mostly idle"),
    "exits 0 on SIGTERM": (evidence(0, "wall_time", stopped_for="wall_time"), "wall_time", -9, "(limit 10 s)"),
    "held fork bomb": (timed_out("pids"), "wall_time", -15, "runaway forking"),
    "throttled": (timed_out(usage={"throttled_s": 1}), "wall_time", -15, "0.5 cores"),
    "starved half the time": (timed_out(starved_s=0.7), "wall_time", -15, "finish sooner"),
    "starved": (timed_out(starved_s=1.2), "wall_time", -15, "starved for 1.2 s"),
    "pool's memory": (in_pool(-9, "memory:pool", memory_peak_bytes=50 * MIB), "crowded_out", -9, "pool 'evals'"),
    "pool's memory, peak unknown": (in_pool(-9, "memory:pool"), "crowded_out", -9, "retry"),
    "pool's memory, alone": (in_pool(-9, "memory:pool", memory_peak_bytes=99 * MIB), "crowded_out", -9, "alone"),
    "pool's tasks": (in_pool(1, "pids:pool", tasks_peak=3), "crowded_out", 1, "(limit 20)"),
    "pool's tasks, alone": (in_pool(1, "pids:pool", tasks_peak=20), "crowded_out", 1, "alone"),
    "host's memory": (in_pool(-9, "memory:host", memory_peak_bytes=99 * MIB), "crowded_out", -9, "the host"),
    "succeeds in a full pool": (in_pool(0, "pids:pool"), "exited", 0, "refused"),
    "operator": (evidence(-9, stopped_for="cancelled", stopped_by="systemd"), "cancelled", -9, "by systemd"),
    "dies of our signal": (evidence(-2, signals_sent=(2,)), "cancelled", -2, "the caller"),
    "handles our signal": (evidence(3, signals_sent=(2,)), "exited", 3, "code 3"),
    "dies of another signal": (evidence(-11, signals_sent=(2,)), "signaled", -11, "SIGSEGV"),
    "lost": (evidence(-9, stopped_for="lost"), "lost", -9, "Retry"),
    "survivors": (evidence(0, survivors=2), "exited", 0, "2 of its processes could not be killed"),
}
RETRYABLE = {"starved", "pool's memory", "pool's memory, peak unknown", "pool's tasks", "host's memory", "lost"}
RETRYABLE.add("outlives its own limit, but not the pool's")


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    found, outcome, exit_code, words = CASES[name]
    report = judge(found)
    assert (report["outcome"], report["exit_code"], report["retryable"]) == (outcome, exit_code, name in RETRYABLE)
    assert words in report["message"]


def test_the_table_reaches_every_outcome():
    assert {outcome for _, outcome, _, _ in CASES.values()} == set(Outcome)


def test_a_hit_keeps_its_first_time_and_its_highest_count():
    found, news = Hits(), []
    for count, at_s in ((0, 1), (2, 2), (2, 3), (5, 4), (3, 5)):
        before, found = found, found.with_count("pids", "agent", count, at_s)
        news.append(found is not before)
    assert news == [False, True, False, True, False]
    assert found.listed() == [{"limit": "pids", "owner": "agent", "count": 5, "at_s": 2}]


OWN_HITS = ["memory", "pids", "cpu_time", "file_size", "disk", "output"]
SHARED_HITS = ["memory:pool", "memory:host", "pids:pool", "pids:host"]
# Why the keeper ends a run: the hit that it notes first.
STOPS = {None: "", "cancelled": "", "lost": "", "crowded_out": "memory:pool", "wall_time": "wall_time"}
STOPS |= {limit: limit for limit in OWN_HITS if limit != "file_size"}


@st.composite
def any_evidence(draw):
    stopped_for = draw(st.none() | st.sampled_from(list(STOPS)))
    hits = draw(st.lists(st.sampled_from(OWN_HITS + SHARED_HITS), max_size=3))
    figure = st.sampled_from([None, 0, 1, 19, 99 * MIB])
    return evidence(
        draw(st.just(0) | st.integers(-64, 255)),
        " ".join([*hits, STOPS[stopped_for]]),
        {name: draw(figure) for name in UNKNOWN_USAGE},
        draw(st.sampled_from([LIMITS, {}])),  # a limit can be lifted after it was hit
        stopped_for=stopped_for,
        duration_s=draw(st.floats(0, 1e6)),
        kill_on=tuple(draw(st.sets(st.sampled_from(["memory", "pids", "output"])).map(sorted))),
        signals_sent=draw(st.sampled_from([(), (2,), (9, 15)])),
        starved_s=draw(st.none() | st.floats(0, 1e6)),
        pool=draw(st.sampled_from([None, POOL, POOL | {"memory_bytes": None, "nproc": None}])),
        survivors=draw(st.sampled_from([0, 0, 2])),
    )


def assert_consistent(report):
    outcome, exit_code = report["outcome"], report["exit_code"]
    assert exit_code != 0 or outcome == "exited"
    assert exit_code >= 0 or (outcome != "exited" and report["killed"])
    assert report["ok"] == (outcome == "exited" and exit_code == 0)
    assert report["timed_out"] == (outcome == "wall_time")
    assert report["rlimit_hit"] == RLIMIT_HIT.get(outcome)
    assert report["retryable"] in {"lost": [True], "wall_time": [True, False], "crowded_out": [True, False]}.get(
        outcome, [False]
    )
    message = report["message"]
    assert message.isprintable() and message[0].isupper() and message.endswith(".")
    assert "None" not in message and " ." not in message
    assert result_from(json.loads(json.dumps(report, allow_nan=False)), b"", b"").to_dict() == report


@for_all(any_evidence(), examples=300)
def test_any_verdict_is_consistent_and_has_evidence_behind_it(found):
    report = judge(found)
    assert_consistent(report)
    outcome = report["outcome"]
    assert report["exit_code"] == (found.returncode or (0 if outcome == "exited" else -signal.SIGKILL))
    assert report["killed"] == (report["exit_code"] < 0 or found.stopped_for is not None)
    assert found.stopped_for in (None, outcome)
    if outcome in (*OWN_HITS, "wall_time"):
        assert found.hits.find(outcome, "agent")
    if outcome == "crowded_out":
        assert any(hit.owner != "agent" for hit in found.hits.touches)
    if outcome == "cancelled":
        assert found.stopped_for or -found.returncode in found.signals_sent
    if outcome in ("exited", "signaled") and found.returncode:
        outlived = {"memory"} if found.duration_s > 2.5 and "memory" not in found.kill_on else set()
        assert {hit.limit for hit in found.hits.touches} <= {"output"} | outlived, "a limit explains this failure"
