"""A result as one text for a tool's reply."""

import re

import pytest
from hypothesis import strategies as st

from governor import Outcome, SandboxPolicyError, SandboxResult, run_sandboxed
from unit.seeded import for_all

KILLED = {"exit_code": -9, "outcome": Outcome.MEMORY, "message": "Killed: out of memory."}


def result(stdout=b"", stderr=b"", exit_code=0, **fields):
    return SandboxResult(exit_code, stdout, stderr, 0.1, False, None, False, **fields)


@pytest.mark.parametrize(
    ("script", "text"),
    [("echo hi", "hi\n"), ("true", ""), ("printf hi; echo no >&2; exit 3", "hi\n[stderr]\nno\n[exit code 3]")],
)
def test_a_plain_exit_adds_only_a_code_that_is_not_zero(script, text):
    assert run_sandboxed(["sh", "-c", script], backend="portable").for_model() == text


def test_a_message_with_news_is_given_even_after_success():
    assert result(b"hi\n", **KILLED).for_model() == "hi\n[exit code -9] Killed: out of memory."
    assert result(message="The server was killed.").for_model() == "[exit code 0] The server was killed."
    assert result(b"ab", stdout_dropped=2000).for_model() == "ab\n[2,000 bytes from the middle of stdout were not kept]"


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"\x1b[1;31mred\x1b[0m\x1b(B\x1b[?25l", "red"),
        (b"\x1b]0;title\x07a \x1b]8;;file:///x\x1b\\link\x1b]8;;\x1b\\", "a link"),
        (b"\x1b]0;never ended\nnext", "0;never ended\nnext"),
        (b"one\r\ntwo\r10%\r99%", "one\n99%"),
        (b"a long bar\r\x1b[Kdone\r", "done"),
        (b"a 1%\nb 1%\n\x1b[2Aa 99%\nb 50%\n", "a 99%\nb 50%\n"),
        (b"kept\n\x1b[H\x1b[2Jnew", "kept\nnew"),
        (b"N\bNA\bA_\bM\x07", "NAM"),
        (b"caf\xc3\xa9\t\xff\0\xc2\x9b\x1b", "café\t\ufffd\ufffd\ufffd"),
    ],
)
def test_only_plain_text_is_left(data, text):
    assert result(data).for_model() == text


def test_a_flood_is_cut_in_the_middle_and_hides_neither_the_other_stream_nor_the_ending():
    text = result(b"first" + b"x" * 100_000 + b"last", b"the error", **KILLED).for_model()
    assert 15_990 < len(text) <= 16_000
    assert text.startswith("firstx") and text.endswith(
        "xlast\n[stderr]\nthe error\n[exit code -9] Killed: out of memory."
    )
    cut = re.search(r"\[\.\.\. ([\d,]+) characters cut", text)[1]
    assert int(cut.replace(",", "")) + text.count("x") - "exit".count("x") == 100_000


def test_two_floods_share_the_room():
    text = result(b"1" * 9999, b"Z" * 9999).for_model(1000)
    assert text.count("1") > 400 and text.count("Z") > 400


def test_text_that_just_fits_is_whole():
    assert result(b"x" * 50).for_model(50) == "x" * 50


streams = st.lists(st.sampled_from([b"\x1b", b"[", b"]", b"m", b"\n", b"\r", b"\xc3", b"\xa9", b"x" * 40])).map(
    b"".join
)


@for_all(streams, streams, st.sampled_from([{}, KILLED]), st.integers(1, 200), examples=300)
def test_it_is_never_longer_and_never_holds_a_control_character(stdout, stderr, fields, max_chars):
    text = result(stdout, stderr, **fields).for_model(max_chars)
    assert len(text) <= max_chars and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("max_chars", [0, -1, None, "100"])
def test_a_bad_length_is_refused(max_chars):
    with pytest.raises(SandboxPolicyError, match="max_chars"):
        result().for_model(max_chars)


def test_an_error_between_two_progress_bars_is_kept():
    bar = b"".join(b"\rfetching %5d of 9999" % count for count in range(9999))
    assert result(bar + b"\nerror: no space\n" + bar).for_model(100).splitlines()[1] == "error: no space"
