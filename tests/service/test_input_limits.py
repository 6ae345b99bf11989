"""Input past a stated limit is refused quickly, and input just inside it is read. Memory and CPU time are capped."""

import json
import resource

import pytest
from support.callers import GOVERNOR, call
from support.insides import MOST_HISTORY_LINE_BYTES, HistoryReader
from support.programs import MIB

from governor import run_sandboxed


def capped(*words, memory_bytes=200 * MIB):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    done = call([*GOVERNOR, *words], "portable", preexec_fn=cap)
    assert done.returncode >= 0 and "Traceback" not in done.stderr and len(done.stderr) < 4000
    return done


def chain(length):
    return "".join(f"profiles.p{n}.extends = 'p{n + 1}'\n" for n in range(length - 1)) + f"[profiles.p{length - 1}]"


CONFIGS = {
    "nested lists": ("profiles.p0.bind_ro = " + "[" * 10_000 + "]" * 10_000, "nested over 32 deep"),
    "nested tables": ("a = " + "{a = " * 10_000, "nested over 32 deep"),
    "lists that can just be parsed": ("profiles.p0.hide = " + "[" * 450 + "]" * 450, "hide takes paths"),
    "a dotted key": ("a." * 100_000 + "a = 1", "over 32 dots"),
    "a dotted table": ("[" + '\'a\' . "\\"".' * 20_000 + "a]", "over 32 dots"),
    "a long time": (f"profiles.p0.wall_seconds = '{'1s' * 500_000}'", "is not a time"),
    "a long key": (f"profiles.p0.{'memory' * 100_000} = 1", "Unknown key"),
    "a long number": ("version = 0x" + "f" * 500_000, "reads version = 1"),
    "a long file": ("#" * (MIB + 1), "over 1 MiB"),
    "too many profiles": (chain(10_001), "over 10,000 profiles"),
    "many profiles": (chain(10_000), None),
    "a long list": (f"profiles.p0.keep_env = {[f'a.b.c{n}' for n in range(60_000)]}", None),
}
JOBS = {
    "a long time": ({"policy": {"wall_seconds": "1s" * 2 * MIB}}, "is not a time"),
    "a long key": ({"policy" * MIB: 1}, "no key"),
    "a long agent": ({"agent": "a" * MIB}, "may have 256"),
    "a long line": ({"stdin": "a" * 50 * MIB}, "longer than 16 MiB"),
    "a large input": ({"stdin": "a" * 15 * MIB}, None),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_file(tmp_path, name):
    text, refusal = CONFIGS[name]
    (tmp_path / "config.toml").write_text(text)
    done = capped("run", "--config", tmp_path / "config.toml", "--profile", "p0", "--", "/bin/true")
    assert done.returncode == (125 if refusal else 0) and (refusal or "") in done.stderr


@pytest.mark.parametrize("name", JOBS)
def test_a_job_file(tmp_path, name):
    keys, refusal = JOBS[name]
    (tmp_path / "jobs.jsonl").write_text(json.dumps({"id": 1, "argv": ["true"]} | keys))
    done = capped("batch", tmp_path / "jobs.jsonl", "--out", tmp_path / "results.jsonl")
    assert done.returncode == (1 if refusal else 0) and (refusal or "") in done.stderr


@pytest.fixture
def segment(state):
    """The history's file, and the one line that is in it."""
    run_sandboxed(["true"], backend="portable")
    (path,) = state.glob("history/*.jsonl")
    return path, path.read_bytes()


def test_a_huge_line_of_history_is_passed_over(segment):
    path, line = segment
    path.write_bytes((b"[" + b"[]," * (50 * MIB // 3) + b"1]\n" + line) * 2)
    assert len(json.loads(capped("history", "--json", memory_bytes=64 * MIB).stdout)) == 2


@pytest.mark.parametrize(
    ("padding", "excess_bytes", "records"), [(b" ", 0, 2), (b" ", 1, 1), (b"\0", 1, 2), (b"\0", 3 * MIB, 2)]
)
def test_a_reader_keeps_its_place_past_a_long_line(segment, padding, excess_bytes, records):
    path, line = segment
    path.write_bytes(line.rjust(MOST_HISTORY_LINE_BYTES + excess_bytes, padding) + line)
    reader = HistoryReader()
    assert (len(list(reader)), reader.damaged) == (records, 2 - records)
    with path.open("ab") as file:
        file.write(line)
    assert (len(list(reader)), reader.cursor.line) == (1, 3)


@pytest.mark.parametrize(
    "change", [{"denied": 1}, {"denied": [{"host": "a"}]}, {"sandbox": 1}, {"isolation": None}, {"waited_s": -1}]
)
def test_a_record_with_a_damaged_newer_field_is_passed_over(segment, change):
    path, line = segment
    path.write_bytes(line + json.dumps(json.loads(line) | change).encode() + b"\n")
    assert len(list(HistoryReader())) == 1
