"""One user's totals, counted from that user's state folders.

The totals are saved together with a cursor into each folder's history, so a restart counts no record twice.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque

from prometheus_client.core import Metric

from governor._operator.service import families
from governor._operator.service.totals import MOST_AGENTS, Labels, Totals, label
from governor._operator.state_folders.base import StateFolder, StateSurvey
from governor._operator.state_folders.checkpoint import Checkpoint
from governor._operator.state_folders.readings import Reading, Status, sum_known
from governor._state.history import HistoryCursor

OWN = ""  # This is the feed key of the service's own state folder.
_MOST_CURSORS = 100
_log = logging.getLogger("governor")


class Feed:
    """One state folder, and what was last seen in it."""

    def __init__(self, key: str, folder: StateFolder, has_history: bool = True) -> None:
        self.key = key
        self.folder = folder
        self.has_history = has_history
        self.survey: StateSurvey | None = None
        self.is_current = False  # A scrape shows the gauges from `survey` only while this is true.
        self.reading = threading.Lock()


class Tally:
    """The totals and the feeds of one user. It is safe to call from several threads.

    The ledger's lock is never held while a folder is read, so a folder that hangs delays no scrape.
    """

    def __init__(self, totals: Totals, checkpoint: Checkpoint) -> None:
        self.feeds: list[Feed] = []
        self.save_error: OSError | None = None
        self.totals = totals
        self._checkpoint = checkpoint
        self._cursors: dict[str, HistoryCursor] = {}
        # A keeper writes a run's record before it stops listing the run as live. The ids of the latest records are kept
        # so that such a run can be dropped from a survey.
        self._ended: deque[str] = deque(maxlen=1000)
        self._lock = threading.Lock()
        if saved := checkpoint.load():
            places = {OWN: saved["cursor"]} | saved.get("cursors", {})
            self._cursors = {key: HistoryCursor(*place) for key, place in places.items()}
            totals.restore(saved["totals"])

    def catch_up(self, feed: Feed) -> None:
        """Count the new records, so that none leaves the capped history while nobody scrapes."""
        with feed.reading:
            if self._count_records(feed) or self.save_error:
                with self._lock:
                    self._save()

    def refresh(self, feed: Feed) -> None:
        """Read a folder's live runs, and then its new history records.

        In that order, a run that ends between the two readings appears in both. In the other it would be in neither.
        """
        with feed.reading:
            survey = feed.folder.survey(with_pools=True)
            with self._lock:
                feed.survey = survey
                self._forget_ended(feed)
                entries = [entry for other in {feed, *self.feeds} if other.survey for entry in other.survey.entries]
                self.totals.count_live(entries, time.time())
            self._count_records(feed)

    def metrics(self, scraper: str | None) -> list[Metric]:
        with self._lock:
            agents, host = self.totals.show(scraper, time.time())
            # The values are saved before anyone sees them, so that a crash can't make a counter go backwards.
            self._save()
            surveys = [feed.survey for feed in self.feeds if feed.survey and feed.is_current]
            # An agent with no live run gets gauges of zero only if every folder was read. Otherwise it may have a run
            # in a folder that wasn't.
            entries: dict[Labels, list[Status]] = {labels: [] for labels in agents if len(surveys) == len(self.feeds)}
            for entry in (entry for survey in surveys for entry in survey.entries):
                if labels := self.totals.labels_of_live(entry["run_id"]):
                    entries.setdefault(labels, []).append(entry)
        use_by_pool = _pool_use(surveys)
        waiting = Counter(label(waiter["pool"]) for survey in surveys for waiter in survey.waiters)
        return [
            *families.counter_families(agents, host),
            *families.histogram_families(agents),
            *families.live_families(entries),
            *families.pool_families(use_by_pool),
            *families.queue_families(dict.fromkeys(use_by_pool, 0) | dict(waiting.most_common(MOST_AGENTS)), host),
        ]

    def _count_records(self, feed: Feed) -> bool:
        """Count the feed's new history records, and return whether its cursor has moved."""
        start = cursor = self._cursors.get(feed.key, HistoryCursor())
        is_last, damaged = not feed.has_history, 0
        while not is_last:
            page = feed.folder.page(cursor)
            cursor, is_last, damaged = page.cursor, page.is_last, damaged + page.damaged
            with self._lock:
                self._cursors.pop(feed.key, None)
                self._cursors = dict([*self._cursors.items(), (feed.key, cursor)][-_MOST_CURSORS:])
                self.totals.count_missed(page.missed)
                for record in page.records:
                    self.totals.count_record(record)
                    self._ended.append(record["run_id"])
                if page.records:
                    self._forget_ended(feed)
        if damaged:
            _log.warning("Skipped %d line(s) of the history: damaged, or of a later version.", damaged)
        return cursor != start

    def _forget_ended(self, feed: Feed) -> None:
        if feed.survey:
            ended = set(self._ended)
            entries = [entry for entry in feed.survey.entries if entry["run_id"] not in ended]
            for index, entry in enumerate(entries):
                if commands := entry.get("commands"):
                    entries[index] = entry | {"commands": [run for run in commands if run["run_id"] not in ended]}
            feed.survey = feed.survey._replace(entries=entries)

    def _save(self) -> None:
        others = {key: cursor for key, cursor in sorted(self._cursors.items()) if key != OWN}
        try:
            self._checkpoint.save(
                {"cursor": self._cursors.get(OWN, HistoryCursor()), "cursors": others, "totals": self.totals.to_dict()}
            )
            self.save_error = None
        except OSError as error:
            if self.save_error is None:
                _log.warning("The totals can't be saved, so a restart would set the counters back: %s", error)
            self.save_error = error


def _pool_use(surveys: list[StateSurvey]) -> dict[str, dict[str, Reading]]:
    """Return each pool's use. Pools with the same name in several of a user's folders are summed into one series."""
    parts: dict[str, list[dict[str, Reading]]] = {}
    for survey in surveys:
        for name, use in survey.pools.items():
            parts.setdefault(label(name), []).append(use)
    return {
        name: {limit: Reading(*map(sum_known, zip(*(use[limit] for use in uses), strict=True))) for limit in uses[0]}
        for name, uses in sorted(parts.items())[:MOST_AGENTS]
    }
