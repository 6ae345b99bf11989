"""Names, signatures, profiles, flags, exit statuses, JSON keys and metrics may be added, but none may change or go."""

import pytest

from release.promises import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_what_was_released_still_holds(samples, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = set((samples / f"{kind}.txt").read_text().splitlines())
    assert released and sorted(released - set(KINDS[kind]())) == []
