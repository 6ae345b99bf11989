"""Free text in a unit's name, and on one line of a terminal."""

import re
import shlex

from hypothesis import strategies as st

from governor._text.names import command_line, escaped, printable
from unit.seeded import for_all

any_text = st.text(st.characters() | st.sampled_from("\ud800\udcff\n\x1b_-/\\'"), max_size=12)


def test_examples():
    assert escaped("a-b_c/é") == "a_2db_5fc_2f_c3_a9"
    assert printable("é\x1b[2J\n\u202e") == "é\\x1b[2J\\n\\u202e"
    assert command_line([b"sh", b"-c", b"echo $A", b"", b"\xff"]) == "sh -c 'echo $A' '' '\\xff'"


@for_all(any_text)
def test_an_escaped_name_is_plain_and_can_be_read_back(name):
    assert re.fullmatch("[A-Za-z0-9_]*", escaped(name))
    restored = re.sub(b"_(..)", lambda match: bytes([int(match[1], 16)]), escaped(name).encode())
    assert restored.decode(errors="surrogatepass") == name


@for_all(any_text)
def test_printable_text_is_changed_only_if_it_must_be(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()


@for_all(st.lists(st.text("ab-/ '\"\\$*;é", max_size=6), max_size=5))
def test_a_shell_reads_a_command_line_back(words):
    assert shlex.split(command_line([word.encode() for word in words])) == words


@for_all(st.lists(st.binary(max_size=8), min_size=1, max_size=4), st.sampled_from([1, 200, 2000]))
def test_any_command_is_one_short_line(words, times):
    for argv in (words * times, [word * times for word in words]):
        line = command_line(argv)
        assert line.isprintable() and len(line) <= 1003
        assert line.endswith("...") or sum(map(len, argv)) <= 1000
