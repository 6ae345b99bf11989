"""The keeper's JSON encoder, against the standard one."""

import json
import math

import pytest
from hypothesis import strategies as st

from governor._state.jsonline import encode_line
from unit.seeded import for_all

text = st.text(st.characters() | st.sampled_from('\udcff\n"\\\u2028'), max_size=6)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text
values = scalars | st.lists(st.dictionaries(text, scalars, max_size=2), max_size=2) | st.tuples(scalars)


@for_all(st.dictionaries(text, values, max_size=4))
def test_a_record_is_one_line_as_json_would_write_it(record):
    line = encode_line(record)
    assert line == json.dumps(record, separators=(",", ":")).encode() + b"\n"
    assert len(line.decode("ascii").splitlines()) == 1


@pytest.mark.parametrize("figure", [math.nan, math.inf])
def test_a_figure_that_json_lacks_is_never_written(figure):
    with pytest.raises(ValueError):
        encode_line({"duration_s": figure})
