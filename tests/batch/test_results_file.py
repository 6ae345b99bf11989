"""The results file as a stored format."""

import json
import shutil
from pathlib import Path

import pytest

from governor import SandboxPolicyError
from governor.batch.resultsfile import open_results

# Written by release 0.1.0. Never change it: for a new format, add a sample beside it.
SAMPLE = Path(__file__).with_name("results-0.1.0.jsonl")
WHOLE = b'{"id": 1, "attempts": 1, "outcome": "exited"}\n'


def ids_in(path):
    found = []
    with open_results(str(path), lambda record: found.append(record["id"])):
        return found


def test_a_batch_resumes_from_the_results_of_the_first_release(batch):
    shutil.copy(SAMPLE, batch.out)
    batch.write({"id": job_id, "argv": ["echo", "new"]} for job_id in ("passes", 2, "hog", "missing", "added"))
    done = batch.run("--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["outcomes"] == {"exited": 3, "memory": 1, "not_started": 1}
    old, new = batch.out.read_bytes().split(SAMPLE.read_bytes())
    assert (old, json.loads(new)["id"]) == (b"", "added")
    assert set(json.loads(new)) >= set(batch.results()["passes"])


@pytest.mark.parametrize("job_id", [12, -1.5e300, 'a "quoted", \\ é id'])
@pytest.mark.parametrize("before", [b"", WHOLE])
def test_a_write_torn_at_any_byte_loses_no_whole_result(tmp_path, job_id, before):
    path = tmp_path / "results.jsonl"
    with open_results(str(path)) as results:
        results.append({"id": job_id, "attempts": 1, "outcome": None, "usage": {}, "stdout": "}\n"})
    line = path.read_bytes()
    for length in range(len(line) + 1):
        path.write_bytes(before + line[:length])
        is_whole = length >= len(line) - 1
        assert ids_in(path) == [1] * bool(before) + [job_id] * is_whole
        assert path.read_bytes() == before + line * is_whole


@pytest.mark.parametrize("tail", [b"\0" * 9000, WHOLE[:20] + b"\0" * 9000], ids=["zeros", "part and zeros"])
def test_the_zeros_that_a_power_cut_leaves_are_cut_off(tmp_path, tail):
    path = tmp_path / "results.jsonl"
    path.write_bytes(WHOLE + tail)
    assert (ids_in(path), path.read_bytes()) == ([1], WHOLE)


def test_results_saved_by_an_editor_still_count(tmp_path):
    path = tmp_path / "results.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"outcome":null,"attempts":1,"id":"a"}\r\n\r\n' + WHOLE)
    assert ids_in(path) == ["a", 1]


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"my notes\n",
        b"\0" * 9000,
        b'{"id": 1, "argv": ["true"]}',
        b'{"id": 1, "argv": ["tr',
        b'{"id": 1, "attempts": 3}',
        b'{"id": 1, "score": 0.5}\n',
        b"[1, 2]\n",
        WHOLE + b"a note at the end",
        WHOLE[:30] + b"\n" + WHOLE,
        WHOLE + WHOLE + WHOLE[:30],
    ],
    ids=lambda content: repr(content[-20:]),
)
def test_a_file_that_holds_something_else_is_left_as_it_is(tmp_path, content):
    path = tmp_path / "results.jsonl"
    path.write_bytes(content)
    with pytest.raises(SandboxPolicyError, match=r"results\.jsonl, line \d"):
        ids_in(path)
    assert path.read_bytes() == content


def test_an_interrupted_batch_keeps_the_results_of_a_deleted_file_too(tmp_path, caplog):
    path = tmp_path / "results.jsonl"
    path.write_bytes(WHOLE)
    with pytest.raises(KeyboardInterrupt), open_results(str(path)):
        path.unlink()
        raise KeyboardInterrupt
    (kept,) = tmp_path.glob("kept-*")
    assert kept.read_bytes() == WHOLE and str(kept) in caplog.text


def test_a_caller_may_change_its_folder_between_results(tmp_path, scratch, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_results("results.jsonl") as results:
        monkeypatch.chdir(scratch)
        results.append(json.loads(WHOLE))
    assert (tmp_path / "results.jsonl").read_bytes() == WHOLE
