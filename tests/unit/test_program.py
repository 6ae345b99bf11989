"""Finding a program and its interpreter, against what exec does."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import strategies as st
from support.programs import misbehave

from governor._linux.program import candidates, interpreter_of
from unit.seeded import for_all

ELF_HEAD = Path("/bin/sh").read_bytes()[:1024]


def interpreter_in(content):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(content)
        return interpreter_of(file.name)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"#!/bin/sh\necho a b\n", ["/bin/sh"]),
        (b"#! \t/usr/bin/env  python3\t-u \n", ["/usr/bin/env", "python3", "-u"]),
        (b"#!/bin/sh", ["/bin/sh"]),
        (b"#!/bin/sh\r\n", ["/bin/sh\r"]),  # to the kernel, the return is part of the name
        (b"#!/bin/sh\0junk\n", ["/bin/sh"]),
        (b"#!/opt/\xff\n", ["/opt/\udcff"]),
        (b"#!\n/bin/sh", []),
        (b"\xef\xbb\xbf#!/bin/sh\n", []),
        (b"", []),
    ],
)
def test_a_scripts_first_line(content, words):
    assert interpreter_in(content) == words


def test_a_dynamic_program_names_the_loader_that_the_kernel_maps():
    [loader] = interpreter_of("/bin/cat")
    assert os.path.realpath(loader) in subprocess.check_output(["/bin/cat", "/proc/self/maps"], text=True).split()
    assert "ld" in os.path.basename(loader)


def test_a_static_program_a_folder_and_a_missing_file_have_none(tmp_path):
    assert [interpreter_of(str(path)) for path in (misbehave("")[0], tmp_path, tmp_path / "absent")] == [[]] * 3


@for_all(st.dictionaries(st.integers(32, 57) | st.integers(64, 200), st.sampled_from([0, 3, 255])), st.integers(0, 900))
def test_a_damaged_program_gives_at_most_one_name(damage, cut_bytes):
    content = bytes(damage.get(offset, byte) for offset, byte in enumerate(ELF_HEAD))
    found = interpreter_in(content[: len(content) - cut_bytes])
    assert len(found) <= 1 and "\0" not in "".join(found)


@pytest.mark.parametrize("name", ["tool", "data", "folder", "absent", "a/tool", "b/tool", "a/tool/x", "./absent"])
def test_a_name_means_what_it_does_to_subprocess(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for path, mode in {"a/tool": 0o644, "b/tool": 0o755, "c/tool": 0o755, "a/data": 0o644, "b/folder/x": 0o755}.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text('#!/bin/sh\nprintf %s "$0"\n')
        Path(path).chmod(mode)
    env = {b"PATH": b"missing:a:b:c"}

    def answer(find):
        try:
            return find()
        except OSError as error:
            return type(error), error.errno, error.filename

    expected = answer(lambda: subprocess.check_output([name], env=env))
    assert answer(lambda: next(candidates(name.encode(), env))) == expected
