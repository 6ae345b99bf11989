import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.callers import GOVERNOR
from support.host import CHECKOUT

from governor import run_sandboxed
from governor._state.history import HistoryReader, parse_record
from governor._state.journal import encode_line
from service.records import append, hit, record

SAMPLE = Path(__file__).parent / "samples/history-v1.jsonl"
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)


def agents(reader):
    return [found["agent"] for found in reader]


def numbered(first, count):
    return [record(agent=str(number)) for number in range(first, first + count)]


def newest(state):
    return max((state / "history").glob("*.jsonl"))


def test_a_history_of_version_1_opens(state, cli):
    (state / "history").mkdir(parents=True)
    shutil.copy(SAMPLE, state / "history/000000000000.jsonl")
    reader = HistoryReader()
    records = list(reader)
    assert [(found["agent"], found.get("outcome")) for found in records] == [
        ("throttled", "exited"),
        ("greedy", "memory"),
        ("misplaced", None),
    ]
    assert reader.damaged == 0
    assert all(found["run_id"] in cli("show", found["run_id"]).out for found in records)


def test_a_record_is_private_and_holds_no_output_or_environment(state, monkeypatch):
    result = run_sandboxed(["sh", "-c", "echo $TOKEN; echo $TOKEN >&2"], extra_env={"TOKEN": "hunter2"})
    assert result.stdout == b"hunter2\n"
    (kept,) = HistoryReader()
    assert result.to_dict().items() <= kept.items()
    assert "echo $TOKEN" in kept["command"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (state, newest(state))] == [0o700, 0o600]
    monkeypatch.setenv("GOVERNOR_RECORD_COMMAND", "0")
    subprocess.run([*GOVERNOR, "run", "--", "true", "hunter2"], check=True)
    assert [found["command"] for found in HistoryReader()][1:] == [None]
    assert b"hunter2" not in newest(state).read_bytes()


@pytest.mark.parametrize("cap", ["8M", "64K"])
def test_concurrent_writers_lose_and_repeat_nothing(monkeypatch, cap):
    monkeypatch.setenv("GOVERNOR_HISTORY_BYTES", cap)
    script = "from service.records import *; append(*(record(agent=str(n)) for n in range(1500)))"
    writers = [subprocess.Popen([sys.executable, "-c", script], cwd=CHECKOUT / "tests") for _ in range(4)]
    reader, ids = HistoryReader(), []
    while any(writer.poll() is None for writer in writers):
        ids += [found["run_id"] for found in reader]
    ids += [found["run_id"] for found in reader]
    assert [writer.returncode for writer in writers] == [0] * 4
    assert (len(set(ids)), reader.damaged) == (len(ids), 0)
    assert len(ids) + reader.missed == 6000
    assert cap == "64K" or reader.missed == 0


def test_the_cap_drops_the_oldest_and_a_late_reader_knows_how_many(state, monkeypatch):
    monkeypatch.setenv("GOVERNOR_HISTORY_BYTES", "32K")
    reader = HistoryReader()
    append(*numbered(0, 10))
    assert len(agents(reader)) == 10
    append(*numbered(10, 490))
    kept = agents(reader)
    assert kept == [str(number) for number in range(10 + reader.missed, 500)]
    assert 20 << 10 < sum(path.stat().st_size for path in (state / "history").iterdir()) <= 32 << 10


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("tail", [b"", b"\0" * 300])
def test_a_crash_in_mid_write_costs_that_record_alone(state, before, tail):
    append(*numbered(0, before), record(agent="torn"))
    newest(state).write_bytes(newest(state).read_bytes()[:-100] + tail)
    reader = HistoryReader()
    assert len(agents(reader)) == before
    append(record(agent="next"))
    assert (agents(reader), reader.damaged) == (["next"], 1)


def test_a_record_that_is_half_written_is_read_once_it_is_whole(state):
    append(record(agent="slow"))
    whole, reader = newest(state).read_bytes(), HistoryReader()
    newest(state).write_bytes(whole[:50])
    assert agents(reader) == []
    newest(state).write_bytes(whole)
    assert (agents(reader), agents(reader), reader.damaged) == (["slow"], [], 0)


@pytest.mark.parametrize(("old", "new"), [(2, 1), (2, 4), (30, 3)])
def test_a_history_that_was_deleted_is_read_from_its_new_start(state, monkeypatch, old, new):
    monkeypatch.setenv("GOVERNOR_HISTORY_BYTES", "64K")
    append(*numbered(0, old))
    reader = HistoryReader()
    assert len(agents(reader)) == old
    shutil.rmtree(state)
    append(*numbered(100, new))
    assert agents(reader) == [str(100 + number) for number in range(new)]


@pytest.mark.parametrize(
    "change",
    [{"v": 2}, {"v": True}, {"kind": "note"}, {"duration_s": -1}, {"started_at": 1e30}, {"hits": [hit("pids", -1)]}],
)
def test_an_impossible_or_later_record_is_skipped(change):
    assert parse_record(encode_line(record()))
    assert parse_record(encode_line(record(**change))) is None


@pytest.mark.parametrize("figure", [b"NaN", b"Infinity", b"1e999", b"9" * 400, b"true", b'"1"'])
def test_a_figure_that_would_spoil_a_counter_is_damage(figure):
    assert parse_record(encode_line(record({"cpu_s": 1234.5})).replace(b"1234.5", figure)) is None


@seeded
@given(st.integers(0, 4), st.integers(0, 600), st.integers(0, 40), st.binary(max_size=20), st.integers(0, 3500))
def test_damage_to_one_record_never_costs_another(state, victim, at, cut, put, pause_at):
    lines = [encode_line(record(agent=str(number), run_id=f"{number:012}", started_at=1.5)) for number in range(5)]
    lines[victim] = (lines[victim][:at] + put + lines[victim][at + cut :]).rstrip(b"\n") + b"\n"
    (state / "history").mkdir(parents=True, exist_ok=True)
    reader, found = HistoryReader(), []
    for content in (b"".join(lines)[:pause_at], b"".join(lines)):
        (state / "history/000000000000.jsonl").write_bytes(content)
        found += agents(reader)
        reader = HistoryReader(reader.cursor)
    others = [str(number) for number in range(5) if number != victim]
    assert found == others or found[:victim] + found[victim + 1 :] == others


@seeded
@given(st.text(st.characters()), st.floats(0, 1e9))
def test_any_name_and_figure_come_back_as_they_were_written(agent, cpu_s):
    written = record({"cpu_s": cpu_s}, agent=agent)
    assert parse_record(encode_line(written)) == written
