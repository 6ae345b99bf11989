"""What has happened so far, and what has gone wrong."""

import collections
import logging
import threading

_MOST_FAULTS = 10


class Fault(Exception):
    """Governor has broken a promise, and no blow excuses that."""


class Mishap(Exception):
    """Something has happened that only the death of one of the visit's own helpers explains."""


class Unreachable(Mishap):
    """A connection has failed, which the proxy's death explains too."""


class Tally(logging.Handler):
    """As a handler, it takes each error that Governor logs for a fault."""

    def __init__(self, commands_wanted):
        super().__init__()
        self.commands_wanted = commands_wanted
        self.commands = 0
        self.outcomes = {}  # The key is a run's id. An exec of the engine's shows none.
        self.counts = collections.Counter()
        self.scenes = collections.Counter()  # These were played to their end.
        self.seconds_in_scenes = collections.Counter()
        self.box_ids = []
        self.faults = []
        self._counting = threading.Lock()

    def emit(self, record):
        if record.levelno >= logging.ERROR or "crashed" in record.getMessage():
            self.faults.append(f"logged: {self.format(record)}")

    def is_done(self):
        return self.commands >= self.commands_wanted or len(self.faults) > _MOST_FAULTS

    def count(self, what):
        with self._counting:
            self.counts[what] += 1

    def count_scene(self, name, seconds):
        with self._counting:
            self.scenes[name] += 1
            self.seconds_in_scenes[name] += seconds

    def count_command(self):
        with self._counting:
            self.commands += 1

    def judge(self, result, outcome="exited", exit_code=None):
        """Count a command, and raise unless it has this verdict."""
        self.count_command()
        self.outcomes[result.run_id] = result.outcome
        if result.outcome == "lost":
            raise Mishap(f"a command was lost: {result}")
        if result.outcome == "crowded_out":
            # In each of the soak's pools, every sandbox can reach its ceiling if the others wait.
            raise Fault(f"a command was killed, though its pool could have held it: {result!r:.1500}")
        if result.outcome != outcome or exit_code not in (None, result.exit_code):
            raise Fault(f"should be {outcome} with the code {exit_code}, but is {result!r:.2500}")
        return result
