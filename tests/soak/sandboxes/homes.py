"""Lasting homes. The lanes share them, and each lane keeps one file of its own there."""

from soak.sandboxes.tally import Fault
from soak.sandboxes.visits import busybox


class HomeFile:
    def __init__(self, name):
        self._name = name
        self._may_hold = {""}  # After a blow, it has either the old word or the new one.

    def read_and_replace(self, visit):
        """It must have the last word, whatever sandbox wrote that, and whatever has been restored since."""
        word = visit.new_word()
        expected = set(self._may_hold)
        self._may_hold.add(word)
        script = 'cd; touch "$0"; cat "$0"; echo "$1" >"$0.new"; mv "$0.new" "$0"'
        found = visit.output_of(busybox("sh", "-ec", script, self._name, word)).decode().strip()
        self._may_hold = {word}
        if found not in expected:
            raise Fault(f"{self._name} in a lasting home holds {found!r}, and should hold one of {expected}")
