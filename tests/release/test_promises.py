"""The names, flags, JSON keys and metrics that a release's manual shows are still there."""

from pathlib import Path

import pytest

from release.promises import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_manual_showed_is_still_there(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = {line for path in Path(__file__).parent.glob(f"*/{kind}.txt") for line in path.read_text().splitlines()}
    assert released and sorted(released - set(KINDS[kind]())) == []
