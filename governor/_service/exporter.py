"""Reads the state folder into the totals, and gives each scrape its metrics."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque

from prometheus_client.core import Metric

from governor._service import families
from governor._service.checkpoint import Checkpoint
from governor._service.readings import Status, pool_readings
from governor._service.totals import MOST_AGENTS, Labels, Totals, label
from governor._state import pools
from governor._state.history import Cursor, Reader
from governor._state.live import live_runs

_log = logging.getLogger("governor")


class Exporter:
    """Safe to call from several threads."""

    def __init__(self, totals: Totals) -> None:
        self.save_error: OSError | None = None
        self._totals = totals
        self._checkpoint = Checkpoint()
        self._reader = Reader()
        self._ended: deque[str] = deque(maxlen=1000)  # a keeper writes its record before it stops being listed
        self._pools: list[tuple[pools.Ceiling, list[pools.Place]]] = []
        self._lock = threading.Lock()
        self._pool_files = threading.Lock()  # reading one drops the locks that this process's sweep holds on it
        if saved := self._checkpoint.load():
            self._reader = Reader(Cursor(*saved["cursor"]))
            totals.restore(saved["totals"])

    def close(self) -> None:
        self._checkpoint.close()

    def sweep(self) -> None:
        from governor._sweep import sweep

        with self._pool_files:
            sweep()

    def catch_up(self) -> None:
        """Count the new records, so that none leaves the capped history while nobody scrapes."""
        with self._lock:
            before = self._reader.cursor
            self._count_records()
            if self._reader.cursor != before or self.save_error:
                self._save()

    def scrape(self, scraper: str | None = None) -> list[Metric]:
        with self._lock:
            # Live runs first: one that ends in between is then in both, and never in neither.
            ended = set(self._ended)
            runs = [run.status for run in live_runs() if run.status["run_id"] not in ended]
            self._totals.count_live(runs, time.time())
            self._count_records()
            agents, host = self._totals.show(scraper, time.time())
            self._save()  # before anyone sees the values, so that a crash can't take them back
            runs_by_agent: dict[Labels, list[Status]] = {labels: [] for labels in agents}
            runs_by_pool: dict[str, list[Status]] = {}
            for run in runs:
                if labels := self._totals.labels_of_live(run["run_id"]):
                    runs_by_agent[labels].append(run)
                    runs_by_pool.setdefault(run["pool"], []).append(run)
        use_by_pool = {
            label(ceiling["name"]): pool_readings(ceiling, places, runs_by_pool.get(ceiling["name"], []))
            for ceiling, places in self._listed_pools()
        }
        return [
            *families.counter_families(agents, host),
            *families.histogram_families(agents),
            *families.live_families(runs_by_agent),
            *families.pool_families(use_by_pool),
        ]

    def _count_records(self) -> None:
        reader = self._reader
        try:
            for record in reader:
                self._totals.count_record(record)
                self._ended.append(record["run_id"])
        finally:
            self._totals.count_missed(reader.missed)
            if reader.damaged:
                _log.warning("Skipped %d line(s) of the history: damaged, or of a later version.", reader.damaged)
            reader.missed = reader.damaged = 0

    def _save(self) -> None:
        try:
            self._checkpoint.save({"cursor": self._reader.cursor, "totals": self._totals.to_dict()})
            self.save_error = None
        except OSError as error:
            if self.save_error is None:
                _log.warning("The totals can't be saved, so a restart would set the counters back: %s", error)
            self.save_error = error

    def _listed_pools(self) -> list[tuple[pools.Ceiling, list[pools.Place]]]:
        """While a long sweep goes on, the last listing."""
        if self._pool_files.acquire(timeout=1):
            try:
                self._pools = sorted(pools.listed(), key=lambda pool: pool[0]["name"])[:MOST_AGENTS]
            finally:
                self._pool_files.release()
        return self._pools
