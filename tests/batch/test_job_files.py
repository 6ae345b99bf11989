"""Reading job files. Nothing runs here."""

import bz2
import codecs
import gzip
import json
import lzma
import os

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from governor import SANDBOX_DEFAULT, SANDBOX_WORKSPACE, SandboxPolicyError
from governor.batch.job import Defaults, job_from
from governor.batch.jobfile import MOST_LINE_BYTES, open_jobs

DEFAULTS = Defaults(SANDBOX_DEFAULT)
GOOD = b'{"id": "good", "argv": ["true"]}\n'
TWO = '{"id": 1, "argv": ["echo", "é\u2028"], "policy": {"memory_bytes": "256M"}}\n{"id": "b", "argv": ["sleep", 1]}\n'
quick = settings(max_examples=150, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "jobs.jsonl"

    def read(data):
        path.write_bytes(data)
        with open_jobs(str(path), DEFAULTS) as jobs:
            return list(jobs)

    return read


@pytest.mark.parametrize(
    "data",
    [
        TWO.encode(),
        TWO.encode("utf-8-sig"),
        TWO.encode("utf-16"),
        codecs.BOM_UTF16_BE + TWO.encode("utf-16-be"),
        TWO.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
        TWO.replace("\n", "\r").encode(),
        TWO.replace("\n", " \n\n \t\n").encode(),
        TWO.replace("\n", "\n\ufeff").encode(),
        TWO.rstrip("\n").encode(),
        TWO.replace('"argv"', '"stdin": null, "files": null, "argv"').encode(),
    ],
)
def test_files_as_people_save_them_give_the_same_jobs(read, data):
    assert [(job.id, job.argv, job.policy.memory_bytes) for job in read(data)] == [
        (1, ["echo", "é\u2028"], 256 << 20),
        ("b", ["sleep", "1"], 2 << 30),
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"id": 1, "argv": ["true"]', "Expecting ',' delimiter"),
        (b'{"a":' * 100_000, "nesting too deep"),
        (b'{"id": ' + b"9" * 5000 + b"}", "value has 5000 digits"),
        (b'[{"id": 1, "argv": ["true"]}]', "JSON array"),
        (b'"true"', "a job is an object"),
        (b'{"id": 1, "id": 2, "argv": ["true"]}', "'id' is there twice"),
        (b'{"argv": ["true"]}', "no id"),
        (b'{"id": true, "argv": ["true"]}', "an id is"),
        (b'{"id": NaN, "argv": ["true"]}', "an id is"),
        (b'{"id": "good", "argv": ["true"]}', "on line 1 too"),
        (b'{"id": 1, "argv": "ls -l"}', '"sh", "-c"'),
        (b'{"id": 1, "argv": []}', "start with a program"),
        (b'{"id": 1, "argv": ["a\\u0000"]}', "NUL"),
        (b'{"id": 1, "argv": ["\\ud83d"]}', "can't be passed"),
        (b'{"id": 1, "cmd": ["true"]}', "Did you mean argv"),
        (b'{"id": 1, "argv": ["true"], "polciy": {}}', "Did you mean policy"),
        (b'{"id": 1, "argv": ["true"], "policy": {"memory": "1G"}}', "memory_bytes"),
        (b'{"id": 1, "argv": ["true"], "policy": {"memory_bytes": "lots"}}', "not a size"),
        (b'{"id": 1, "argv": ["true"], "agent": "' + b"a" * 257 + b'"}', "may have 256"),
        (b'{"id": 1, "argv": ["true"], "policy": {"\\u001b[2J": 1}}', "'\\x1b[2J'"),
        (b'{"id": 1, "argv": ["true"], "env": {"A=B": "c"}}', "not a name"),
        (b'{"id": 1, "argv": ["true"], "cwd": "/tmp", "files": {"a": ""}}', "both files and cwd"),
        (b'{"id": 1, "argv": ["true"], "files": {"../a": ""}}', "leaves the job's folder"),
        (b'{"id": 1, "argv": ["true"], "files": {"/tmp/a": ""}}', "leaves the job's folder"),
        (b'{"id": 1, "argv": ["true"], "files": {"a/": ""}}', "not the name of a file"),
        (b'{"id": 1, "argv": ["true"], "files": {"a": "", "a/b": ""}}', "clashes"),
        (b'{"id": 1, "argv": ["true"], "files": {"a": "", "./a": ""}}', "clashes"),
        (b'{"id": 1, "argv": ["true"], "files": {"' + b"n" * 256 + b'": ""}}', "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_reported_with_its_number(read, line, complaint):
    with pytest.raises(SandboxPolicyError, match=r"jobs\.jsonl, line 3: ") as caught:
        read(GOOD + b"\r\n" + line + b"\n")
    assert complaint in str(caught.value)


def test_a_decoding_error_gives_the_files_name_and_the_codecs_words(read):
    with pytest.raises(SandboxPolicyError, match=r"jobs\.jsonl, line 1 or later: 'utf-8' codec can't decode byte 0xe9"):
        read(GOOD + b'{"id": 1, "argv": ["caf\xe9"]}')


@pytest.mark.parametrize(("module", "words"), [(gzip, "gzip.*zcat"), (bz2, "bzip2"), (lzma, "xz")])
def test_a_packed_file_is_named_as_one(read, module, words):
    with pytest.raises(SandboxPolicyError, match=words):
        read(module.compress(GOOD))


def test_the_batchs_own_agent_is_checked_before_any_job():
    assert Defaults(SANDBOX_DEFAULT, agent="a" * 256)
    for agent in ("a" * 257, ""):
        with pytest.raises(SandboxPolicyError, match="agent"):
            Defaults(SANDBOX_DEFAULT, agent=agent)


def test_every_field_of_a_policy_can_be_written_in_a_job(read):
    policy = SANDBOX_WORKSPACE.replace(
        bind_rw=["/a"], bind_at={"/a": "/b"}, hide=["/a/.env"], allow_hosts=["example.com"], host_ports=[80]
    )
    written = {name: "none" if value is None else value for name, value in vars(policy).items()}
    for fields in (written, written | {"bind_at": {"/a": "/b"}}):
        assert read(json.dumps({"id": 1, "argv": ["true"], "policy": fields}).encode())[0].policy == policy


def test_null_keeps_the_batchs_value_and_only_none_lifts_it(read):
    policies = [{"memory_bytes": None, "use_bubblewrap": None}, {"memory_bytes": "none"}]
    lines = [json.dumps({"id": n, "argv": ["true"], "policy": fields}) for n, fields in enumerate(policies)]
    assert [job.policy.memory_bytes for job in read("\n".join(lines).encode())] == [2 << 30, None]


def test_one_number_is_one_id_however_it_is_spelt(read):
    with pytest.raises(SandboxPolicyError, match=r"(?s)line 2: .* line 1 too.*line 3: .* line 1 too"):
        read(b"".join(b'{"id": %s, "argv": ["true"]}\n' % spelling for spelling in (b"7", b'"7"', b"7.0")))


def test_a_file_full_of_faults_gets_a_short_report(read):
    with pytest.raises(SandboxPolicyError, match="more, from line 11") as caught:
        read(b"id,argv\n" * 5000)
    assert len(str(caught.value).splitlines()) == 12


@pytest.mark.parametrize("letter", ["x", "é"])
def test_a_line_past_the_stated_size_is_refused(read, letter):
    frame = '{"id": 1, "argv": ["true"], "stdin": "%s"}'
    text = letter * ((MOST_LINE_BYTES - len(frame) + 2) // len(letter.encode()))
    assert read((frame % text + "\r\n").encode())[0].stdin == text.encode()
    with pytest.raises(SandboxPolicyError, match="line 2: the line is longer than 16 MiB"):
        read(GOOD + (frame % (text + letter)).encode())


def test_a_file_that_changes_after_its_check_stops_the_batch(tmp_path):
    path = tmp_path / "jobs.jsonl"
    lines = [b'{"id": %d, "argv": ["true"]}\n' % number for number in range(3)]
    path.write_bytes(b"".join(lines[:2]))
    with open_jobs(str(path), DEFAULTS) as jobs:
        path.write_bytes(b"".join(lines))
        assert [job.id for job in jobs] == [0, 1]
        path.write_bytes(lines[0] * 2)
        with pytest.raises(SandboxPolicyError, match="changed while"):
            list(jobs)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
one_change = st.dictionaries(
    st.sampled_from(["id", "argv", "stdin", "env", "agent", "policy", "cwd", "files"]), json_values, max_size=1
) | st.fixed_dictionaries(
    {"policy": st.dictionaries(st.sampled_from(list(vars(SANDBOX_DEFAULT))), json_values, max_size=2)}
)


@seed(1)
@quick
@given(one_change.map(lambda change: json.dumps({"id": 1, "argv": ["true"]} | change).encode()) | st.binary())
def test_any_input_is_read_or_refused_with_a_place(read, data):
    try:
        jobs = read(data)
    except SandboxPolicyError as error:
        assert ", line " in str(error)
    else:
        assert all(job.argv[0] and "\0" not in "".join(job.argv) for job in jobs)


@seed(2)
@quick
@given(st.lists(st.text(), max_size=4), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_any_text_arrives_as_it_was_written(read, texts, ending, ensure_ascii):
    jobs = [{"id": n, "argv": ["cat"], "stdin": text, "files": {"f": text}} for n, text in enumerate(texts)]
    found = read(ending.join(json.dumps(job, ensure_ascii=ensure_ascii) for job in jobs).encode())
    assert [(job.stdin, job.files) for job in found] == [(text.encode(), {"f": text.encode()}) for text in texts]


@seed(3)
@quick
@given(st.lists(st.sampled_from(["..", ".", "/", "/", "a", "~", "\\", " "]), max_size=6).map("".join))
def test_no_accepted_name_leaves_the_folder(name):
    try:
        job = job_from({"id": 1, "argv": ["true"], "files": {name: ""}}, DEFAULTS)
    except SandboxPolicyError:
        return
    (stored,) = job.files
    assert os.path.normpath(os.path.join("/outer/work", stored)).startswith("/outer/work/")
