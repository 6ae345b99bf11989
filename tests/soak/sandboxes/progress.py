"""Saying how far the soak has come, and noticing a call that hangs."""

import contextlib
import faulthandler
import os
import sys
import time

import psutil

_REPORT_EVERY_S = 30
_HANG_S = 600


class Progress:
    def __init__(self, tally):
        self._tally = tally
        self._began_at = time.monotonic()
        self._faults_shown = 0

    def seconds(self):
        return time.monotonic() - self._began_at

    def watch(self, lanes, has_ended):
        while not has_ended.wait(_REPORT_EVERY_S):
            tally = self._tally
            done = f"{tally.commands:,} of {tally.commands_wanted:,} commands"
            print(f"{done} in {self.seconds():.0f} s, with {len(tally.faults)} faults", file=sys.stderr)
            self.show_new_faults()
            for visit in [lane.visit for lane in lanes]:
                if visit and time.monotonic() - visit.step_began_at > _HANG_S:
                    print(f"FAULT: a call has hung in {visit.summary()}", file=sys.stderr, flush=True)
                    faulthandler.dump_traceback()
                    os._exit(1)  # The lane can't be joined. Governor's helpers end when their caller does.

    def show_new_faults(self):
        for fault in self._tally.faults[self._faults_shown :]:
            print("FAULT:", fault, file=sys.stderr)
            self._faults_shown += 1


def cpu_seconds():
    """What this process and all of its descendants have used, the dead ones included."""
    total_s = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s
