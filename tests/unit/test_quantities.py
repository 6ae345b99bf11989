"""Sizes and times, typed and shown."""

import math

import pytest
from hypothesis import strategies as st
from support.programs import GIB, KIB, MIB

from governor import SandboxPolicyError
from governor._policy.quantities import format_size, format_time, parse_size, parse_time
from unit.seeded import for_all

SIZES = {"0": 0, "4096": 4096, "1_000": 1000, "1e3": 1000, "10 bytes": 10, ".5k": 512, "1.5g": 3 * GIB // 2}
SIZES |= dict.fromkeys(["512M", "512m", "512MB", "512Mi", "512MiB", " 512 MiB\n"], 512 * MIB)
SIZES |= {"2T": 2048 * GIB, str(2**62 + 1): 2**62 + 1}
TIMES = {"90": 90, "0.5": 0.5, "90s": 90, "5m": 300, "5 Minutes": 300, "1h30m": 5400, "1h 30m": 5400, "250ms": 0.25}
TIMES |= {"1.5h": 5400, "2d": 172800, "1_000s": 1000, "1e3": 1000}
NEITHER = ["", " ", "-1", "nan", "inf", "1,5", "1..5", "1__0", "0x10", "M", "1 2", "5x", "1\0"]


@pytest.mark.parametrize(("parse", "table"), [(parse_size, SIZES), (parse_time, TIMES)])
def test_what_people_type(parse, table):
    assert {text: parse(text) for text in table} == table


@pytest.mark.parametrize(
    ("parse", "texts"), [(parse_size, ["1.5", "1G512M", "5s", "9" * 5000]), (parse_time, ["1h30", "5G", "1:30", "h1"])]
)
def test_nonsense_is_refused_with_an_example(parse, texts):
    for text in NEITHER + texts:
        with pytest.raises(SandboxPolicyError, match="such as"):
            parse(text)


def test_how_figures_are_shown():
    sizes = {0: "0 B", 1023: "1023 B", KIB: "1 KiB", 1536: "1.5 KiB", 256 * MIB: "256 MiB", GIB << 20: "1024 TiB"}
    assert {size: format_size(size) for size in sizes} == sizes
    times = {0: "0 ms", 0.02: "20 ms", 0.0999: "0.1 s", 1.44: "1.4 s", 90: "90 s", 900: "15 min", 86400: "24 h"}
    assert {seconds: format_time(seconds) for seconds in times} == times


@for_all(st.integers(0, 1 << 59))
def test_a_size_reads_back_as_shown(size_bytes):
    assert parse_size(str(size_bytes)) == size_bytes
    assert parse_size(format_size(size_bytes)) == pytest.approx(size_bytes, rel=0.006)


@for_all(st.floats(0, 10**9))
def test_a_time_reads_back_as_shown(seconds):
    assert parse_time(format_time(seconds)) == pytest.approx(seconds, rel=0.051, abs=0.00051)


@for_all(st.text("0123456789._e+- kmgibshd²٣", max_size=8) | st.text(max_size=8), examples=300)
def test_any_text_gives_a_figure_or_the_named_error(text):
    for parse in (parse_size, parse_time):
        try:
            assert 0 <= parse(text) < math.inf
        except SandboxPolicyError as error:
            assert repr(text) in str(error)
